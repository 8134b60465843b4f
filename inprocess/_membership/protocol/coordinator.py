"""The one writer: takes what ranks say and what their links do, and decides for the whole job.

Each replica group has its own cycle of attempts, in `attempts/`.
"""

import itertools
import math
from collections.abc import Mapping

from msgspec.structs import replace

from inprocess._membership.protocol import messages as m
from inprocess._membership.protocol.admin_server import AdminServer
from inprocess._membership.protocol.attempts.pool import Pool
from inprocess._membership.protocol.attempts.replica_group import Group, Stage
from inprocess._membership.protocol.attempts.rounds import Rounds
from inprocess._membership.protocol.election import Election
from inprocess._membership.protocol.ledger import Ledger
from inprocess._membership.protocol.planned_restarts import Drains
from inprocess._membership.protocol.quorum import Barrier, ContactSender, RollCall
from inprocess._membership.protocol.reasons import Loss, Reason, Trait
from inprocess._membership.protocol.replacements import Admission
from inprocess._membership.protocol.rules import Rules

_ROUTINE = m.Arrive, m.Ready
_FIGURES = m.Progress, m.Pace, m.Scrape
_FRESH = 0.25
"""For how long the same figures serve, so that scrapers cannot keep the coordinator busy."""
_OF_A_ROUND = m.Enter, m.Exit, m.Stuck, m.Echo


class Coordinator:
    """Runs the job. `election` settles who is in it, and whether this process leads.

    With `replica_groups` the groups have run on through the election. They are taken over once
    every process is accounted for and has answered a roll call; what they say until then is held.
    """

    def __init__(
        self, election: Election, rules: Rules, shown: m.Figures | None, now: float
    ) -> None:
        """`shown` are the last figures of the coordinator before."""
        self.election, self.rules = election, rules
        self._timing, self._quorum, self._table = election.timing, election.quorum, election.table
        self._contacts = ContactSender(self._quorum, election.me, election.view, now)
        self.ledger = Ledger(election, rules.thresholds)
        self._admission = Admission(election, self.ledger)
        self._pool = Pool(self, rules.groups) if rules.groups else None
        self.drains = Drains(election, self.ledger, rules, self._pool)
        self._admin = AdminServer(election, self.ledger, self.drains)
        self.watched, self.next_serial = self._admin.watched, itertools.count(1).__next__
        self.arrived: set[int] = set()
        self.arrivals: dict[int, m.Arrive] = {}
        """The processes that wait for a roster, and what each said when it last came."""
        self._groups: list[Group] = self._pool.groups if self._pool else []
        if not self._pool:  # Each call counts from the start.
            past = (m.GroupView(),) if election.rendezvous else election.view.groups
            self._groups.append(Group(self, 0, self._table, self._quorum, past[0], now))
        self._shown, self._shown_at = shown, -math.inf
        self._rounds = Rounds(election, self._groups)
        self._held: dict[int, list[m.Up]] = {}
        self._joins: dict[int, m.Join] = {}
        self._roll: RollCall | None = None
        self._roll_is_due = bool(self._pool)
        self._confirming: dict[int, m.Confirm] = {}
        self._finishing: Barrier | None = None
        self._finished = self._known = self._stale = self._closed = False
        self._beat_at = now + self._timing.beat

    @property
    def line(self) -> tuple[m.Peer, ...]:
        return self._contacts.line

    def received(self, link: int, message: m.Up, now: float) -> None:
        if (rank := self._quorum.ranks.get(link)) is not None and not self.election.verdict:
            group = self._group_of(rank)
            barrier, stage = group and group.barrier, group and group.stage
            saved_at = group and group.account.saved_at
            self._hear(rank, message, now)
            if isinstance(message, _FIGURES):
                # Only rank 0 may have timed a checkpoint, and it may be lost with the coordinator.
                self._stale |= bool(group and group.account.saved_at != saved_at)
                return
            if group and isinstance(message, _OF_A_ROUND):
                self._rounds.review(now)
                if group.stage is stage and not self.election.verdict:
                    return
            is_routine = group and isinstance(message, _ROUTINE) and not group.aborts.waiting
            if is_routine and group and barrier is group.barrier and barrier.awaited:
                return  # Most messages only shorten the wait.
        elif isinstance(message, m.AdminRequest):
            running = (group.table.active for group in self._groups if group.stage is Stage.RUN)
            self._admin.receive(link, message, now, itertools.chain.from_iterable(running))
            if isinstance(message, m.Drain):
                self._stale = True
                self._review_plans(now)
            if isinstance(message, m.Died):
                self._explain_death(message)
        elif isinstance(message, m.Join):
            if message.applies and not self.election.knows(message.peer.rank):
                self._admission.apply(link, message)
            elif self.election.join(link, message, now):
                self._joined(message, now)
        elif link in self._admission.applicants:
            self._admission.hear(link, message)
        self._advance(now)

    def lost(self, link: int, how: m.Break, now: float, contact: float) -> None:
        self._admission.lost(link)
        self._admin.lost(link)
        if (rank := self.election.lost(link, how, contact)) is not None:
            self._absent(rank, now, self._timing.silence if how == "silent" else 0.0)
        self._advance(now)

    def postpone(self, seconds: float) -> None:
        for barrier in self._barriers():
            barrier.postpone(seconds)
        for group in self._groups:
            group.vacancies.postpone(seconds)

    def due(self) -> float:
        if not self.election.acting:
            return self.election.due()
        if self._confirming or self._stale:  # A tick answers, when all links have been read afresh.
            return -math.inf
        times = [barrier.due for barrier in self._barriers()] + [g.due for g in self._groups]
        return min(self.election.due(), self._beat_at, self._contacts.due, self._admin.due, *times)

    def tick(self, now: float) -> None:
        self.election.tick(now)
        self._advance(now)
        if not self.election.acting:
            return
        self._dismiss_overdue(now)
        while self._confirming:
            self._quorum.send(*self._confirming.popitem())
        for group in self._groups:
            group.tick(now)
        self._rounds.review(now)
        if now >= self._admin.due:
            self._admin.answer_askers(self._groups, self._activity)
        if self._stale:
            self.send_contacts()
        if now >= self._beat_at:
            self._beat_at = now + self._timing.beat
            asks = any(group.barrier.due < math.inf for group in self._groups)
            self._quorum.broadcast(m.Beat(asks))
        self._contacts.renew_mates(now)

    def accounts_for(self, group: Group) -> bool:
        """Whether none of its processes is missing, or on the way out."""
        if self.election.settled or not self._pool:
            return self.election.settled
        links, dismissed = self._quorum.links, self.election.dismissed
        return all(rank in links and rank not in dismissed for rank in group.crew.voters)

    def discard(self, reasons: Mapping[int, Loss], now: float) -> None:
        self._contacts.send_contacts(self._view(), reasons)
        # The coordinator goes last: a successor would not see the others' links close.
        for rank in sorted(reasons.keys() - {self.election.me.rank} or reasons):
            local = next((g.local[rank] for g in self._groups if rank in g.local), None)
            out = m.Out("discarded", reasons[rank], local.device if local else None)
            self.election.dismiss(rank, out, now)

    def started(self, group: Group) -> None:
        self.arrived.difference_update(group.table.order)
        self._stale |= self.ledger.started()
        if not self._pool:
            self.election.started()
        elif group is self._model_for_spares():
            for rank in sorted(self._pool.spares()):
                self._stand_by(rank, group)

    def returned(self, group: Group) -> None:
        if self._pool:
            group.crew.broadcast(m.Completed())
            self._stale = True
        else:
            self._finished = True

    def give_up(self, group: Group, end: m.End, now: float) -> None:
        end = replace(end, gone=self._table.lost)
        self._pool.give_up(group, end, now) if self._pool else self.election.conclude(end, now)

    def send_contacts(self) -> None:
        self._stale = False
        if not self.election.opening:
            self._contacts.send_contacts(self._view(), self.election.dismissed)
            self._admin.informed(self._contacts.line)

    def note(self, text: str) -> None:
        self._quorum.send(self.election.me.rank, m.Notice(text))

    def _group_of(self, rank: int) -> Group | None:
        return self._pool.owners.get(rank) if self._pool else self._groups[0]

    def _joined(self, join: m.Join, now: float) -> None:
        rank = join.peer.rank
        self._cancel_rolls()
        self.ledger.joined(join.peer)
        self._finished |= join.finished
        self.arrived.discard(rank)
        self._roll_is_due = bool(self._pool)
        if self._finishing:
            self._quorum.send(rank, m.Finish(self._known))
            self._finishing.awaited.add(rank)
        elif not self._groups:
            self._joins[rank], self._held[rank] = join, []
        elif group := self._group_of(rank):
            group.joined(join, now)
        elif self._pool:
            self._pool.barrier.awaited.add(rank)
            self._pool.extensions.tell(rank)

    def _hear(self, rank: int, message: m.Up, now: float) -> None:
        match message:
            case m.Confirm():
                self._confirming[rank] = message
            case m.Finished(known) if self._finishing and known == self._known:
                self._finishing.awaited.discard(rank)
            case m.Alive():
                self._admin.hear(rank, message, now)
            case m.Scrape() if self.election.acting:
                self._show_figures(rank, now)
            case m.Preempt() if not self.drains.is_preempted:
                self.drains.is_preempted = True
                self._review_plans(now)
            case m.Checked():
                self.ledger.checked(rank, message)
                if message.drain:
                    self._review_plans(now)
            case m.Roll():
                self.election.answered(rank, message)
                self._stale |= self._admission.answered(rank, message)
                if self._roll and self._roll.completed_by(rank, message):
                    self._settled(now)
            case m.Gone(ranks):
                self.election.hear_of_deaths(ranks, now)
            case m.Leave():
                self.election.leaving(rank, message)
                self._absent(rank, now)
            case m.Dying(loss):
                self.election.dying(rank, loss)
            case m.Quit(of_group=of_group) if not (of_group and self._pool):
                self.election.conclude(self._ending(rank, message), now)
        if self._groups:
            self._pass_on(rank, message, now)
        elif not isinstance(message, (m.Roll, m.Alive, m.Confirm, *_FIGURES)):
            self._held.setdefault(rank, []).append(message)

    def _pass_on(self, rank: int, message: m.Up, now: float) -> None:
        if isinstance(message, m.Arrive):
            self._note_arrival(rank, message)
        if (group := self._group_of(rank)) and isinstance(message, _OF_A_ROUND):
            self._rounds.hear(group, rank, message, now)
        elif group and self._pool and isinstance(message, m.Quit):
            self._pool.quit(group, rank, self._ending(rank, message), now)
        elif group:
            group.hear(rank, message, now)

    def _ending(self, rank: int, quit: m.Quit) -> m.End:
        if quit.for_good:
            return m.End("stop", quit.text, self._table.lost)
        return m.End("abort", f"{self._table.peers[rank]} {quit.text}", self._table.lost)

    def _note_arrival(self, rank: int, arrival: m.Arrive) -> None:
        self._table.keys[rank], self.arrivals[rank] = arrival.keys, arrival
        self.arrived.add(rank)
        if self._pool:
            self._pool.barrier.awaited.discard(rank)

    def _settled(self, now: float) -> None:
        """Every voter has answered, so none follows a rival."""
        self._roll, self._roll_is_due = None, False
        self.election.started()
        if self._groups or not self._pool or self._finishing:
            return
        joins = {rank: join for rank, join in self._joins.items() if rank in self._quorum.voters}
        seats = {rank: join.seat for rank, join in joins.items() if join.seat}
        arrivals = (
            said for held in self._held.values() for said in held if isinstance(said, m.Arrive)
        )
        inherited = sorted((a.report.group, a.report.attempt) for a in arrivals if a.report.who)
        self._pool.take_over(seats, dict(inherited), now)
        for rank, loss in self._table.lost.items():
            if group := self._group_of(rank):
                group.died(rank, loss, now)
        held = [(rank, message) for rank in joins for message in self._held[rank]]
        for rank, message in [pair for pair in held if not isinstance(pair[1], _OF_A_ROUND)]:
            self._pass_on(rank, message, now)
        self._rounds.take_over({rank: join.rounds for rank, join in joins.items()}, now)
        for rank, message in [pair for pair in held if isinstance(pair[1], _OF_A_ROUND)]:
            self._pass_on(rank, message, now)
        self._joins, self._held, self._stale = {}, {}, True
        self._quorum.broadcast(m.Extension())  # The last coordinator's; this one's follow.
        self._review_plans(now)

    def _show_figures(self, rank: int, now: float) -> None:
        if self._groups and now > self._shown_at + _FRESH:
            self._shown, self._shown_at = self._admin.figures(self._groups, self._shown), now
            for peer in self.line:
                self._quorum.send(peer.rank, self._shown)
        if self._shown:
            self._quorum.send(rank, replace(self._shown))  # A new object, also for this process.

    def _cancel_rolls(self) -> None:
        self._admission.cancel_roll()
        self._roll = None

    def _review_plans(self, now: float) -> None:
        if self._pool and self._groups:
            self.drains.weigh()
        for group in self._groups:
            group.planner.review_at(now)

    def _absent(self, rank: int, now: float, silent_for: float = 0.0) -> None:
        self._cancel_rolls()
        if group := self._group_of(rank):
            group.absent(rank, now, silent_for)

    def _advance(self, now: float) -> None:
        self.election.count(now)
        while self.election.deaths:
            self._note_death(*self.election.deaths.pop(0), now)
        if self.election.acting:
            self._announce_extensions()
            for group in self._groups:
                group.review_aborts(now)
            self._let_out(now)
            self._let_in(now)
            self._move_on(now)
        if self.election.acting:
            self._let_in(now)  # Nobody enters while a roster is being announced.
        if self.election.verdict:
            self._admission.close()
            self._admin.close(() if self._closed else self.ledger.kept)
            self._closed = True

    def _announce_extensions(self) -> None:
        own = self._group_of(me := self.election.me.rank)
        is_slow = bool(own and me in own.extensions.extended)
        for group in self._groups:
            group.extensions.announce(is_slow)
        if self._pool:
            self._pool.extensions.announce(is_slow)

    def _let_out(self, now: float) -> None:
        """A sick rank goes at once, and so does a drained one if that disturbs nobody."""
        me, dismissed = self.election.me.rank, self.election.dismissed
        for rank, loss in self.ledger.leaving.items() if self._groups else ():
            group = self._group_of(rank)
            if group and group.stage is Stage.PLAN:
                group.stop(now)
            if rank in dismissed or self._finishing or (group and group.stage is Stage.GATHER):
                continue
            is_active = group and group.stage is Stage.RUN and rank in group.table.active
            if not loss.has(Trait.AT_SAFE_POINT):
                self.election.dismiss(rank, m.Out("evicted", loss), now)
                self._absent(rank, now)
            elif not is_active and rank != me:
                self.election.dismiss(rank, m.Out("discarded", loss), now)
            elif not is_active and self._pool and len(self.ledger.leaving) == 1:
                self.discard({rank: loss}, now)

    def _let_in(self, now: float) -> None:
        is_planning = not self._pool and self._groups[0].stage is Stage.PLAN
        may_enter = bool(self._groups) and not is_planning and not self._finished
        for rank, arrival in self._admission.admit(may_enter).items():
            self._note_arrival(rank, arrival)
            group = self._pool.admit(rank) if self._pool else self._groups[0]
            if group and arrival.report.who:
                group.add_report(rank, arrival)
            if part := group or self._pool:
                part.extensions.tell(rank)
            for each in self._groups:
                each.planner.admitted(now)
            if is_spare := not group or group.stage is Stage.RUN:
                self._stand_by(rank, self._model_for_spares())
            if is_spare or self.rules.replacement_wait:  # Or the restart says it.
                self.note(
                    f"{self._table.peers[rank]} has joined as a spare, in place of a lost one"
                )
        if self._admission.roll_is_due:
            self.send_contacts()
            self._admission.call_roll()

    def _model_for_spares(self) -> Group:
        """A group of the role with the most processes, which a spare is likeliest to join."""
        roles = self.rules.groups.roles if self.rules.groups else ()
        role = max(roles, key=lambda role: role.groups * role.size, default=None)
        return next(group for group in self._groups if not role or group.name.role == role.name)

    def _stand_by(self, rank: int, group: Group) -> None:
        if self.rules.warm_spares and group.stage is Stage.RUN:
            size = len(group.table.active)
            self._quorum.send(rank, m.Standby(*group.store, group.started, size, group.number))

    def _move_on(self, now: float) -> None:
        if self._roll_is_due and not self._roll and self.election.settled and not self._finished:
            self.election.close_rendezvous()
            self.send_contacts()
            self._roll = self._quorum.call_roll(self._timing.barrier, settles=True)
            self._roll.start_clock(now)
        vacant = None
        while not self._finished and vacant != (vacant := [g.is_vacant for g in self._groups]):
            # One that turns out vacant frees its survivors for the rest.
            for group in self._groups:
                if self.election.acting:
                    group.move_on(now)
        if self._pool and self._groups and self.election.acting and not self._finished:
            self._rounds.review(now)
            self._finished = self._pool.review(now)
        if self._finished and not self._finishing:
            self._finish(now)
        if self._finishing and not self._finishing.awaited and self.election.settled:
            if self._known:
                self.election.conclude(m.Release(self._table.lost), now)
            else:
                self._known = True
                self._finish(now)

    def _note_death(self, rank: int, loss: Loss, now: float) -> None:
        self._absent(rank, now)
        self.ledger.died(rank, loss)
        self._stale = True
        if group := self._group_of(rank):
            group.died(rank, loss, now)
        for barrier in filter(None, [self._finishing, self._pool.barrier if self._pool else None]):
            barrier.awaited.discard(rank)
        self.arrived.discard(rank)
        self.arrivals.pop(rank, None)
        if self._pool and (self.ledger.drained or self.ledger.draining):
            self._review_plans(now)

    def _explain_death(self, died: m.Died) -> None:
        """The restart does not wait for this, so its line may have said less."""
        for rank, peer in self._table.peers.items():
            if (m.slot(rank), peer.pid) == (died.slot, died.pid):
                self.election.dying(rank, died.loss)
                if rank not in self._quorum.voters:
                    self.ledger.died(rank, died.loss)
                    self._stale = True
                if group := self._group_of(rank):
                    group.explain_death(rank, died.loss)

    def _finish(self, now: float) -> None:
        for group in self._groups:
            group.enter(Stage.RETURNED, now)
        self._roll = None
        self._finishing = Barrier(self._quorum.voters, self._timing.barrier, "barrier_timeout")
        self._finishing.start_clock(now)
        self._quorum.broadcast(m.Finish(self._known))

    def _barriers(self) -> dict[Barrier, str]:
        """What ranks are awaited to do. While all groups run, a roll call holds nobody up."""
        barriers = {group.barrier: group.stage.value for group in self._groups}
        if self._finishing:
            barriers[self._finishing] = "acknowledge completion"
        if self._pool and self._pool.barrier.awaited:
            barriers[self._pool.barrier] = Stage.GATHER.value
        if self._roll and not self._groups:
            barriers[self._roll] = "answer a roll call"
        if self.election.roll and {group.stage for group in self._groups} != {Stage.RUN}:
            barriers[self.election.roll] = "answer a roll call"
        return barriers

    def _dismiss_overdue(self, now: float) -> None:
        excused = set[int]().union(
            *(group.aborts.waiting.union(group.extensions.extended) for group in self._groups)
        )
        for barrier, deed in self._barriers().items():
            if barrier is self.election.roll:
                barrier.start_clock(now)
            out = m.Out("evicted", Loss(Reason.OVERDUE, f"{deed} within {barrier.limit}"))
            for rank in barrier.overdue(now, excused):
                if rank in self._quorum.links:
                    self.election.dismiss(rank, out, now)
                    self._absent(rank, now)

    def _view(self) -> m.View:
        view, fresh = self.ledger.add_to(self._table.view()), tuple(sorted(self._quorum.fresh))
        groups = self._pool.views() if self._pool else (self._groups[0].view(),)
        return replace(view, fresh=fresh, groups=groups)

    def _activity(self, group: Group) -> str:
        if self._finishing:
            return "finishing"
        is_joining = group.stage is Stage.RUN and not self._rounds.is_serving(group)
        return "waiting for a round" if is_joining else group.activity
