"""Whom the coordinator is waiting for, and until when."""

import math
from collections.abc import Iterable, Set


class Barrier:
    """The ranks that a phase still waits for. Progress on one puts its deadline back."""

    def __init__(self, awaited: Iterable[int], timeout: float, option: str) -> None:
        self.awaited = set(awaited)
        self.due = math.inf
        self.limit = f"{option} ({timeout:g} s)"
        self._timeout = timeout
        self._progress: dict[int, float] = {}

    def start_clock(self, now: float) -> None:
        if self.due == math.inf:
            self.due = now + self._timeout

    def extend(self, rank: int, progress: float) -> None:
        self._progress[rank] = max(progress, self._progress.get(rank, -math.inf))

    def postpone(self, seconds: float) -> None:
        self.due += seconds
        self._progress = {rank: at + seconds for rank, at in self._progress.items()}

    def overdue(self, now: float, extended: Set[int]) -> list[int]:
        if now < self.due:
            return []
        for rank in extended:
            self.extend(rank, now)
        limits = {
            rank: self._progress.get(rank, -math.inf) + self._timeout for rank in self.awaited
        }
        self.due = min((at for at in limits.values() if at > now), default=now + self._timeout)
        return sorted(rank for rank, at in limits.items() if at <= now)
