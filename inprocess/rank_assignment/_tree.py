"""A policy over a tree of groups, such as racks of hosts."""

import enum
import itertools
from collections.abc import Callable, Iterable, Iterator

import attrs

from inprocess._text.values import at_least
from inprocess.rank_assignment._basic import KeyOrFn, key_of
from inprocess.rank_assignment._roster import RankAssignment, Roster
from inprocess.state import State


class LayerFlag(enum.Flag):
    """Whether a layer's ranks may stand in for lost ones."""

    RESERVE = enum.auto()
    """The search for a spare may pass through this layer."""
    BACKFILL = enum.auto()
    """An active rank from elsewhere in this layer's branch may move into a hole."""


@attrs.frozen
class Layer:
    """The branches at one depth. Ranks with the same key share a branch."""

    min_ranks: int = attrs.field(default=1, validator=at_least(0))
    max_ranks: int | None = attrs.field(default=None, validator=at_least(1, or_none=True))
    key_or_fn: KeyOrFn = ""
    flag: LayerFlag | None = attrs.field(
        default=None, validator=attrs.validators.optional(attrs.validators.instance_of(LayerFlag))
    )


@attrs.define(eq=False)
class _Branch:
    """One group of a layer, with what lies below it."""

    layer: Layer
    ranks: list[int] = attrs.Factory(list)
    """Depth first."""
    active: int = 0


def _layers(layers: Iterable[Layer]) -> tuple[Layer, ...]:
    if not (given := tuple(layers)) or not all(isinstance(layer, Layer) for layer in given):
        raise ValueError(f"Tree needs a list of one Layer or more, root first, not {given!r}.")
    return given


@attrs.frozen
class Tree(RankAssignment):
    """Activates ranks depth first, and repairs losses within the limits of `layers`, root first.

    `world_size_filter` takes the number of active ranks and returns how many of them to use.
    """

    layers: tuple[Layer, ...] = attrs.field(converter=_layers)
    world_size_filter: Callable[[int], int] | None = None

    keys_are_fixed = True

    def keys(self, state: State) -> tuple[str, ...]:
        return tuple(key_of(layer.key_or_fn, state) for layer in self.layers)

    def __call__(self, roster: Roster) -> Roster:
        forest = _Forest(self.layers, roster)
        roster = roster.discard(forest.prune(roster.healthy))
        forest.spares = set(roster.active)
        if roster.previous:
            seats = [who if forest.activate(who) else None for who in roster.previous]
            forest.fill_from_reserve(seats, roster.previous)
            forest.backfill(seats, roster.previous)
            active = [who for who in seats if who is not None]
        else:
            active = [who for who in forest.depth_first if forest.activate(who)]
        return roster.seat(active[: self._filter(len(active))])

    def _filter(self, size: int) -> int:
        wanted = self.world_size_filter(size) if self.world_size_filter and size else size
        if not 0 <= wanted <= size:
            raise ValueError(f"world_size_filter({size}) returned {wanted!r}, not 0 to {size}")
        return wanted


class _Forest:
    """The tree of all ranks, while a roster is worked out."""

    def __init__(self, layers: tuple[Layer, ...], roster: Roster) -> None:
        self.spares: set[int] = set()
        self._branches: dict[tuple[str, ...], _Branch] = {}
        self._paths: dict[int, list[_Branch]] = {}
        for who in sorted(roster.keys):
            self._paths[who] = [
                self._branches.setdefault(roster.keys[who][: depth + 1], _Branch(layer))
                for depth, layer in enumerate(layers)
            ]
        place = {branch: index for index, branch in enumerate(self._branches.values())}
        self.depth_first = sorted(self._paths, key=lambda who: [place[b] for b in self._paths[who]])
        for who in self.depth_first:
            for branch in self._paths[who]:
                branch.ranks.append(who)

    def prune(self, healthy: Iterable[int]) -> set[int]:
        """Returns the ranks of each branch that is under its minimum, children first."""
        alive = set(healthy)
        left = set(alive)
        for path in sorted(self._branches, key=len, reverse=True):
            branch = self._branches[path]
            if len(left.intersection(branch.ranks)) < branch.layer.min_ranks:
                left.difference_update(branch.ranks)
        return alive - left

    def activate(self, who: int) -> bool:
        if who not in self.spares or any(b.active == b.layer.max_ranks for b in self._paths[who]):
            return False
        self.spares.remove(who)
        for branch in self._paths[who]:
            branch.active += 1
        return True

    def fill_from_reserve(self, seats: list[int | None], before: tuple[int, ...]) -> None:
        # A spare that has no room now never will, so each branch is searched once in all.
        unseen: dict[_Branch, Iterator[int]] = {}
        for seat, lost in enumerate(before):
            for branch in self._reach(lost, LayerFlag.RESERVE):
                if seats[seat] is None:
                    candidates = unseen.setdefault(branch, iter(branch.ranks))
                    seats[seat] = next(filter(self.activate, candidates), None)

    def backfill(self, seats: list[int | None], before: tuple[int, ...]) -> None:
        seat_of = {who: seat for seat, who in enumerate(seats) if who is not None}
        highest: dict[_Branch, list[int]] = {}
        for hole in [seat for seat, who in enumerate(seats) if who is None]:
            for widest in self._reach(before[hole], LayerFlag.BACKFILL)[-1:]:
                if widest not in highest:
                    highest[widest] = sorted(seat_of[w] for w in widest.ranks if w in seat_of)
                if (taken := highest[widest]) and taken[-1] > hole:
                    source = taken.pop()
                    seats[hole], seats[source] = seats[source], None

    def _reach(self, who: int, flag: LayerFlag) -> list[_Branch]:
        """The branches above a rank, nearest first, for as long as they have `flag`."""
        upward = reversed(self._paths.get(who, []))
        return list(itertools.takewhile(lambda b: b.layer.flag and flag in b.layer.flag, upward))
