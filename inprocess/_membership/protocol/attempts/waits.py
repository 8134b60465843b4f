"""Two things that ranks wait for in an attempt: a slow peer, and the word that they may abort."""

import math
from collections import Counter
from collections.abc import Iterable

from inprocess._membership.protocol import messages as m
from inprocess._membership.protocol.quorum import Audience
from inprocess._membership.protocol.rules import PAUSE

# Lets no rank abort its GPU's collectives while another may still use their results. A kernel that
# is aborted still signals its peers, which then finish with garbage and are not told.


_PATIENCE = PAUSE + 0.5
"""A rank that is silent for this long knows that it has missed news, and reads that first."""


class AbortBarrier:
    """The barrier at the end of one attempt. It does nothing until some rank with a GPU asks."""

    def __init__(self, crew: Audience) -> None:
        self.due = math.inf
        self.waiting: set[int] = set()
        """The ranks that have drained, and wait for the others."""
        self._crew, self._busy = crew, set[int]()
        self._deadline, self._is_open = math.inf, False

    def hear(self, rank: int, draining: m.Draining, now: float) -> None:
        if self._is_open:
            self._crew.send(rank, m.Abort())
            return
        self._busy.discard(rank)
        (self._busy if draining.busy else self.waiting).add(rank)
        self._deadline = min(self._deadline, now + _PATIENCE)

    def review(self, awaited: Iterable[int], now: float) -> None:
        """`awaited` are the live ranks that have yet to leave the attempt."""
        self.due = self._deadline if now < self._deadline else math.inf
        if self._deadline == math.inf or not self._busy.isdisjoint(self._crew.links):
            return
        if now >= self._deadline or self.waiting.issuperset(awaited):
            self._is_open, self.waiting = True, set()
            self._deadline = self.due = math.inf
            self._crew.broadcast(m.Abort())


class Extensions:
    """Announces the strongest timeout extension that any rank gives."""

    def __init__(self, crew: Audience) -> None:
        self.extended: dict[int, float] = {}
        self._crew = crew
        self._strengths: Counter[float] = Counter()
        self._announced = m.Extension()

    def set(self, rank: int, strength: float) -> None:
        if rank in self.extended:
            self._strengths -= Counter([self.extended.pop(rank)])
        if strength > 0:
            self.extended[rank] = strength
            self._strengths[strength] += 1

    def announce(self, coordinator_is_slow: bool) -> None:
        extension = m.Extension(max(self._strengths, default=0.0), coordinator_is_slow)
        if extension != self._announced:
            self._announced = extension
            self._crew.broadcast(extension)

    def tell(self, newcomer: int) -> None:
        if self._announced != m.Extension():
            self._crew.send(newcomer, self._announced)
