"""Finds the ranks that stay slow, and decides by experiment whether their processes are to blame.

In a trial, a slow process changes ranks with a peer that does the same work. Both are then measured
again, so a slowness that has merely passed convicts nobody. The trial travels in the `Score`.
"""

import statistics
from collections import Counter
from collections.abc import Callable, Mapping

from msgspec.structs import replace

from inprocess._membership.protocol import messages as m
from inprocess._membership.protocol.rank_table import RankTable

FACTOR, LEAST_COST, LEAST_EXCESS = 1.5, 0.1, 0.002
"""A slow rank works this many times as long as its peers, for this share of a step, and seconds."""
SWEEPS, MOST_TRIALS, _MOST_NAMED = 3, 8, 16


class Stragglers:
    """One replica group's. `tell` reports a finding, and `trials` is what it has tried so far."""

    def __init__(self, table: RankTable, tell: Callable[[m.Finding], None]) -> None:
        self._table, self._tell = table, tell
        self._named: set[tuple[int, int]] = set()
        self.begin(m.Trials())

    def begin(self, trials: m.Trials) -> None:
        """Starts on a new attempt."""
        self.trials = trials
        self.slow: dict[int, m.Slowness] = {}
        """By process."""
        self.wanted: tuple[int, int] | None = None
        """A slow process, and the peer with which it is to change ranks."""
        self._paces: dict[int, m.Pace] = {}
        self._fresh: set[int] = set()
        self._streaks, self._sweeps = Counter[int](), 0

    def hear(self, rank: int, pace: m.Pace) -> bool:
        """Returns whether that completes a sweep, in which every rank has been measured anew."""
        self._paces[rank] = pace
        self._fresh.add(rank)
        if len(self._fresh) < len(self._table.active):
            return False
        self._fresh.clear()
        self._sweeps += 1
        found = _compare(self._paces)
        self._streaks = Counter({rank: self._streaks[rank] + 1 for rank in found})
        self.slow = {rank: how for rank, how in found.items() if self._streaks[rank] >= SWEEPS}
        for rank, how in self.slow.items():
            if (key := (rank, self._place(rank))) not in self._named and not self.trials.pair:
                self._named.add(key)
                if len(self._named) <= _MOST_NAMED:
                    self._say("slow", rank, f"is slow: {how}", how)
        return True

    def convicted(self) -> int | None:
        """Concludes the trial once either is slow, or neither. Returns the process to evict."""
        if not (pair := self.trials.pair):
            return None
        if self.slow.keys().isdisjoint(pair) and self._sweeps < 2 * SWEEPS:
            return None
        (suspect, stand_in), self.trials = pair, replace(self.trials, pair=None)
        self._named.update((rank, self._place(rank)) for rank in pair)
        if suspect in self.slow and stand_in not in self.slow:
            self._say("convicted", suspect, "is slow in another rank too", self.slow[suspect])
            return suspect
        place = self._place(stand_in)
        if stand_in in self.slow:
            self.trials = replace(self.trials, cleared=(*self.trials.cleared, place))
            self._say("cleared", suspect, f"stays: rank {place} is slow whichever process runs it")
        else:
            self._say("cleared", suspect, "stays: it is no longer slow")
        return None

    def choose(self, may_leave: Callable[[int], bool]) -> None:
        """Sets `wanted`, for the slowest process that the job could do without."""
        trials, self.wanted = self.trials, None
        if trials.pair or trials.count >= MOST_TRIALS:
            return
        for rank in sorted(self.slow, key=lambda rank: -self.slow[rank].factor):
            kind = self._paces[rank].kind
            peers = [r for r, pace in self._paces.items() if pace.kind == kind]
            peers = [r for r in peers if not self._streaks[r]]
            if peers and self._place(rank) not in trials.cleared and may_leave(rank):
                self.wanted = rank, min(peers, key=lambda peer: self._paces[peer].usual)
                return

    def next_trials(self, is_planned: bool) -> m.Trials:
        """For the next attempt. A fault calls a trial off."""
        pair = self.wanted if is_planned else None
        return replace(self.trials, pair=pair, count=self.trials.count + bool(pair))

    def _place(self, rank: int) -> int:
        return self._table.order.index(rank)

    def _say(
        self, kind: m.FindingKind, rank: int, text: str, how: m.Slowness | None = None
    ) -> None:
        self._tell(m.Finding(kind, self._table.peers[rank], text, how))


def _compare(paces: Mapping[int, m.Pace]) -> dict[int, m.Slowness]:
    """Sets a rank's quicker steps against its peers' usual ones, so that pauses do not count."""
    kinds: dict[int, list[float]] = {}
    for pace in paces.values():
        kinds.setdefault(pace.kind, []).append(pace.usual)
    usual = {kind: max(statistics.median_low(times), 1e-6) for kind, times in kinds.items()}
    found = {}
    for rank, pace in paces.items():
        peers = usual[pace.kind]
        least = max((FACTOR - 1) * peers, LEAST_COST * pace.step, LEAST_EXCESS)
        if pace.quick - peers > least:
            cost = min((pace.usual - peers) / pace.step, 1.0)
            found[rank] = m.Slowness(round(pace.usual / peers, 2), round(cost, 3))
    return found
