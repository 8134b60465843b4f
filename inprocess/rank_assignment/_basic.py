"""Policies that close gaps, limit the world size or drop broken groups."""

from collections import Counter
from collections.abc import Callable, Hashable

import attrs

from inprocess._text.values import at_least
from inprocess.rank_assignment._roster import RankAssignment, Roster
from inprocess.state import State

KeyOrFn = Hashable | Callable[[State], Hashable]


def key_of(key_or_fn: KeyOrFn, state: State) -> str:
    return str(key_or_fn(state) if callable(key_or_fn) else key_or_fn)


@attrs.frozen
class ShiftRanks(RankAssignment):
    """Closes gaps by moving the later ranks down, keeping their order."""

    def __call__(self, roster: Roster) -> Roster:
        return roster.reorder(roster.healthy)


@attrs.frozen
class FillGaps(RankAssignment):
    """Moves the highest ranks into the gaps, so that the others keep their numbers."""

    def __call__(self, roster: Roster) -> Roster:
        size = len(roster.healthy)
        movers = (who for who in roster.order[size:] if who not in roster.lost)
        return roster.reorder(
            next(movers) if who in roster.lost else who for who in roster.order[:size]
        )


@attrs.frozen
class ActivateAllRanks(RankAssignment):
    """Makes every healthy rank active."""

    def __call__(self, roster: Roster) -> Roster:
        return roster.activate(roster.healthy)


@attrs.frozen
class MaxActiveWorldSize(RankAssignment):
    """Keeps at most `max_active_world_size` ranks active; the rest wait as spares."""

    max_active_world_size: int | None = attrs.field(
        default=None, validator=at_least(1, or_none=True)
    )

    def __call__(self, roster: Roster) -> Roster:
        return roster.activate(roster.active[: self.max_active_world_size])


@attrs.frozen
class ActiveWorldSizeDivisibleBy(RankAssignment):
    """Rounds the number of active ranks down to a multiple of `divisor`."""

    divisor: int = attrs.field(default=1, validator=at_least(1))

    def __call__(self, roster: Roster) -> Roster:
        active = roster.active
        return roster.activate(active[: len(active) - len(active) % self.divisor])


@attrs.frozen
class FilterCountGroupedByKey(RankAssignment):
    """Discards each group whose number of healthy ranks fails `condition`.

    `timeout` is accepted and unused: the keys come with each rank's arrival.
    """

    key_or_fn: KeyOrFn
    condition: Callable[[int], bool] = attrs.field(validator=attrs.validators.is_callable())
    timeout: object = attrs.field(default=None, repr=False)

    def keys(self, state: State) -> tuple[str, ...]:
        return (key_of(self.key_or_fn, state),)

    def __call__(self, roster: Roster) -> Roster:
        counts = Counter(roster.keys[who] for who in roster.healthy)
        failed = {key for key, count in counts.items() if not self.condition(count)}
        return roster.discard(who for who in roster.healthy if roster.keys[who] in failed)
