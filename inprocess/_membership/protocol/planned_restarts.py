"""Changes to a running job that no fault forces: growth, draining and preemption."""

import math

from inprocess import _text
from inprocess._membership.protocol import messages as m
from inprocess._membership.protocol.election import Office
from inprocess._membership.protocol.ledger import Register
from inprocess._membership.protocol.rules import Rules
from inprocess._membership.protocol.safe_points import Convener
from inprocess.exception import RestartAbort, RestartError
from inprocess.rank_assignment._roster import Roster

DRAINED = "was drained"
_GROWTH_DELAY = 1.0
"""The ranks of a host come back at about the same time, and should cost one restart."""


class Steward:
    def __init__(self, office: Office, register: Register, rules: Rules) -> None:
        self.reason = ""
        """Why the attempt should end at a safe point."""
        self.due = math.inf
        self._office, self._register, self._rules = office, register, rules
        self._seating = office.seating
        self._convener: Convener | None = None
        self._preempted = self._returning = False

    def begin(self, now: float) -> None:
        self._convener = Convener(self._office.electorate, self._seating.active)
        self._returning = False
        if self._preempted:
            self.review_at(now)

    def end(self) -> None:
        self._convener, self.due = None, math.inf

    def hear(self, rank: int, message: m.Up, now: float) -> bool:
        """Returns whether all active ranks now wait at the chosen safe point."""
        match message:
            case m.Preempt() if not self._preempted:
                self._preempted = True
                self.review_at(now)
            case m.Returned() if not self._returning:  # It reaches no further safe point.
                self._returning = True
                self.review_at(now)
            case m.Count() if self._convener:
                self._convener.counted(rank, message)
            case m.Parked() if self._convener:
                return self._convener.parked(rank, message)
        return False

    def review_at(self, time: float) -> None:
        if self._convener:
            self.due = min(self.due, time)

    def admitted(self, now: float) -> None:
        if self._rules.grow or self._register.drained:
            self.review_at(now + _GROWTH_DELAY)

    def tick(self, now: float) -> None:
        if self._convener and now >= self.due:
            self.due = math.inf
            self.weigh_drains()
            self.reason = "" if self._returning else self._draining() or self._growth()
            self._convener.want("stop" if self._preempted else "regroup" if self.reason else "")

    def drain(self, request: m.Drain, now: float) -> m.Notice:
        host, register = request.host, self._register
        if self._office.meeting:
            return m.Notice("stays: the job has not begun its first attempt", "refused")
        hosts = {peer.host for peer in self._seating.peers.values()} | register.drained
        if host not in hosts.union(self._seating.former_hosts.values()):
            known = _text.one_line(", ".join(sorted(hosts)))
            return m.Notice(f"is not a host of this job, which has {known}", "refused")
        ranks = self.ranks_on(host)
        self.review_at(now)
        if request.undo:
            register.drained.discard(host)
            for rank in [rank for rank in ranks if register.leaving.get(rank) == DRAINED]:
                del register.leaving[rank]
            return m.Notice("may join the job again", "done")
        if ranks and not self._roster_without(ranks):
            return m.Notice("stays: too few ranks would be left", "refused")
        register.drained.add(host)
        register.leaving = dict.fromkeys(ranks, DRAINED) | register.leaving
        return m.Notice("leaves at the next safe point")

    def weigh_drains(self) -> None:
        """A drain waits for as long as the job could not go on without its ranks."""
        register = self._register
        if ranks := set[int]().union(*map(self.ranks_on, register.drained)):
            others = {rank: text for rank, text in register.leaving.items() if text != DRAINED}
            possible = self._roster_without(ranks)
            register.leaving = dict.fromkeys(sorted(ranks) if possible else (), DRAINED) | others

    def ranks_on(self, host: str) -> set[int]:
        peers, voters = self._seating.peers, self._office.electorate.voters
        return {rank for rank in peers.keys() & voters if peers[rank].host == host}

    def _draining(self) -> str:
        ranks = self._register.leaving.keys() & {*self._seating.active, self._office.me.rank}
        hosts = ", ".join(sorted({self._seating.peers[rank].host for rank in ranks}))
        return hosts and _text.one_line(f"draining {hosts}")

    def _growth(self) -> str:
        spares = self._office.electorate.voters - self._seating.active
        if not self._rules.grow or all(rank == m.slot(rank) for rank in spares):
            return ""
        roster = self._roster_without(set())
        if not roster or len(roster.active) <= len(self._seating.active):
            return ""
        return f"taking in {m.named(spares.intersection(roster.active))}"

    def _roster_without(self, ranks: set[int]) -> Roster | None:
        """`None` if the job could not go on."""
        try:
            without = ranks | self._register.leaving.keys() | self._office.dismissed.keys()
            roster = self._seating.propose(self._rules.chain, set(), without)
        except (RestartAbort, RestartError):
            return None
        return roster if self._rules.suffices(roster) else None
