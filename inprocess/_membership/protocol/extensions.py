"""Which ranks are excused or within a limit of their own, and so cover those who wait for them."""

from collections import Counter

from inprocess._membership.protocol import messages as m
from inprocess._membership.protocol.quorum import Electorate


class Holds:
    def __init__(self, electorate: Electorate, me: int) -> None:
        self.excused: dict[int, float] = {}
        self._electorate, self._me = electorate, me
        self._strengths: Counter[float] = Counter()
        self._announced = m.Hold()

    def set(self, rank: int, strength: float) -> None:
        if rank in self.excused:
            self._strengths -= Counter([self.excused.pop(rank)])
        if strength > 0:
            self.excused[rank] = strength
            self._strengths[strength] += 1

    def announce(self) -> None:
        hold = m.Hold(max(self._strengths, default=0.0), self._me in self.excused)
        if hold != self._announced:
            self._announced = hold
            self._electorate.broadcast(hold)

    def tell(self, newcomer: int) -> None:
        if self._announced.strength:
            self._electorate.send(newcomer, self._announced)
