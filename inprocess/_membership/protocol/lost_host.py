"""Finds out whether a new coordinator may skip the wait for the last one to resign."""

import math
from collections.abc import Iterable

from inprocess._membership.protocol import messages as m
from inprocess._membership.protocol.timing import SKEW, Timing


class LostHost:
    """What the voters of one election have seen of the last coordinator's machine.

    In general, a missing rank may have had its lease renewed until that coordinator resigned. But
    if only its own machine is missing, the leases there count from the last answer on a monitor's
    link. Every process that could hold such a link has then voted, and has said when that was.
    """

    def __init__(self, voters: Iterable[int], timing: Timing) -> None:
        self._timing = timing
        self._absent = set(voters)
        self._monitored: set[int] = set()
        self._leaders: set[int | None] = set()
        self.voted: set[int] = set()
        self._involved: set[int] = set()
        """Those who may have given or taken a lease since, and have yet to vote here."""
        self._withdrawn: set[int] = set()
        self._contact = -math.inf

    def count(self, join: m.Join, now: float) -> None:
        self._absent.discard(join.peer.rank)
        self.voted.add(join.peer.rank)
        self._involved.discard(join.peer.rank)
        self._withdrawn.discard(join.peer.rank)
        self._leaders.add(join.silence.leader if join.silence else None)
        if silence := join.silence:
            self._contact = max(self._contact, now - silence.seconds)
            self._monitored.update(silence.monitored)
            rivals = join.doubts.keys() - {silence.leader}
            self._involved |= rivals.union(silence.votes) - self.voted

    def withdrew(self, rank: int) -> None:
        self._withdrawn.add(rank)

    @property
    def fenced_at(self) -> float:
        """When all who are missing have stopped for good, or infinity if this cannot tell."""
        agreed = len(self._leaders) == 1 and None not in self._leaders and not self._withdrawn
        if agreed and self._absent <= self._monitored and not self._involved:
            return self._contact + SKEW + self._timing.lease + self._timing.grace
        return math.inf
