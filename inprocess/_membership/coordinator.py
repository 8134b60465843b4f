"""The one writer: takes what ranks say and what their links do, and decides each attempt."""

import enum
import math
from collections import Counter

import attrs
import msgspec

from inprocess import _text
from inprocess._membership import messages as m
from inprocess._membership.barrier import Barrier
from inprocess._membership.causes import SAME_EXCEPTION_LIMIT, Inquiry, Streaks, score
from inprocess._membership.electorate import Briefer
from inprocess._membership.office import Office
from inprocess.exception import RestartAbort, RestartError
from inprocess.rank_assignment._chain import Chain


class Phase(enum.Enum):
    GATHER = "arrive at the restart barrier"
    PLAN = "acknowledge the roster"
    RUN = "return"
    FINISH = "acknowledge completion"


@attrs.frozen
class Rules:
    chain: Chain = Chain()
    end_on_same_exception: bool = True
    most_barren: int = 0
    least_gain: int = 1
    steps_from_file: bool = False
    census: bool = False


class Coordinator:
    """The cycle of attempts. `office` settles who is in the job, and whether this one leads."""

    def __init__(self, office: Office, rules: Rules, now: float) -> None:
        self.office = office
        self._rules, self._timing = rules, office.timing
        self._electorate, self._seating = office.electorate, office.seating
        self._briefer = Briefer(self._electorate, office.me)
        self._inquiry, self._streaks = Inquiry(), Streaks()
        self._next_streaks, self._score = self._streaks, m.Score()
        self._speaker = next(iter(self._seating.order), None)
        self._ran = set(self._seating.active)
        self._arrived: set[int] = set()
        self._excused: dict[int, float] = {}
        self._strengths: Counter[float] = Counter()
        self._hold = m.Hold()
        self._started, self._planned, self._serial = -1, math.inf, 0
        self._attempt = self._port = 0
        self._finished = self._known = self._stale = False
        self._beat_at = now + self._timing.beat
        self._enter(Phase.GATHER, now)

    def received(self, link: int, message: m.Up, now: float) -> None:
        if isinstance(message, m.Join):
            if self.office.join(link, message, now):
                self._joined(message, now)
        elif (rank := self._electorate.ranks.get(link)) is not None and not self.office.verdict:
            self._hear(rank, message, now)
        self._advance(now)

    def lost(self, link: int, how: m.Break, now: float) -> None:
        if (rank := self.office.lost(link, how, now)) is not None:
            self._absent(rank, now)
        self._advance(now)

    def due(self) -> float:
        if not self.office.acting:
            return self.office.due()
        return (
            -math.inf if self._stale else min(self.office.due(), self._barrier.due, self._beat_at)
        )

    def tick(self, now: float) -> None:
        self.office.tick(now)
        self._advance(now)
        if not self.office.acting:
            return
        self._dismiss_overdue(now)
        if self._stale:
            self._brief()
        if now >= self._beat_at:
            self._beat_at = now + self._timing.beat
            self._electorate.broadcast(m.Beat(asks=self._barrier.due < math.inf))

    def _joined(self, join: m.Join, now: float) -> None:
        rank = join.peer.rank
        self._started = max(self._started, join.started)
        self._planned = min(self._planned, join.planned)
        self._finished |= join.finished
        self._arrived.discard(rank)
        if self._phase is Phase.FINISH:
            self._electorate.send(rank, m.Finish(self._known))
        else:
            self._stop(now, loss=True)
        self._barrier.awaited.add(rank)
        if self._hold.strength and self.office.acting:
            self._electorate.send(rank, self._hold)

    def _hear(self, rank: int, message: m.Up, now: float) -> None:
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
                self._barrier.extend(rank, now - max(idle, 0))
            case m.Excuse(strength):
                self._barrier.extend(rank, now)
                self._excuse(rank, strength)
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
        self._excuse(rank, 0)
        if self._phase is Phase.PLAN or rank in self._seating.active or rank == self.office.me.rank:
            self._stop(now, loss=True)

    def _advance(self, now: float) -> None:
        self.office.count(now)
        while self.office.buried:
            self._note_burial(*self.office.buried.pop(0), now)
        if not self.office.acting:
            return
        self._announce_hold()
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
        self._stale = True
        if self._phase is not Phase.RUN:
            primary = loss.primary and rank in self._ran and rank not in self._arrived
            self._inquiry.losses[rank] = m.Loss(loss.text, primary)

    def _enter(self, phase: Phase, now: float) -> None:
        self._phase = phase
        if phase is Phase.RUN:
            timeout = self._timing.completion
            self._barrier = Barrier(self._seating.active, timeout, "completion_timeout")
            return
        done = self._arrived if phase is Phase.GATHER else set()
        awaited = self._electorate.voters - done
        self._barrier = Barrier(awaited, self._timing.barrier, "barrier_timeout")
        if phase is not Phase.GATHER:
            self._barrier.start_clock(now)

    def _stop(
        self, now: float, by: int | None = None, loss: bool = False, dump: bool = False
    ) -> None:
        if self._phase is Phase.RUN:
            self._inquiry.first = by
            self._electorate.broadcast(m.Stop(loss, dump))
        if self._phase in (Phase.RUN, Phase.PLAN):
            self._enter(Phase.GATHER, now)

    def _decide(self, now: float) -> None:
        # If all know of a plan, a dead coordinator may have started it for ranks now dead too.
        ended = int(max(self._started, self._planned))
        cause, culprits = None, set[int]()
        if ended >= 0:
            cause, culprits = self._inquiry.conclude(ended, self._seating.peers)
            if self._goes_nowhere(cause, now):
                return
        if self._seat(cause, culprits, now):
            self._attempt = ended + 1
            self._announce(cause, culprits, now)

    def _goes_nowhere(self, cause: m.Cause, now: float) -> bool:
        """Ends the job if it does. Word of progress, where there is any, settles that."""
        rules, reports = self._rules, self._inquiry.reports
        lost = cause.kind == "loss" or not self._ran.isdisjoint(self._inquiry.losses)
        before = next((report.score for report in reports.values()), self._score)
        self._score = score(before, reports, lost, rules.least_gain, rules.steps_from_file)
        tracked = rules.most_barren and any(r.step is not None for r in reports.values())
        advanced = self._score.best != before.best and not self._score.barren
        self._next_streaks = (Streaks() if advanced else self._streaks).after(cause, reports)
        if 0 < rules.most_barren <= self._score.barren:
            text = f"{self._score.barren} attempts in a row made no progress past step"
            self.office.end("stop", f"{text} {self._score.best}; in the last, {cause.text}", now)
        elif rules.end_on_same_exception and not tracked and (bug := self._next_streaks.bug()):
            text = f"{SAME_EXCEPTION_LIMIT} attempts in a row ended in the same way"
            self.office.end("abort", f"{text}: {cause.text}", now, signature=bug)
        return self.office.verdict is not None

    def _seat(self, cause: m.Cause | None, culprits: set[int], now: float) -> bool:
        """Returns whether the roster stands. Discarded ranks must be gone before it does."""
        try:
            roster = self._seating.propose(self._rules.chain, culprits)
        except (RestartAbort, RestartError) as error:
            text = _text.one_line(str(error), 2000) + (f", after {cause.text}" if cause else "")
            self.office.end("error" if isinstance(error, RestartError) else "abort", text, now)
            return False
        discarded = self._electorate.voters.difference(roster.healthy)
        if not discarded:
            self._seating.adopt(roster)
            return True
        self._briefer.brief(self._seating.view(), discarded)
        # The coordinator goes last: a successor would not see the others' links close.
        for rank in sorted(discarded - {self.office.me.rank} or discarded):
            self.office.dismiss(rank, "discarded", "was discarded by the rank policy", now)
        return False

    def _announce(self, cause: m.Cause | None, culprits: set[int], now: float) -> None:
        self._serial += 1
        self.office.close_meeting()
        self._enter(Phase.PLAN, now)
        self._brief()
        order, active = self._seating.order, len(self._seating.active)
        promotions = self._seating.promotions(self._ran) if cause else ""
        for seat, rank in enumerate(order):
            plan = m.Plan(
                self._serial,
                self._attempt,
                seat,
                len(order),
                active,
                cause,
                rank in culprits,
                self._score,
            )
            if seat == 0:
                plan = msgspec.structs.replace(
                    plan,
                    promotions=promotions,
                    census=self._seating.census() if self._rules.census else None,
                    speaker_was_lost=bool(cause) and self._speaker not in self._inquiry.reports,
                )
            self._electorate.send(rank, plan)

    def _start(self, now: float) -> None:
        self._started, self._planned = self._attempt, -1
        self._inquiry, self._streaks = Inquiry(), self._next_streaks
        self._speaker = self._seating.order[0]
        self._ran, self._arrived = set(self._seating.active), set()
        self._enter(Phase.RUN, now)
        address = self._seating.peers[self._seating.order[0]].address
        self._electorate.broadcast(m.Start(address, self._port))

    def _finish(self, now: float) -> None:
        self._enter(Phase.FINISH, now)
        self._electorate.broadcast(m.Finish(self._known))

    def _dismiss_overdue(self, now: float) -> None:
        text = f"did not {self._phase.value} within {self._barrier.limit}"
        for rank in self._barrier.overdue(now, self._excused.keys()):
            if rank in self._electorate.links:
                self.office.dismiss(rank, "evicted", text, now)
                self._absent(rank, now)

    def _brief(self) -> None:
        self._stale = False
        if not self.office.opening:
            self._briefer.brief(self._seating.view(), self.office.dismissed)

    def _excuse(self, rank: int, strength: float) -> None:
        if rank in self._excused:
            self._strengths -= Counter([self._excused.pop(rank)])
        if strength > 0:
            self._excused[rank] = strength
            self._strengths[strength] += 1

    def _announce_hold(self) -> None:
        hold = m.Hold(max(self._strengths, default=0.0), self.office.me.rank in self._excused)
        if hold != self._hold:
            self._hold = hold
            self._electorate.broadcast(hold)
