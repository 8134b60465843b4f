"""The one writer: takes what ranks say and what their links do, and decides each attempt."""

import enum
import math
from collections.abc import Mapping

import msgspec

from inprocess import _text
from inprocess._membership.protocol import messages as m
from inprocess._membership.protocol.admin_server import Desk
from inprocess._membership.protocol.admission import Lobby
from inprocess._membership.protocol.barrier import Barrier
from inprocess._membership.protocol.causes import Inquiry
from inprocess._membership.protocol.election import Office
from inprocess._membership.protocol.extensions import Holds
from inprocess._membership.protocol.ledger import Register
from inprocess._membership.protocol.planned_restarts import DRAINED, Steward
from inprocess._membership.protocol.progress import Progress
from inprocess._membership.protocol.quorum import Briefer
from inprocess._membership.protocol.rules import Rules
from inprocess.exception import RestartAbort, RestartError

_ROUTINE = m.Arrive, m.Ready


class Phase(enum.Enum):
    GATHER = "arrive at the restart barrier"
    PLAN = "acknowledge the roster"
    RUN = "return"
    FINISH = "acknowledge completion"


class Coordinator:
    """The cycle of attempts. `office` settles who is in the job, and whether this one leads."""

    def __init__(self, office: Office, rules: Rules, now: float) -> None:
        self.office = office
        self._rules, self._timing = rules, office.timing
        self._electorate, self._seating = office.electorate, office.seating
        self._briefer = Briefer(self._electorate, office.me)
        self._register = Register(office, rules.thresholds)
        self._lobby = Lobby(office, self._register)
        self._steward = Steward(office, self._register, rules)
        self._desk = Desk(office, self._register, self._steward)
        past = m.View(()) if office.meeting else office.view  # Each call counts from the start.
        self._inquiry, self._progress = Inquiry(), Progress(rules, past.score)
        self._wait_until: float | None = None
        self._speaker = next(iter(self._seating.order), None)
        self._ran = set(self._seating.active)
        self._arrived: set[int] = set()
        self._holds = Holds(self._electorate, office.me.rank)
        self._started, self._planned, self._serial = past.started, math.inf, 0
        self._attempt = self._port = 0
        self._finished = self._known = self._stale = self._closed = False
        self._beat_at, self._stopped_at = now + self._timing.beat, now
        self._enter(Phase.GATHER, now)

    def received(self, link: int, message: m.Up, now: float) -> None:
        rank, barrier = self._electorate.ranks.get(link), self._barrier
        if rank is not None and not self.office.verdict:
            self._hear(rank, message, now)
            if isinstance(message, _ROUTINE) and barrier is self._barrier and barrier.awaited:
                return  # Most messages only shorten the wait.
        elif isinstance(message, m.Visit):
            self._desk.receive(link, message, now)
            self._stale |= isinstance(message, m.Drain)
        elif isinstance(message, m.Join):
            if message.applies and not self.office.knows(message.peer.rank):
                self._lobby.apply(link, message)
            elif self.office.join(link, message, now):
                self._joined(message, now)
        elif link in self._lobby.applicants:
            self._lobby.hear(link, message)
        self._advance(now)

    def lost(self, link: int, how: m.Break, now: float) -> None:
        self._lobby.lost(link)
        self._desk.lost(link)
        if (rank := self.office.lost(link, how, now)) is not None:
            if how == "silent" and self._phase is Phase.RUN and rank in self._seating.active:
                self._inquiry.unnoticed = self._timing.silence
            self._absent(rank, now)
        self._advance(now)

    def due(self) -> float:
        if not self.office.acting:
            return self.office.due()
        times = self.office.due(), self._barrier.due, self._beat_at, self._steward.due
        return (
            -math.inf if self._stale else min(*times, self._desk.due, self._wait_until or math.inf)
        )

    def tick(self, now: float) -> None:
        self.office.tick(now)
        self._advance(now)
        if not self.office.acting:
            return
        self._dismiss_overdue(now)
        self._steward.tick(now)
        if now >= self._desk.due:
            self._desk.answer_askers(max(self._started, 0), self._activity())
        if self._wait_until and now >= self._wait_until:
            self._wait_until = 0.0
        if self._stale:
            self._brief()
        if now >= self._beat_at:
            self._beat_at = now + self._timing.beat
            self._electorate.broadcast(m.Beat(asks=self._barrier.due < math.inf))

    def _joined(self, join: m.Join, now: float) -> None:
        rank = join.peer.rank
        self._started = max(self._started, join.started)
        if join.planned >= 0 or rank == m.slot(rank):  # A replacement may be newer than the plan.
            self._planned = min(self._planned, join.planned)
        self._lobby.cancel_roll()
        self._register.joined(join.peer)
        self._finished |= join.finished
        self._arrived.discard(rank)
        if self._phase is Phase.FINISH:
            self._electorate.send(rank, m.Finish(self._known))
        else:
            self._stop(now, loss=True)
        self._barrier.awaited.add(rank)
        if self.office.acting:
            self._holds.tell(rank)

    def _hear(self, rank: int, message: m.Up, now: float) -> None:
        if not isinstance(message, _ROUTINE) and self._steward.hear(rank, message, now):
            self._stop(now, planned=self._steward.reason)
        match message:
            case m.Arrive(report, keys) if self._phase is not Phase.FINISH:
                self._stop(now, by=rank)
                self._inquiry.reports[rank], self._seating.keys[rank] = report, keys
                self._arrived.add(rank)
                self._barrier.awaited.discard(rank)
            case m.Ready(serial, port) if self._phase is Phase.PLAN and serial == self._serial:
                self._port = port if rank == self._seating.order[0] else self._port
                self._barrier.awaited.discard(rank)
            case m.Returned() if self._phase is Phase.RUN:
                self._barrier.start_clock(now)
                self._barrier.awaited.discard(rank)
            case m.Finished(known) if self._phase is Phase.FINISH and known == self._known:
                self._barrier.awaited.discard(rank)
            case m.Fault(dump) if self._phase is Phase.RUN:
                self._stop(now, by=rank, dump=dump)
            case m.Alive(idle):
                self._desk.alive[rank] = message
                self._barrier.extend(rank, now - max(idle, 0))
            case m.Excuse(strength):
                self._barrier.extend(rank, now)
                self._holds.set(rank, strength)
            case m.Checked():
                self._register.checked(rank, message)
            case m.Roll():
                self._stale |= self._lobby.answered(rank, message)
            case m.Gone(ranks):
                self.office.bury_all(ranks)
            case m.Leave():
                self._inquiry.reports[rank] = message.report
                self.office.leaving(rank, message)
                self._absent(rank, now)
            case m.Quit(text, True):
                self.office.end("stop", text, now)
            case m.Quit(text):
                self.office.end("abort", f"{self._seating.peers[rank]} {text}", now)

    def _absent(self, rank: int, now: float) -> None:
        """A spare's absence disturbs nobody, unless a roster that names it is being announced."""
        self._holds.set(rank, 0)
        self._lobby.cancel_roll()
        if self._phase is Phase.PLAN or rank in self._seating.active or rank == self.office.me.rank:
            self._stop(now, loss=True)

    def _advance(self, now: float) -> None:
        self.office.count(now)
        while self.office.buried:
            self._note_burial(*self.office.buried.pop(0), now)
        if self.office.acting:
            self._holds.announce()
            self._let_out(now)
            self._let_in(now)
            self._move_on(now)
        if self.office.acting:
            self._let_in(now)  # Nobody enters while a roster is being announced.
        if self.office.verdict:
            self._lobby.close()
            self._desk.close(() if self._closed else self._register.kept)
            self._closed = True

    def _let_out(self, now: float) -> None:
        """A sick rank goes at once, and so does a drained one if that disturbs nobody."""
        if self._phase is Phase.PLAN and self._register.leaving:
            self._stop(now)
        for rank, text in self._register.leaving.items() if self._phase is Phase.RUN else ():
            if rank in self.office.dismissed:
                continue
            if text != DRAINED:
                self.office.dismiss(rank, m.Out("evicted", text), now)
                self._absent(rank, now)
            elif rank not in self._seating.active and rank != self.office.me.rank:
                self.office.dismiss(rank, m.Out("discarded", text, for_good=True), now)

    def _let_in(self, now: float) -> None:
        may_enter = self._phase in (Phase.RUN, Phase.GATHER) and not self._finished
        for rank, arrival in self._lobby.admit(may_enter).items():
            self._seating.keys[rank] = arrival.keys
            self._arrived.add(rank)
            self._holds.tell(rank)
            self._steward.admitted(now)
            self._note(f"{self._seating.peers[rank]} has joined as a spare, in place of a lost one")
        if self._lobby.roll_is_due:
            self._brief()
            self._lobby.call_roll()

    def _move_on(self, now: float) -> None:
        if self._phase is Phase.GATHER:
            self._barrier.start_clock(now)
            if self._finished:
                self._finish(now)
        if self._phase is Phase.RUN and not self._barrier.awaited:
            self._finish(now)
        if self._barrier.awaited or not self.office.settled:
            return
        if self._phase is Phase.GATHER:
            self._decide(now)
        elif self._phase is Phase.PLAN:
            self._start(now)
        elif self._phase is Phase.FINISH and not self._known:
            self._known = True
            self._finish(now)
        elif self._phase is Phase.FINISH:
            self.office.conclude(m.Release(self._seating.lost), now)

    def _note_burial(self, rank: int, loss: m.Loss, now: float) -> None:
        self._absent(rank, now)
        self._barrier.awaited.discard(rank)
        self._register.buried(rank, loss)
        self._steward.review_at(now)
        self._stale = True
        if self._phase is not Phase.RUN:
            primary = loss.primary and rank in self._ran and rank not in self._arrived
            self._inquiry.losses[rank] = m.Loss(loss.text, primary)

    def _enter(self, phase: Phase, now: float) -> None:
        self._phase = phase
        self._steward.end()
        if phase is Phase.RUN:
            self._steward.begin(now)
            timeout = self._timing.completion
            self._barrier = Barrier(self._seating.active, timeout, "completion_timeout")
            return
        done = self._arrived if phase is Phase.GATHER else set()
        awaited = self._electorate.voters - done
        self._barrier = Barrier(awaited, self._timing.barrier, "barrier_timeout")
        if phase is not Phase.GATHER:
            self._barrier.start_clock(now)

    def _stop(
        self,
        now: float,
        by: int | None = None,
        loss: bool = False,
        dump: bool = False,
        planned: str = "",
    ) -> None:
        if self._phase is Phase.RUN:
            self._inquiry.first, self._stopped_at = by, now
            self._electorate.broadcast(m.Stop(loss, dump, planned))
        if self._phase in (Phase.RUN, Phase.PLAN):
            self._enter(Phase.GATHER, now)

    def _decide(self, now: float) -> None:
        self._steward.weigh_drains()
        if leaving := self._register.leaving:
            self._discard(leaving, now)
            return
        # If all know of a plan, a dead coordinator may have started it for ranks now dead too.
        ended = max(self._started, -1 if self._planned == math.inf else int(self._planned))
        cause, culprits = None, set[int]()
        if ended >= 0:
            cause, culprits = self._inquiry.conclude(ended, self._seating.peers)
            lost = cause.kind == "loss" or not self._ran.isdisjoint(self._inquiry.losses)
            if end := self._progress.judge(cause, self._inquiry.reports, lost):
                self.office.end(end.kind, end.text, now, end.signature)
                return
        if self._seat(cause, culprits, now):
            self._attempt = ended + 1
            self._announce(cause, culprits, now)

    def _seat(self, cause: m.Cause | None, culprits: set[int], now: float) -> bool:
        """Returns whether the roster stands. Discarded ranks must be gone before it does."""
        try:
            roster = self._seating.propose(self._rules.chain, culprits)
        except (RestartAbort, RestartError) as error:
            if isinstance(error, RestartError) or not self._awaits_replacements(now):
                text = _text.one_line(str(error), 2000) + (f", after {cause.text}" if cause else "")
                self.office.end("error" if isinstance(error, RestartError) else "abort", text, now)
            return False
        if not self._rules.suffices(roster) and self._awaits_replacements(now):
            return False
        if discarded := self._electorate.voters.difference(roster.healthy):
            self._discard(dict.fromkeys(discarded, "was discarded by the rank policy"), now)
            return False
        self._seating.adopt(roster)
        return True

    def _awaits_replacements(self, now: float) -> bool:
        if self.office.meeting or not (wait := self._rules.replacement_wait):
            return False
        if self._wait_until is None:
            self._wait_until = now + wait
            self._note(f"too few ranks are left; waiting up to {wait:g} s for replacements")
        return now < self._wait_until

    def _discard(self, reasons: Mapping[int, str], now: float) -> None:
        self._briefer.brief(self._view(), reasons)
        # The coordinator goes last: a successor would not see the others' links close.
        for rank in sorted(reasons.keys() - {self.office.me.rank} or reasons):
            self.office.dismiss(
                rank, m.Out("discarded", reasons[rank], reasons[rank] == DRAINED), now
            )

    def _announce(self, cause: m.Cause | None, culprits: set[int], now: float) -> None:
        self._serial, self._wait_until = self._serial + 1, None
        self.office.close_meeting()
        self._enter(Phase.PLAN, now)
        self._brief()
        order, active = self._seating.order, len(self._seating.active)
        promotions = self._seating.promotions(self._ran) if cause else ""
        census = self._seating.census() if self._rules.census else None
        census = census and self._inquiry.add_to(census, culprits, self._seating.peers)
        for seat, rank in enumerate(order):
            plan = m.Plan(
                self._serial,
                self._attempt,
                seat,
                len(order),
                active,
                cause,
                rank in culprits,
                self._progress.next_score,
                census if seat in (0, len(order) - 1) else None,
            )
            if seat == 0:
                plan = msgspec.structs.replace(
                    plan,
                    promotions=promotions,
                    speaker_was_lost=bool(cause) and self._speaker not in self._inquiry.reports,
                )
            self._electorate.send(rank, plan)

    def _start(self, now: float) -> None:
        self._started, self._planned = self._attempt, -1
        self._inquiry = Inquiry()
        self._progress.accept()
        self._stale |= self._register.started()
        self._speaker = self._seating.order[0]
        self._ran, self._arrived = set(self._seating.active), set()
        self._enter(Phase.RUN, now)
        address = self._seating.peers[self._seating.order[0]].address
        self._electorate.broadcast(m.Start(address, self._port, now - self._stopped_at))

    def _finish(self, now: float) -> None:
        self._enter(Phase.FINISH, now)
        self._electorate.broadcast(m.Finish(self._known))

    def _dismiss_overdue(self, now: float) -> None:
        text = f"did not {self._phase.value} within {self._barrier.limit}"
        for rank in self._barrier.overdue(now, self._holds.excused.keys()):
            if rank in self._electorate.links:
                self.office.dismiss(rank, m.Out("evicted", text), now)
                self._absent(rank, now)

    def _brief(self) -> None:
        self._stale = False
        if not self.office.opening:
            self._briefer.brief(self._view(), self.office.dismissed)
            self._desk.briefed(self._briefer.line)

    def _view(self) -> m.View:
        view, fresh = self._register.add_to(self._seating.view()), sorted(self._electorate.fresh)
        score = self._progress.score
        return msgspec.structs.replace(view, fresh=tuple(fresh), started=self._started, score=score)

    def _activity(self) -> str:
        if self._phase in (Phase.RUN, Phase.FINISH):
            return "running" if self._phase is Phase.RUN else "finishing"
        if self._wait_until:
            return "waiting for replacements"
        return "restarting" if self._started >= 0 else "starting"

    def _note(self, text: str) -> None:
        self._electorate.send(self.office.me.rank, m.Notice(text))
