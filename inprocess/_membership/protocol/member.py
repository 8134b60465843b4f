"""One rank's side of the protocol: its lease, its placement, and what it would tell a successor."""

import math
from collections.abc import Callable, Iterable

import attrs
from msgspec.structs import replace

from inprocess._membership.protocol import messages as m
from inprocess._membership.protocol import saves
from inprocess._membership.protocol.monitors import Monitored, Monitors
from inprocess._membership.protocol.reasons import Loss, Reason
from inprocess._membership.protocol.rules import PAUSE, SKEW, Timing
from inprocess._membership.protocol.safe_points import SafePointCounter
from inprocess._membership.protocol.search import Search

_REPEATED = m.Arrive, m.Extend, m.Checked, m.Preempt, m.Leave, m.Quit, m.Draining
_OF_THE_ATTEMPT = m.AttemptFailed, m.Returned, m.Saved, m.Enter, m.Exit, m.Stuck, m.Echo
"""These are repeated too, where the attempt outlives its coordinator."""


@attrs.define
class Contacts:
    """Enough to find the job again, after losing the coordinator or in a later call."""

    line: tuple[m.Peer, ...]
    mates: tuple[m.Peer, ...] = ()
    view: m.View | None = None
    gone: dict[int, Loss] = attrs.Factory(dict)
    running: bool = False
    """The job began without this process."""


@attrs.frozen
class Local:
    """This process, and what the protocol asks of it."""

    me: m.Peer
    terms: dict[str, str]
    """What all ranks must agree on."""
    is_dead: Callable[[m.Peer], bool]
    """Asked only about processes of this machine."""
    idle: Callable[[], float]
    """Seconds since the function last made progress."""
    step: Callable[[], int | None] = lambda: None
    outage: Callable[[], dict[str, float]] = dict
    started: int = -1
    """The last attempt, if the launcher has started all of the job's processes anew."""


@attrs.define
class _Silence:
    """Becomes an `m.Silence` with each vote."""

    leader: m.Peer
    contact: float
    monitored: tuple[int, ...]
    votes: set[int] = attrs.Factory(set)

    def at(self, now: float) -> m.Silence:
        votes = tuple(sorted(self.votes))
        return m.Silence(self.leader.rank, now - self.contact, self.monitored, votes)


class RoundRecord:
    """One process's side: what it has heard of rounds, which it would tell a new coordinator."""

    def __init__(self) -> None:
        self.past: dict[m.RoundKind, m.PastRound] = {}
        self.current: m.PastRound | None = None

    def hear(self, message: m.Round | m.Cancel | m.Outcome) -> None:
        if isinstance(message, m.Round):
            self.current = self.past[message.kind] = m.PastRound(message)
        elif (known := self.current) and known.round.serial == message.serial and not known.is_over:
            known = m.PastRound(known.round, message.failure, isinstance(message, m.Outcome))
            self.current = self.past[known.round.kind] = known


class Member:
    """Follows a coordinator, and searches for the next one when that is lost.

    If the job `has_groups`, the attempt runs on meanwhile, for as long as the lease lasts.
    """

    def __init__(
        self,
        local: Local,
        contacts: Contacts,
        timing: Timing,
        post: m.Post,
        now: float,
        has_groups: bool = False,
    ) -> None:
        self.contacts, self._has_groups, self.rounds = contacts, has_groups, RoundRecord()
        self.has_completed = self._has_begun = self._plan_has_started = False
        self.plan: m.Plan | None = None
        self.start: m.Start | None = None
        self.standby: m.Standby | None = None
        self.stop: m.Stop | None = None
        self.verdict: m.Verdict | None = None
        self.extension, self.counter = m.Extension(), SafePointCounter()
        self.confirmed, self.may_abort = 0, False
        self.failing: m.Failing | None = None
        """Some rank of this attempt is sure to raise."""
        self.saved: saves.Files = ()
        """What this process has saved or heard of since the last plan."""
        self.receipt = self.resumed = self.echoed = 0
        """The last `Saved` that was confirmed, and the steps from which the attempt has resumed."""
        self.notices: list[str | m.Finding] = []
        self.figures: m.Figures | None = None
        self.applying = self._latecomer = contacts.running
        self.fence_at = math.inf
        """When this process must be dead, unless the wrapped call has ended."""
        self.leader: m.Peer | None = None
        self.search: Search | None = None
        self._local, self._timing, self._post = local, timing, post
        self.link: int | None = None
        self.monitors, self.monitored = Monitors(local.me, post), Monitored()
        self._silence: _Silence | None = None
        self._started = local.started
        self._finished = self._may_leave = False
        self._doubts: dict[int, float] = {}
        self._departure: Loss | None = None
        self._repeated: dict[type, m.Message] = {}  # Said again to each new coordinator.
        self._is_self_sufficient = False
        self._answered = self._heard = self._renewed = self._searched = self._roll_call = now
        self._look(now, now + timing.barrier)

    @property
    def rendezvous(self) -> bool:
        """No attempt of this call has been planned, so nobody can be training."""
        return not self._has_begun and not self._latecomer

    @property
    def timed_links(self) -> list[int]:
        """The links on which a lease depends. The caller keeps them current with `renew`."""
        return [*filter(None, [self.link]), *self.monitors.links, *self.monitored.links]

    def say(self, message: m.Message) -> None:
        if isinstance(message, m.Saved):
            self.saved = saves.merged(self.saved, message.files)
        elif isinstance(message, m.Arrive) and self.saved:
            message = replace(message, saved=saves.merged(message.saved, self.saved))
        if isinstance(message, _REPEATED + _OF_THE_ATTEMPT * self._has_groups):
            self._repeated[type(message)] = message
        if isinstance(message, m.Arrive):
            self.start = None
            self._forget(m.Draining, *_OF_THE_ATTEMPT)
        if self.link is not None:
            self._post.send(self.link, message)

    def received(self, link: int, message: m.Down, now: float, awake: float, age: float) -> None:
        self.may_abort |= isinstance(message, m.Abort) and link == self.link  # Also once left out.
        if self.verdict:
            return
        if link in self.monitors.links:
            self.monitors.received(link, message)
        elif isinstance(message, m.Offer):
            if self.search and link in self.search.links:
                self.search.offers[link] = message
                self._vote(now)
        elif link != self.link:
            return
        elif isinstance(message, m.Verdict):
            self._conclude(message, min(now, awake + PAUSE))
        else:
            self._obey(message, now - age)

    def lost(self, link: int, how: m.Break, now: float, awake: float, contact: float) -> None:
        """`awake` is when this process last read its links; a lease runs out during a pause too."""
        if self.verdict:
            return
        if link in self.monitors.links:
            self.monitors.lost(link, how)
            if self._roll_call < math.inf:
                self._roll_call = now
        elif link in self.monitored.links:
            self.monitored.lost(link, how)
        elif self.search and link in self.search.links:
            if how == "closed" and link in self.search.offers:
                self._mark_dead(self.search.links[link])
            elif link == self.link:
                self._doubt(self.search.links[link], contact)
            self.search.failed(link, now)
            self.link = None if link == self.link else self.link
            self._vote(now)
        elif link == self.link and self.leader:
            self._lose_leader(self.leader, how, now, awake, contact)

    def renew(self, link: int, answered: float, contact: float) -> None:
        """A lease counts from the last answer, and the wait for another's from the last contact."""
        if link == self.link:
            self._answered = answered
        elif link in self.monitors.links:
            self.monitors.renew(link, contact)
        elif link in self.monitored.links:
            self.monitored.renew(link, answered)

    def postpone(self, seconds: float) -> None:
        self._heard += seconds
        self._renewed += seconds

    def resigned(self, voters: Iterable[int]) -> None:
        """This process has led for a while, and so may have given these a lease."""
        if self._silence:
            self._silence.votes.update(voters)

    def fail(self, text: str, now: float) -> None:
        if not self.verdict:
            self._conclude(_isolated(text), now)

    def due(self) -> float:
        if self.verdict:
            return math.inf
        return min(self._roll_call, self.search.due() if self.search else self._patience())

    def tick(self, now: float, awake: float) -> None:
        if self.verdict:
            return
        if now >= self._roll_call:
            self._call_roll(now)
        if self.search and (now >= self.search.deadline or not self.search.candidates):
            self._conclude(self._isolation(self.search), now)
        elif self.search:
            self.search.tick(now)
        elif self.link is not None and now >= self._patience():
            self._post.drop(self.link)
            self.lost(self.link, "reset", now, awake, now)

    def _obey(self, message: m.Down, arrived: float) -> None:
        """A message that lay unread through a pause does not show that its sender still runs."""
        match message:
            case m.Welcome() if self.search:
                self.leader = self.search.links[self.link or 0]
                self.search.close(keep=self.link)
                self.search, self.fence_at = None, math.inf
                self._heard = self._renewed = arrived
                for kind in (m.Checked, m.Preempt) if self.applying else ():
                    if kind in self._repeated:  # Admission had no use for it.
                        self.say(self._repeated[kind])
                self.applying = False
            case m.Update(line, mates, view, one_machine, self_sufficient):
                self._is_self_sufficient = self_sufficient
                self.contacts = Contacts(line, mates, view, self.contacts.gone)
                self.monitors.dial(self.leader or self._local.me, view)
                if one_machine:
                    self.monitored.forget()
            case m.Plan():
                self.plan, self._plan_has_started = message, False
                if not self._has_groups:
                    self._settle()
                if message.rank != 0:  # Rank 0 answers once its store listens.
                    self.say(m.Ready(message.serial))
            case m.Start() if self.plan:
                self.start, self.stop, self._started = message, None, self.plan.attempt
                self.counter, self.failing = SafePointCounter(), None
                self.saved, self.resumed, self.may_abort, self._departure = (), 0, False, None
                self._plan_has_started, self.rounds.current = True, None
                self._forget(m.Arrive, *_OF_THE_ATTEMPT)
            case m.Round() | m.Cancel() | m.Outcome():
                self.rounds.hear(message)
                self._forget(*(m.Enter, m.Exit, m.Stuck) if isinstance(message, m.Round) else ())
            case m.Echo(serial):
                self.echoed = serial
            case m.Completed():
                self.has_completed = True
            case m.Standby():
                self.standby = message
            case m.Failing():
                self.failing = message
            case m.Saved(files, serial):
                self.saved, self.receipt = saves.merged(self.saved, files), serial or self.receipt
            case m.Resumed(steps):
                self.resumed = steps
            case m.Confirm(serial):
                self.confirmed = serial
            case m.Stop():
                self.stop = message
            case m.Beat(asks):
                self._heard = max(self._heard, arrived)
                if asks and self.start:
                    idle = min(self._local.idle(), m.LONGEST_IDLE)
                    self.say(m.Alive(idle, self._local.step(), self._local.outage()))
            case m.Renewal():
                self._renewed = max(self._renewed, arrived)
            case m.Extension():
                self.extension, self._heard = message, max(self._heard, arrived)
            case m.Poll(action=action):
                self.say(self.counter.poll(message))
                if action == "stop":  # It must outlive the rank that got the signal.
                    self._repeated[m.Preempt] = m.Preempt()
            case m.Target():
                self.counter.aim(message)
            case m.Roll(settles=settles):
                if settles:
                    self._settle()
                self.say(message)
            case m.Notice(text):
                self.notices.append(text)
            case m.Finding():
                self.notices.append(message)
            case m.Figures():
                self.figures = message
            case m.Finish(known):
                self._finished, self._may_leave = True, self._may_leave or known
                self.say(m.Finished(known))
            case m.Leave(loss):
                self._departure = loss

    def _settle(self) -> None:
        """Every rival has voted for this coordinator, or is dead."""
        self._has_begun, self._roll_call, self._doubts, self._silence = True, math.inf, {}, None
        self.monitors.prune()

    def _forget(self, *kinds: type) -> None:
        for kind in kinds:
            self._repeated.pop(kind, None)

    def _seat(self) -> m.Seat | None:
        """An attempt that is choosing a safe point cannot run on: the new choice might differ."""
        if not self._has_groups or not (plan := self.plan):
            return None
        start = None if self.stop else self.start
        store = (start.address, start.port) if start and self.counter.halt_at == math.inf else None
        past = self._plan_has_started, self.has_completed
        return m.Seat(plan.group, plan.attempt, plan.rank, *past, store, bool(start))

    def _conclude(self, verdict: m.Verdict, now: float) -> None:
        self.verdict = verdict
        if not isinstance(verdict, m.Release):
            self.stop = self.stop or m.Stop(loss=False)
        if isinstance(verdict, m.Out):  # The link stays: closing it says that the function ended.
            if verdict.kind != "discarded" and not self.rendezvous and not self.applying:
                self.fence_at = min(self.fence_at, now + self._timing.grace)
        else:
            self.contacts.gone.update(verdict.gone)
            self.fence_at = math.inf
            if self.link is not None:
                self._post.drop(self.link)
        if self.search:
            self.search.close(keep=self.link)
        self.search = None

    def _lose_leader(
        self, leader: m.Peer, how: m.Break, now: float, awake: float, contact: float
    ) -> None:
        answered = self._answered
        if leader.rank == self._local.me.rank:
            answered = awake
        if how == "closed":
            self._mark_dead(leader)
        else:
            self._doubt(leader, contact)
            monitored = self.monitors.abandon(leader.machine)
            if self._is_self_sufficient:  # Its mates follow it whoever answers them.
                monitored = tuple(rank for rank in monitored if rank == leader.rank)
            self._silence = silence = self._silence or _Silence(leader, contact, monitored)
            silence.contact = max(silence.contact, self.monitors.contact(silence.leader.machine))
        self.link = self.leader = self._departure = None
        self.stop = self.stop if self._has_groups else m.Stop(loss=True)
        self.extension = m.Extension(self.extension.strength * self._has_groups)
        deadline = self._end_of_lease(leader, answered, now)
        if not self.rendezvous:
            self.fence_at = deadline + self._timing.grace
        else:
            deadline = now + (self._timing.barrier if self.contacts.mates else self._timing.search)
        self._look(now, deadline)

    def _end_of_lease(self, leader: m.Peer, answered: float, now: float) -> float:
        """A coordinator on this machine answers even when the machine is cut off."""
        timing = self._timing
        if leader.machine != self._local.me.machine:
            return answered + timing.lease
        outside = min(answered, self.monitored.last_answer(self.contacts.line))
        end = max(outside + timing.lease, min(now, answered + SKEW) + timing.search)
        return min(end, self._cut_off_at(leader, timing.lease))

    def _cut_off_at(self, leader: m.Peer, silence: float) -> float:
        """When no other machine has answered for so long, and a mate that leads seems frozen."""
        me = self._local.me
        if leader.machine != me.machine or leader.rank == me.rank:
            return math.inf
        if self._is_self_sufficient or self.rendezvous:
            return math.inf
        outside = self.monitored.last_answer(self.contacts.line)
        return max(outside + silence, self._renewed + SKEW + self._timing.search)

    def _look(self, now: float, deadline: float) -> None:
        line = [peer for peer in self.contacts.line if peer.rank not in self.contacts.gone]
        self.search = Search(line, self._post, now, deadline)
        self._searched = self._roll_call = now
        if now >= deadline:
            self._conclude(self._isolation(self.search), now)

    def _vote(self, now: float) -> None:
        if not self.search or (best := self.search.best()) in (None, self.link):
            return
        if self.link is not None:
            self._post.drop(self.link)
            self._doubt(self.search.links[self.link], now)
            self.search.failed(self.link, now)
        self.link = best
        planned = self.plan.attempt if self.plan else -1
        since = now - self._timing.patience
        doubts = {rank: until - now for rank, until in self._doubts.items() if until > since}
        me, terms, gone = self._local.me, self._local.terms, dict(self.contacts.gone)
        known = self._started, planned, self._finished, doubts, gone, self.applying
        silence, rounds = (
            self._silence.at(now) if self._silence else None,
            (*self.rounds.past.values(),),
        )
        self.say(m.Join(me, terms, *known, silence, self._seat(), rounds))
        if self._silence:
            self._silence.votes.add(self.search.links[best].rank)
        # The arrival goes last, since the last of those settles the roster.
        for message in sorted(self._repeated.values(), key=lambda said: isinstance(said, m.Arrive)):
            if isinstance(message, m.Arrive) and message.at:
                message = replace(message, waited=now - message.at)
            self.say(message)

    def _doubt(self, peer: m.Peer, contact: float) -> None:
        self._doubts[peer.rank] = contact + self._timing.notice

    def _mark_dead(self, peer: m.Peer) -> None:
        departure = self._departure if peer == self.leader else None
        self.contacts.gone.setdefault(peer.rank, departure or Loss(Reason.DIED))
        if self.search:
            self.search.strike(peer.rank)

    def _call_roll(self, now: float) -> None:
        """A new coordinator saw no link close, so mates and monitors tell it who is dead."""
        gone = self.contacts.gone
        mates = [peer for peer in self.contacts.mates if peer.rank not in gone]
        dead = [peer for peer in self.monitors.dead if peer.rank not in gone]
        if dead := dead + [peer for peer in mates if self._local.is_dead(peer)]:
            for peer in dead:
                self._mark_dead(peer)
            self.say(m.Gone({peer.rank: gone[peer.rank] for peer in dead}))
        self._roll_call = now + min(max(0.005, (now - self._searched) / 4), 1.0)

    def _patience(self) -> float:
        """The kernel answers for a coordinator that is stopped, so it must also be heard from."""
        if not self.leader or self.leader.rank == self._local.me.rank:
            return math.inf
        limit = math.inf if self.extension.coordinator else self._heard + self._timing.barrier
        return min(limit, self._cut_off_at(self.leader, self._timing.notice))

    def _isolation(self, search: Search) -> m.Verdict:
        if self._may_leave:  # Only the release went missing, and the others may well have left.
            return m.Release({})
        if self.applying and any(offer.leading for offer in search.offers.values()):
            return _isolated(
                "was not let in within barrier_timeout: its rank is not vacant. If a "
                "stranger has taken it, start the job with a token"
            )
        answered = {search.links[link].rank for link in search.offers}
        silent = [peer.rank for peer in search.candidates if peer.rank not in answered]
        if not search.candidates:
            detail = "every rank that could coordinate is dead"
        elif silent:
            detail = f"no answer from {m.named(silent)}"
        else:
            detail = "too few ranks answered"
        when = "within barrier_timeout" if self.rendezvous or self.applying else "in time"
        unconfirmed = ", after all ranks had returned" if self._finished else ""
        return _isolated(f"found no coordinator with a quorum {when}{unconfirmed}: {detail}")


def _isolated(text: str) -> m.Out:
    return m.Out("isolated", Loss(Reason.ISOLATED, text))
