"""The coordinator's cycle of attempts for one replica group, which by default is the whole job."""

import enum
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from msgspec.structs import replace

from inprocess import _text
from inprocess._membership.protocol import messages as m
from inprocess._membership.protocol import rank_table
from inprocess._membership.protocol.accounts import Account
from inprocess._membership.protocol.attempts import ladder
from inprocess._membership.protocol.attempts.causes import FaultAnalysis, ProgressTracker
from inprocess._membership.protocol.attempts.stragglers import Stragglers
from inprocess._membership.protocol.attempts.waits import AbortBarrier, Extensions
from inprocess._membership.protocol.planned_restarts import RestartPlanner
from inprocess._membership.protocol.quorum import Audience, Barrier
from inprocess._membership.protocol.rank_table import RankTable
from inprocess._membership.protocol.reasons import Loss, Reason, Trait
from inprocess._membership.protocol.replacements import Vacancies
from inprocess._membership.protocol.saves import Saves
from inprocess.exception import RestartAbort, RestartError
from inprocess.rank_assignment._groups import group_at
from inprocess.rank_assignment._roster import Roster
from inprocess.rank_assignment._spares import TooFewRanks

if TYPE_CHECKING:
    from inprocess._membership.protocol.coordinator import Coordinator


class Stage(enum.Enum):
    """Where the cycle stands. The first three say what the ranks are awaited to do."""

    GATHER = "arrive at the restart barrier"
    PLAN = "acknowledge the roster"
    RUN = "return"
    RETURNED = "returned"
    FAILED = "failed"


class Group:
    """Stops, gathers, plans and starts the processes in `table`, whom `crew` reaches."""

    def __init__(
        self,
        job: "Coordinator",
        number: int,
        table: RankTable,
        crew: Audience,
        past: m.GroupView,
        now: float,
    ) -> None:
        self.number, self.table, self.crew = number, table, crew
        self._job, self._election, self._rules = job, job.election, job.rules
        self._quorum, self._ledger = job.election.quorum, job.ledger
        self.name = group_at(job.rules.groups, number)
        self.title = str(self.name) if job.rules.groups else ""
        self.planner = RestartPlanner(job.drains, table, crew, job.rules)
        self.vacancies = Vacancies(job.election, job.ledger, job.rules, job.watched, job.arrivals)
        self.extensions, self.aborts = Extensions(crew), AbortBarrier(crew)
        self._analysis, self._progress = FaultAnalysis(), ProgressTracker(job.rules, past.score)
        self._saves, self.account = Saves(past.saved, crew), past.account
        self.stragglers, self._short_since = Stragglers(table, self._tell), math.inf
        self.stragglers.begin(replace(past.score.trials, pair=None))
        self.local: dict[int, m.LocalPlacement] = {}
        self._idle, self._returned_at = set[int](), -math.inf
        self._replay = m.Replay()
        self._speaker = next(iter(table.order), None)
        self._ran = set(table.active)
        self.started, self._planned, self._attempt = past.started, math.inf, past.started
        self.store = "", 0
        """The address and port of the attempt's."""
        self.is_vacant = False
        """It has tried to fill its ranks, and there were too few processes."""
        self.doom: m.End | None = None
        """Why it is to have no other attempt."""
        self.cause: m.Cause | None = None
        self._serial, self._stopped_at = 0, now
        self.enter(Stage.GATHER, now)

    @property
    def due(self) -> float:
        return min(self.barrier.due, self.planner.due, self.aborts.due, self.vacancies.due)

    @property
    def is_returning(self) -> bool:
        """Whether some rank of the running attempt has returned."""
        return len(self.barrier.awaited) < len(self.table.active)

    @property
    def activity(self) -> str:
        if self.stage in (Stage.GATHER, Stage.PLAN):
            if self.is_vacant or self.vacancies.are_awaited:
                return "waiting for replacements"
            return "restarting" if self.started >= 0 else "starting"
        return "running" if self.stage is Stage.RUN else self.stage.value

    def view(self) -> m.GroupView:
        planned = self._progress.next_score if self._rules.groups else self._progress.score
        score = replace(planned, trials=self.stragglers.trials)
        return m.GroupView(self.started, score, self._saves.files, self.account, self._attempt)

    def figures(self) -> m.GroupFigures:
        peers, slow = self.table.peers, self.stragglers.slow.items()
        stragglers = tuple(m.Straggler(m.slot(r), peers[r].host, how) for r, how in slow)
        return m.GroupFigures(self.title, self.account, self._progress.score.restarts, stragglers)

    def note_account(self, account: Account | None) -> None:
        self.account = self.account.merged(account) if account else self.account

    def tick(self, now: float) -> None:
        if self.planner.tick(now):
            self.stop(now, planned=self.planner.reason)
        if now >= self.vacancies.due:  # Some rank has held the roster up meanwhile.
            self.vacancies.due = math.inf

    def joined(self, join: m.Join, now: float) -> None:
        rank = join.peer.rank
        if not self._rules.groups:
            self.started = max(self.started, join.started)
            if join.planned >= 0 or rank == m.slot(rank):  # A replacement may be newer than a plan.
                self._planned = min(self._planned, join.planned)
        self.stop(now, loss=True)
        if self.stage is Stage.GATHER:
            self.barrier.awaited.add(rank)
            if join.seat and join.seat.is_running:  # It has missed the word.
                self.crew.send(rank, m.Stop(loss=True))
        if self._election.acting:
            self.extensions.tell(rank)

    def hear(self, rank: int, message: m.Up, now: float) -> None:
        is_running = self.stage is Stage.RUN
        if not isinstance(message, m.Arrive | m.Ready) and self.planner.hear(rank, message, now):
            self.stop(now, planned=self.planner.reason)
        match message:
            case m.Arrive():
                self.stop(now, by=rank)
                self.add_report(rank, message)
                self._analysis.left_at[rank] = now - message.waited
                self.barrier.awaited.discard(rank)
            case m.Draining():
                self.aborts.hear(rank, message, now)
            case m.Saved():
                self._saves.saved(rank, message, self._job.line)
            case m.Resumed() if is_running:
                self._saves.resumed(message)
            case m.Idle(limit) if is_running:
                is_idle = 0 < limit <= now - self._returned_at  # It may have waited for that rank.
                self._idle.add(rank) if is_idle else self._idle.discard(rank)
            case m.Ready(serial, port) if self.stage is Stage.PLAN and serial == self._serial:
                if rank == self.table.order[0]:
                    self.store = self.table.peers[rank].address, port
                self.barrier.awaited.discard(rank)
            case m.Returned(cut_short) if is_running:
                if cut_short and not self._analysis.cut_short:
                    self._analysis.cut_short = f"{self.table.peers[rank]} {cut_short}"
                    self.crew.broadcast(m.Failing(exited=True))
                self.barrier.start_clock(now)
                self.barrier.awaited.discard(rank)
                self._idle, self._returned_at = set(), now
            case m.AttemptFailed(dump) if is_running:
                self.stop(now, by=rank, dump=dump)
            case m.Failing() if is_running and not self._analysis.failing:
                self._analysis.failing = True
                self.crew.broadcast(message)
            case m.Progress(account):
                self.note_account(account)
            case m.Pace() if is_running and self.stragglers.hear(rank, message):
                self._weigh_stragglers(now)
            case m.Alive(idle):
                self.barrier.extend(rank, now - max(idle, 0))
            case m.Extend(strength):
                self.barrier.extend(rank, now)
                self.extensions.set(rank, strength)
            case m.Leave(report=report):
                self._analysis.reports[rank] = report

    def add_report(self, rank: int, arrival: m.Arrive) -> None:
        if arrival.report.group == self.number:
            self._analysis.add_report(rank, arrival.report)
            self.note_account(arrival.report.account)
        self._saves.add(tuple(file for file in arrival.saved if file.group == self.number))
        self.vacancies.arrived(arrival)

    def absent(self, rank: int, now: float, silent_for: float = 0.0) -> None:
        """A spare's absence disturbs nobody, unless a roster that names it is being announced."""
        self.extensions.set(rank, 0)
        if silent_for and self.stage is Stage.RUN and rank in self.table.active:
            self._analysis.unnoticed = silent_for
        leads_all = rank == self._election.me.rank and not self._rules.groups
        if self.stage is Stage.PLAN or rank in self.table.active or leads_all:
            self.stop(now, loss=True)

    def died(self, rank: int, loss: Loss, now: float) -> None:
        self.barrier.awaited.discard(rank)
        self.planner.review_at(now)
        if self.stage is not Stage.RUN and not loss.has(Trait.NO_FAULT):
            primary = loss.primary and rank in self._ran and rank not in self._job.arrived
            self._analysis.losses[rank] = replace(loss, primary=primary)

    def explain_death(self, rank: int, loss: Loss) -> None:
        if (known := self._analysis.losses.get(rank)) and known.reason is Reason.DIED:
            self._analysis.losses[rank] = replace(loss, primary=known.primary)

    def stop(
        self,
        now: float,
        by: int | None = None,
        loss: bool = False,
        dump: bool = False,
        planned: str = "",
        idle: bool = False,
    ) -> None:
        if self.stage is Stage.RUN:
            self._analysis.first, self._stopped_at = by, now
            self.crew.broadcast(m.Stop(loss, dump, planned, idle))
        if self.stage in (Stage.RUN, Stage.PLAN):
            self.enter(Stage.GATHER, now)

    def enter(self, stage: Stage, now: float) -> None:
        self.stage, timing = stage, self._election.timing
        self.planner.end()
        if stage is Stage.RUN:
            self.planner.begin(now)
            self.barrier = Barrier(self.table.active, timing.completion, "completion_timeout")
            return
        awaited = self.crew.voters if stage in (Stage.GATHER, Stage.PLAN) else set()
        done = self._job.arrived if stage is Stage.GATHER else set()
        self.barrier = Barrier(awaited - done, timing.barrier, "barrier_timeout")
        if stage is Stage.PLAN:
            self.barrier.start_clock(now)

    def review_aborts(self, now: float) -> None:
        live = (rank for rank in self.table.active if rank in self._quorum.voters)
        self.aborts.review((rank for rank in live if rank not in self._job.arrived), now)

    def move_on(self, now: float) -> None:
        if self.stage is Stage.GATHER:
            self.barrier.start_clock(now)
        if self.stage is Stage.RUN and not self.barrier.awaited:
            if self._analysis.cut_short and self._rules.groups:
                self.stop(now, loss=True)  # That rank leaves, and may be replaced.
                return
            if self._analysis.cut_short:
                self._election.end("abort", self._analysis.cut_short, now)
                return
            self.enter(Stage.RETURNED, now)
            self._job.returned(self)
        if self.stage is Stage.RUN and self._idle and self._idle >= self.barrier.awaited:
            self.stop(now, idle=True)
        is_due = self.stage in (Stage.GATHER, Stage.PLAN) and not self.barrier.awaited
        if is_due and self._job.accounts_for(self):
            self._decide(now) if self.stage is Stage.GATHER else self._start(now)

    def _weigh_stragglers(self, now: float) -> None:
        def may_leave(rank: int) -> bool:
            return not self._ledger.leaving and self._job.drains.can_do_without({rank})

        if not self._rules.evicts_stragglers:
            return
        if (convicted := self.stragglers.convicted()) is not None and may_leave(convicted):
            self._ledger.evict([convicted], Loss(Reason.SLOW))
            self.planner.review_at(now)
        self.stragglers.choose(may_leave)
        pair = self.stragglers.wanted
        trial = (
            f"{self.table.peers[pair[0]]} is slow, so another process tries its rank"
            if pair
            else ""
        )
        if trial != self.planner.trial:
            self.planner.trial = trial
            self.planner.review_at(now)

    def _tell(self, finding: m.Finding) -> None:
        finding = replace(finding, group=self.title, attempt=self.started)
        self._quorum.send(self._election.me.rank, finding)

    def _decide(self, now: float) -> None:
        table, analysis = self.table, self._analysis
        table.exchange(None)
        if self.doom:
            self._job.give_up(self, self.doom, now)
            return
        self._job.drains.weigh()
        if self._discard_leaving(now) or self.vacancies.await_recycled(table, now):
            return
        # If all know of a plan, a dead coordinator may have started it for ranks now dead too.
        ended = max(self.started, -1 if self._planned == math.inf else int(self._planned))
        cause, culprits = None, set[int]()
        if ended >= 0:
            cause, culprits = analysis.conclude(ended, table.peers)
            if (decision := self._diagnose()).text:
                cause, culprits = decision.amend(cause, analysis.losses), {*decision.culprits}
            if not self._carry_out(decision, now):
                return
            self.cause = cause = self._saves.conclude(cause, analysis.reports)
            lost = cause.kind == "loss" or not self._ran.isdisjoint(analysis.losses)
            if end := self._progress.judge(cause, analysis.reports, lost):
                self._job.give_up(self, end, now)
                return
        if self._placement(cause, _blamed(cause, culprits), now):
            self._attempt = ended + 1
            table.borrow(self._replay.stand_in)
            self._replay = ladder.fitted(self._replay, table.order, len(table.active))
            is_planned = bool(cause and cause.kind == "planned" and not self._replay.stage)
            trials = self.stragglers.next_trials(is_planned)
            if not table.active.issuperset(trials.pair or ()):
                trials = replace(trials, pair=None)
            self._progress.next_score = replace(self._progress.next_score, trials=trials)
            table.exchange(ladder.exchange(self._replay) or trials.pair)
            self._announce(cause, culprits, now)
        elif self.is_vacant or self.vacancies.are_awaited:
            self._short_since = min(self._short_since, now)

    def _discard_leaving(self, now: float) -> bool:
        crew = self.crew.voters
        if leaving := {rank: why for rank, why in self._ledger.leaving.items() if rank in crew}:
            self._job.discard(leaving, now)
        return bool(leaving)

    def _diagnose(self) -> ladder.Decision:
        table, voters = self.table, self._quorum.voters
        active = [rank for rank in table.order if rank in table.active and rank in voters]
        return ladder.decide(self._analysis.reports, table.peers, active, table.spares())

    def _carry_out(self, decision: ladder.Decision, now: float) -> bool:
        """Returns whether a roster can be made now. An evicted rank must be gone before."""
        self._replay = decision.replay
        if decision.ends_job:
            self._job.give_up(self, m.End("stop", decision.text, diagnosis=decision.diagnosis), now)
            return False
        self._ledger.evict(self._quorum.voters & {*decision.evicted}, Loss(Reason.MISCOMPUTES))
        return not self._discard_leaving(now)

    def _placement(self, cause: m.Cause | None, culprits: set[int], now: float) -> bool:
        """Returns whether the roster stands. Discarded ranks must be gone before it does."""
        try:
            roster: Roster = self.table.propose(self._rules.chain, culprits)
        except (RestartAbort, RestartError) as error:
            if self._rules.groups:
                self.is_vacant = True  # The pool decides what follows.
            elif isinstance(error, RestartError) or not self.vacancies.await_lost(now):
                text = _text.one_line(str(error), 2000) + (f", after {cause.text}" if cause else "")
                text += f". {error.ADVICE}" if isinstance(error, TooFewRanks) else ""
                self._election.end(
                    "error" if isinstance(error, RestartError) else "abort", text, now
                )
            return False
        if not self._rules.suffices(roster) and self.vacancies.await_lost(now):
            return False
        if roster.lost and (discarded := self._quorum.voters & roster.lost):
            self._job.discard(dict.fromkeys(discarded, Loss(Reason.DISCARDED)), now)
            return False
        if self._recycle(roster.active, now):
            return False
        self.table.adopt(roster)
        return True

    def _place(self, active: Sequence[int]) -> None:
        peers = [self.table.peers[rank] for rank in active]
        self.local = rank_table.place_locally(peers, self.vacancies.bound(active))

    def _recycle(self, active: Sequence[int], now: float) -> bool:
        """Returns whether some of these must first make way for fresh processes."""
        vacancies, score = self.vacancies, self._progress.next_score
        self._place(active)
        ranks = vacancies.to_recycle(self.local, self._analysis.reports, score.recycling)
        if ranks and not self._quorum.fresh:  # A newcomer must first count as the others do.
            leaving = dict.fromkeys(vacancies.next_turn(ranks), Loss(Reason.RECYCLED))
            self._ledger.evict(leaving, Loss(Reason.RECYCLED))
            self._job.discard(leaving, now)
        return bool(ranks)

    def _announce(self, cause: m.Cause | None, culprits: set[int], now: float) -> None:
        table, self._serial, self.is_vacant = self.table, self._job.next_serial(), False
        self.vacancies.filled()
        self._election.close_rendezvous()
        self.enter(Stage.PLAN, now)
        self._job.send_contacts()
        order, active = table.order, len(table.active)
        census = table.census() if self._rules.census else None
        census = census and self._analysis.add_to(census, culprits, table.peers)
        blamed = _blamed(cause, culprits)
        if table.exchanged:
            self._place(order[:active])
        for placement, rank in enumerate(order):
            plan = m.Plan(
                self._serial,
                self._attempt,
                placement,
                len(order),
                active,
                cause,
                rank in blamed,
                self._progress.next_score,
                census if placement in (0, len(order) - 1) else None,
                replay=self._replay,
                local=self.local.get(rank),
                saved=self._saves.files,
                group=self.number,
                account=self.account if placement in (0, active - 1) else None,
            )
            if placement == 0 and cause:
                plan = replace(
                    plan,
                    promotions=table.promotions(self._ran),
                    speaker_was_lost=self._speaker not in self._analysis.reports,
                )
            self.crew.send(rank, plan)

    def _start(self, now: float) -> None:
        stopped_at = min(self._stopped_at, self._analysis.stopped_at)
        self._progress.accept()
        self._saves.forget_drafts()
        self.run(now)
        self._job.started(self)
        waited, self._short_since = max(now - self._short_since, 0.0), math.inf
        self.stragglers.begin(self._progress.score.trials)
        self.crew.broadcast(m.Start(*self.store, now - self._stopped_at, now - stopped_at, waited))

    def run(self, now: float) -> None:
        """Enters the attempt that was last planned, here or by the coordinator before."""
        self.started, self._planned = self._attempt, -1
        self._analysis, self._idle, self.aborts = FaultAnalysis(), set(), AbortBarrier(self.crew)
        self._saves.begin(self._attempt)
        self._speaker, self._ran = self.table.order[0], set(self.table.active)
        self.enter(Stage.RUN, now)


def _blamed(cause: m.Cause | None, culprits: set[int]) -> set[int]:
    """Bad numbers count against no rank's faults, and make no policy move a suspect."""
    return set() if cause and cause.kind == "numerics" else culprits
