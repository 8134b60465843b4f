"""The roster that policies read and return."""

import abc
from collections.abc import Iterable, Mapping
from typing import ClassVar, Self

import attrs

from inprocess.exception import RestartError
from inprocess.state import State


class RankDiscarded(RestartError):
    """The job goes on without this rank."""


def _sequence(ranks: Iterable[int]) -> tuple[int, ...]:
    return tuple(ranks)


def _set(ranks: Iterable[int]) -> frozenset[int]:
    return frozenset(ranks)


@attrs.frozen
class Roster:
    """Processes in rank order, each named by the rank that it was launched with.

    A policy gets the last attempt's order, with the lost still in their places and every healthy
    process active. After the last policy the gaps are closed, and the spares are numbered last.
    """

    order: tuple[int, ...] = attrs.field(converter=_sequence)
    lost: frozenset[int] = attrs.field(default=frozenset(), converter=_set, kw_only=True)
    spares: frozenset[int] = attrs.field(default=frozenset(), converter=_set, kw_only=True)
    previous: tuple[int, ...] = attrs.field(default=(), converter=_sequence, kw_only=True)
    """The last attempt's active processes in rank order, lost or not. Empty before the first."""
    last_ranks: Mapping[int, int] = attrs.field(factory=dict, kw_only=True)
    """The rank that each process had when it was last active."""
    culprits: frozenset[int] = attrs.field(default=frozenset(), converter=_set, kw_only=True)
    """Who ended the last attempt."""
    hosts: Mapping[int, str] = attrs.field(factory=dict, kw_only=True)
    """Of every process that has been in the job."""
    keys: Mapping[int, tuple[str, ...]] = attrs.field(factory=dict, kw_only=True)
    """What this policy's `keys()` last returned on each process."""
    _keeps_type_in_chains: ClassVar[bool] = True

    @property
    def healthy(self) -> tuple[int, ...]:
        """Those that are not lost, in order."""
        return tuple(who for who in self.order if who not in self.lost)

    @property
    def active(self) -> tuple[int, ...]:
        """The healthy that are no spares, in order."""
        return tuple(who for who in self.healthy if who not in self.spares)

    def activate(self, chosen: Iterable[int]) -> Self:
        """Makes `chosen` active, and every other healthy process a spare."""
        return attrs.evolve(self, spares=frozenset(self.healthy).difference(chosen))

    def discard(self, chosen: Iterable[int]) -> Self:
        """Removes `chosen` from the job, leaving gaps."""
        return attrs.evolve(self, lost=self.lost.union(chosen))

    def reorder(self, order: Iterable[int]) -> Self:
        """Sets the order. It must hold every healthy process once."""
        return attrs.evolve(self, order=order)

    def seat(self, active: Iterable[int]) -> Self:
        """Makes `active` the active ranks, in that order, and every other healthy one a spare."""
        chosen = dict.fromkeys(active)
        rest = [who for who in self.healthy if who not in chosen]
        return attrs.evolve(self, order=(*chosen, *rest), spares=rest)


class RankAssignment(abc.ABC):
    """A pure function from a roster to a roster. It runs on whichever rank coordinates."""

    keys_are_fixed: ClassVar[bool] = False
    """Whether `keys()` is asked before the first attempt only."""

    def keys(self, state: State) -> tuple[str, ...]:
        """Runs on each rank before each attempt; the answers arrive in `Roster.keys`."""
        return ()

    @abc.abstractmethod
    def __call__(self, roster: Roster) -> Roster: ...
