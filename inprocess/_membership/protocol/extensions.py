"""Which ranks are unprotected or within a limit of their own, and so may be waited for."""

from collections import Counter

from inprocess._membership.protocol import messages as m
from inprocess._membership.protocol.quorum import Quorum


class Extensions:
    """Announces the strongest timeout extension that any rank gives."""

    def __init__(self, quorum: Quorum, me: int) -> None:
        self.extended: dict[int, float] = {}
        self._quorum, self._me = quorum, me
        self._strengths: Counter[float] = Counter()
        self._announced = m.Extension()

    def set(self, rank: int, strength: float) -> None:
        if rank in self.extended:
            self._strengths -= Counter([self.extended.pop(rank)])
        if strength > 0:
            self.extended[rank] = strength
            self._strengths[strength] += 1

    def announce(self) -> None:
        extension = m.Extension(max(self._strengths, default=0.0), self._me in self.extended)
        if extension != self._announced:
            self._announced = extension
            self._quorum.broadcast(extension)

    def tell(self, newcomer: int) -> None:
        if self._announced.strength:
            self._quorum.send(newcomer, self._announced)
