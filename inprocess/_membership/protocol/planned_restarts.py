"""Changes to a running job that no fault forces: growth, draining and preemption."""

import math
from typing import TYPE_CHECKING

from inprocess import _text
from inprocess._membership.protocol import messages as m
from inprocess._membership.protocol.election import Election
from inprocess._membership.protocol.ledger import Ledger
from inprocess._membership.protocol.quorum import Audience
from inprocess._membership.protocol.rank_table import RankTable
from inprocess._membership.protocol.reasons import Loss, Reason
from inprocess._membership.protocol.rules import Rules
from inprocess._membership.protocol.safe_points import SafePointChooser
from inprocess.exception import RestartAbort, RestartError
from inprocess.rank_assignment._roster import Roster

if TYPE_CHECKING:
    from inprocess._membership.protocol.attempts.pool import Pool

_DRAINED, _SLOW = Loss(Reason.DRAINED), Loss(Reason.SLOW)
_GROWTH_DELAY = 1.0
"""The ranks of a host come back at about the same time, and should cost one restart."""


class Drains:
    """What the whole job is asked to do: to give hosts up, or to stop."""

    def __init__(
        self, election: Election, ledger: Ledger, rules: Rules, pool: "Pool | None"
    ) -> None:
        self.election, self.ledger, self._rules, self._pool = election, ledger, rules, pool
        self._table = election.table
        self.is_preempted = False
        self.forced: set[str] = set()
        """The hosts whose drain waits for no safe point."""

    @property
    def _is_known(self) -> bool:
        """Whether the groups have been taken over. Until then, a request waits for `weigh`."""
        return not self._pool or bool(self._pool.groups)

    def request(self, request: m.Drain) -> m.Notice:
        host, ledger = request.host, self.ledger
        if self.election.rendezvous:
            return m.Notice("stays: the job has not begun its first attempt", "refused")
        hosts = {peer.host for peer in self._table.peers.values()} | ledger.drained
        if host not in hosts.union(self._table.former_hosts.values()):
            known = _text.one_line(", ".join(sorted(hosts)))
            return m.Notice(f"is not a host of this job, which has {known}", "refused")
        ranks = self.ranks_on(host)
        if request.undo:
            ledger.drained.discard(host)
            self.forced.discard(host)
            for rank in [rank for rank in ranks if ledger.leaving.get(rank) == _DRAINED]:
                del ledger.leaving[rank]
            return m.Notice("may join the job again", "done")
        if ranks and self._is_known and not self.can_do_without(ranks):
            return m.Notice("stays: too few ranks would be left", "refused")
        ledger.drained.add(host)
        ledger.evict(ranks if self._is_known else (), _DRAINED)
        if request.force:
            self.forced.add(host)
            return m.Notice("leaves now, without waiting for a safe point")
        return m.Notice("leaves at the next safe point. If the script has none, add --force")

    def weigh(self) -> None:
        """A drain waits for as long as the job could not go on without its ranks."""
        ledger = self.ledger
        if any(loss == _SLOW for loss in ledger.leaving.values()) and not self.can_do_without(
            set()
        ):
            ledger.leaving = {rank: why for rank, why in ledger.leaving.items() if why != _SLOW}
        sick = ledger.draining & self.election.quorum.voters
        if ranks := sick.union(*map(self.ranks_on, ledger.drained)):
            possible = self.can_do_without(ranks)
            ledger.leaving = {
                rank: loss for rank, loss in ledger.leaving.items() if loss != _DRAINED
            }
            ledger.evict(sorted(ranks) if possible else (), _DRAINED)

    def ranks_on(self, host: str) -> set[int]:
        peers, voters = self._table.peers, self.election.quorum.voters
        return {rank for rank in peers.keys() & voters if peers[rank].host == host}

    def roster_without(self, ranks: set[int]) -> Roster | None:
        """`None` if the job could not go on."""
        try:
            without = ranks | self.ledger.leaving.keys() | self.election.dismissed.keys()
            roster = self._table.propose(self._rules.chain, set(), without)
        except (RestartAbort, RestartError):
            return None
        return roster if self._rules.suffices(roster) else None

    def can_do_without(self, ranks: set[int]) -> bool:
        return self._pool.can_do_without(ranks) if self._pool else bool(self.roster_without(ranks))


class RestartPlanner:
    """Decides whether a group's attempt should end at a safe point, and has it agree on one."""

    def __init__(self, drains: Drains, table: RankTable, crew: Audience, rules: Rules) -> None:
        self.reason = ""
        """Why the attempt should end at a safe point."""
        self.trial = ""
        """Says which slow rank another process is to try."""
        self.due = math.inf
        self._drains, self._ledger, self._rules = drains, drains.ledger, rules
        self._table, self._crew = table, crew
        self._chooser: SafePointChooser | None = None
        self._returning = False

    def begin(self, now: float) -> None:
        self._chooser = SafePointChooser(self._crew, self._table.active)
        self._returning, self.trial = False, ""
        if self._drains.is_preempted:
            self.review_at(now)

    def end(self) -> None:
        self._chooser, self.due = None, math.inf

    def hear(self, rank: int, message: m.Up, now: float) -> bool:
        """Returns whether all active ranks now wait at the chosen safe point."""
        match message:
            case m.Returned() if not self._returning:  # It reaches no further safe point.
                self._returning = True
                self.review_at(now)
            case m.Count() if self._chooser:
                self._chooser.counted(rank, message)
            case m.Parked() if self._chooser:
                return self._chooser.parked(rank, message)
        return False

    def review_at(self, time: float) -> None:
        if self._chooser:
            self.due = min(self.due, time)

    def admitted(self, now: float) -> None:
        if self._rules.grow or self._ledger.drained or self._ledger.draining:
            self.review_at(now + _GROWTH_DELAY)

    def tick(self, now: float) -> bool:
        """Returns whether the attempt must end now."""
        if not self._chooser or now < self.due:
            return False
        self.due = math.inf
        self._drains.weigh()
        leaving = {} if self._returning else self._leaving()
        hosts = {self._table.peers[rank].host for rank, why in leaving.items() if why != _SLOW}
        reasons = [f"draining {', '.join(sorted(hosts))}"] * bool(hosts)
        reasons += [f"evicting {m.named(leaving)}, which is slow"] * bool(leaving)
        reasons += [] if self._returning or leaving else [self._growth() or self.trial]
        self.reason = _text.one_line(next(iter(reasons), ""))
        if hosts & self._drains.forced:
            return True
        stops = self._drains.is_preempted
        self._chooser.want("stop" if stops else "regroup" if self.reason else "")
        return False

    def _leaving(self) -> dict[int, Loss]:
        """The processes that cannot leave without a restart."""
        leaders = () if self._rules.groups else [self._drains.election.me.rank]
        ranks = self._ledger.leaving.keys() & {*self._table.active, *leaders}
        return {rank: self._ledger.leaving[rank] for rank in ranks}

    def _growth(self) -> str:
        spares = self._crew.voters - self._table.active
        if not self._rules.grow or all(rank == m.slot(rank) for rank in spares):
            return ""
        roster = self._drains.roster_without(set())
        if not roster or len(roster.active) <= len(self._table.active):
            return ""
        return f"taking in {m.named(spares.intersection(roster.active))}"
