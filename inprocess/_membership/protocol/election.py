"""Whether a would-be coordinator leads, and who belongs to its job: votes, leases, evictions."""

import math
from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from inprocess import _text
from inprocess._membership.protocol import messages as m
from inprocess._membership.protocol.member import Local
from inprocess._membership.protocol.quorum import Quorum, RollCall
from inprocess._membership.protocol.rank_table import RankTable
from inprocess._membership.protocol.reasons import Loss, Reason, Trait
from inprocess._membership.protocol.rules import SKEW, Timing


class LostHost:
    """What the voters of one election have seen of the last coordinator's machine.

    In general, a missing rank may have had its lease renewed until that coordinator resigned. But
    if only its own machine is missing, the leases there count from the last answer on a monitor's
    link. Every process that could hold such a link has then voted, and has said when that was.
    """

    def __init__(self, voters: Iterable[int], timing: Timing) -> None:
        self._timing = timing
        self._absent = set(voters)
        self._monitored: set[int] = set()
        self._leaders: set[int | None] = set()
        self.voted: set[int] = set()
        self._involved: set[int] = set()
        """Those who may have given or taken a lease since, and have yet to vote here."""
        self._withdrawn: set[int] = set()
        self._contact = -math.inf

    def count(self, join: m.Join, now: float) -> None:
        self._absent.discard(join.peer.rank)
        self.voted.add(join.peer.rank)
        self._involved.discard(join.peer.rank)
        self._withdrawn.discard(join.peer.rank)
        self._leaders.add(join.silence.leader if join.silence else None)
        if silence := join.silence:
            self._contact = max(self._contact, now - silence.seconds)
            self._monitored.update(silence.monitored)
            rivals = {rank for rank, left in join.doubts.items() if left > 0} - {silence.leader}
            self._involved |= rivals.union(silence.votes) - self.voted

    def withdrew(self, rank: int) -> None:
        self._withdrawn.add(rank)

    @property
    def fenced_at(self) -> float:
        """When all who are missing have stopped for good, or infinity if this cannot tell."""
        agreed = len(self._leaders) == 1 and None not in self._leaders and not self._withdrawn
        if agreed and self._absent <= self._monitored and not self._involved:
            return self._contact + SKEW + self._timing.lease + self._timing.grace
        return math.inf


class Election:
    """One candidacy, and the term that may follow it.

    `view` is `None` at a job's rendezvous, which needs every rank and so no quorum. `rendezvous` is
    set while no rank can be training: there, a missing rank is awaited for `barrier_timeout`, and
    elsewhere until its lease has run out.
    """

    def __init__(
        self,
        local: Local,
        view: m.View | None,
        timing: Timing,
        post: m.Post,
        *,
        rendezvous: bool,
        resigned_before: bool,
    ) -> None:
        self.me, self.timing = local.me, timing
        self.opening = view is None
        self.view = view or m.View(())
        """As it was when this process stood for election."""
        self.table = RankTable.of(self.view)
        if view is None:
            self.table.order = list(range(int(local.terms["WORLD_SIZE"])))
        voters = set(self.table.order) - self.table.lost.keys()
        self.quorum = Quorum(voters, self.view.fresh, post)
        self.leading = self.resigned = False
        self.verdict: m.Release | m.End | None = None
        self.dismissed: dict[int, float] = {}
        self.deaths = list(self.table.lost.items())
        """Deaths that the coordinator has yet to act on."""
        self._terms, self.post = local.terms, post
        self.rendezvous, self._resigned_before = rendezvous, resigned_before
        self._callers: set[int] = set()
        self._departures: dict[int, Loss] = {}
        self._dying: dict[int, Loss] = {}
        self._untold: set[int] = set()
        self._doubts: dict[int, float] = {}
        """Until when each rank may believe that it leads, unless its link to here has held."""
        self._lost_doubts = -math.inf
        """The latest doubt that a rank may have held which died before it could tell."""
        self.lost_host = LostHost(voters, timing)
        self.roll: RollCall | None = None
        """Called when the missing are past their lease, and void once anybody comes or goes."""
        self._linger_until = math.inf

    @property
    def acting(self) -> bool:
        return self.leading and not self.resigned and not self.verdict

    @property
    def settled(self) -> bool:
        """Nobody is unaccounted for or on the way out."""
        return self.quorum.complete and not self.dismissed

    @property
    def lingering(self) -> bool:
        """The verdict is out, but some have not shown that they heard it."""
        return bool(self.verdict and (self.quorum.links or self._untold))

    def opened(self, link: int) -> None:
        self._callers.add(link)
        self.post.send(link, m.Offer(self.leading, self._resigned_before))

    def knows(self, rank: int) -> bool:
        return rank in self.table.peers

    def take_caller(self, link: int) -> bool:
        """Only a link's first message says what it is for."""
        new = link in self._callers
        self._callers.discard(link)
        return new

    def expect(self, ranks: Iterable[int]) -> None:
        self._untold.update(ranks)

    def send_verdict(self, link: int, rank: int) -> None:
        """Tells the verdict to one that holds no link as a voter."""
        assert self.verdict is not None
        self._untold.discard(rank)
        self.quorum.admit(-abs(link), link)  # Under no rank: two may claim the same.
        self.post.send(link, self.verdict)

    def vet(self, link: int, join: m.Join) -> bool:
        """Returns whether an applicant may wait to be let in."""
        if not self.take_caller(link):
            return False
        if problem := self._clash(join):
            self.post.send(link, m.Out("discarded", Loss(Reason.TURNED_AWAY, problem)))
        return not problem

    def join(self, link: int, join: m.Join, now: float) -> bool:
        if not self.take_caller(link):
            return False
        rank = join.peer.rank
        if problem := self._clash(join):
            if not self.opening:
                self.post.send(link, m.Out("evicted", Loss(Reason.TURNED_AWAY, problem)))
                return False
            self.end("error", problem, now)
        if self.verdict and (problem or rank in self.quorum.voters):
            self.send_verdict(link, rank)
            return False
        if rank not in self.quorum.voters or rank in self.dismissed:
            self.post.send(link, m.Out("evicted", Loss(Reason.AWAY)))
            return False
        self.table.peers[rank], self.roll = join.peer, None
        self.quorum.admit(rank, link)
        self._weigh_doubts(rank, join.doubts, now)
        self.lost_host.count(join, now)
        self.hear_of_deaths(join.gone, now)
        if self.leading:
            self.post.send(link, m.Welcome())
        return rank in self.quorum.links

    def lost(self, link: int, how: m.Break, contact: float) -> int | None:
        """Returns the rank that was present on `link`, if that still matters."""
        self._callers.discard(link)
        if (rank := self.quorum.ranks.get(link)) is None:
            return None
        self.quorum.disconnect(rank)
        self.roll = None
        if self.verdict:
            return None
        if how == "closed":
            self._mark_dead(rank, Loss(Reason.DIED))
        else:
            self.lost_host.withdrew(rank)
            self.quorum.allow_until(contact + self.timing.notice + self.timing.fence)
        return rank

    def answered(self, rank: int, roll: m.Roll) -> None:
        """Counts the missing out, once it is sure that no rival had a quorum to give them a lease.

        A link can break unnoticed, and its rank may then have voted elsewhere.
        """
        if self.roll and self.roll.completed_by(rank, roll):
            for missing in self.quorum.missing:
                self._mark_dead(missing, Loss(Reason.SILENT))

    def leaving(self, rank: int, leave: m.Leave) -> None:
        self._departures.setdefault(rank, leave.loss)
        if rank == self.me.rank and self.leading:
            self.quorum.broadcast(m.Leave(leave.loss))

    def dying(self, rank: int, loss: Loss) -> None:
        """Says why a process is dead, or will be in a moment, unless more is known already."""
        known = self.table.lost.get(rank)
        if rank in self.quorum.voters:
            self._dying[rank] = loss
            if rank == self.me.rank and self.leading:
                self.quorum.broadcast(m.Leave(loss))
        elif known and known.reason is Reason.DIED:
            self.table.lost[rank] = loss

    def dismiss(self, rank: int, out: m.Out, now: float) -> None:
        """If its link holds for `notice`, the word has reached its kernel and waits to be read."""
        if rank not in self.dismissed:
            local = self.table.peers[rank].machine == self.me.machine
            self.dismissed[rank] = now + (SKEW if local else self.timing.notice) + self.timing.grace
            self.leaving(rank, m.Leave(replace(out.loss, primary=out.kind == "evicted")))
            if out.loss.has(Trait.HARDWARE):
                self.quorum.send(
                    self.me.rank, m.Finding("evicted", self.table.peers[rank], out.loss.text)
                )
            self.quorum.send(rank, out)

    def hear_of_deaths(self, losses: Mapping[int, Loss], now: float) -> None:
        """Such a rank may have left unnoticed, and have led or followed a rival until now."""
        for rank, loss in losses.items():
            if rank in self.quorum.voters and not self.rendezvous:
                self._lost_doubts = now + self.timing.notice
                self.quorum.allow_until(now + self.timing.notice + self.timing.fence)
            if rank in self.quorum.links:
                self.lost_host.withdrew(rank)
            self._mark_dead(rank, loss)

    def count(self, now: float) -> None:
        if self.verdict or self.resigned:
            return
        elected = self.quorum.is_reached() or self.opening
        elected = elected and self.me.rank in self.quorum.links
        if self.leading and not elected:
            self.resigned = True
        elif elected and not self.leading:
            self._lead(now)

    def end(self, kind: m.EndKind, text: str, now: float, signature: str = "") -> None:
        if kind == "error" and self.opening and not self.verdict:
            self._untold = self.quorum.voters - self.table.peers.keys()
        self.conclude(m.End(kind, text, self.table.lost, signature), now)

    def conclude(self, verdict: m.Release | m.End, now: float) -> None:
        if not self.verdict:
            self.verdict, self._linger_until = verdict, now + self.timing.search
            self.quorum.broadcast(verdict)

    def due(self) -> float:
        if not self.acting:
            return self._linger_until if self.lingering else math.inf
        fenced_at = math.inf if self.quorum.complete or self.roll else self._fenced_at()
        return min([fenced_at, *self.dismissed.values()])

    def tick(self, now: float) -> None:
        if now >= self._linger_until:
            self._untold.clear()
            for rank in list(self.quorum.links):
                self.quorum.disconnect(rank)
        if not self.acting:
            return
        for rank in [rank for rank, at in self.dismissed.items() if at <= now]:
            self.dismissed[rank] = math.inf
            if rank in self.quorum.links and rank != self.me.rank:
                self._mark_dead(rank, Loss(Reason.AWAY))
        if not self.quorum.complete and not self.roll and now >= self._fenced_at():
            self._give_up_on_missing(now)

    def _lead(self, now: float) -> None:
        self.leading = True
        if self.table.lost:
            self._lost_doubts = now + self.timing.notice
        if self.rendezvous:
            self.quorum.allow_until(now + self.timing.barrier)
        else:
            self.quorum.allow_until(now + self.timing.notice + self.timing.fence)
        self.quorum.broadcast(m.Welcome())
        for link in sorted(self._callers):
            self.post.send(link, m.Offer(True, self._resigned_before))

    def _weigh_doubts(self, rank: int, doubts: Mapping[int, float], now: float) -> None:
        """Also in a term: a voter can go and come back before its absence is noticed."""
        if self.rendezvous:
            return
        if self._doubts.pop(rank, None) or rank in self.lost_host.voted:  # It leads no more.
            self.quorum.allow_until(now + self.timing.notice + self.timing.fence)
        for rival, seconds in doubts.items():
            self._doubts[rival] = max(self._doubts.get(rival, -math.inf), now + seconds)

    def _fenced_at(self) -> float:
        """The missing may hold a lease from a rival that has yet to lose its own quorum.

        A rival that is frozen never resigns, and its kernel renews the leases of those who were cut
        off with it until they give it up.
        """
        doubts = (until for rank, until in self._doubts.items() if rank not in self.quorum.links)
        rival = max(doubts, default=-math.inf)
        if 2 * len(self.quorum.links) <= len(self.table.order):  # The rest may have been a quorum.
            rival = max(rival, self._lost_doubts)
        if len(self.quorum.voters) - len(self.quorum.links) > 1 and self._spans_machines():
            rival += self.timing.patience
        in_any_case = max(self.quorum.fenced_at, rival + self.timing.notice + self.timing.fence)
        return in_any_case if self.rendezvous else min(in_any_case, self.lost_host.fenced_at)

    def _spans_machines(self) -> bool:
        peers = self.table.peers
        return any(
            peers.get(rank, self.me).machine != self.me.machine for rank in self.quorum.voters
        )

    def started(self) -> None:
        """Every voter has acknowledged a roster, so none follows a rival."""
        self._doubts, self._lost_doubts, self._dying = {}, -math.inf, {}

    def close_rendezvous(self) -> None:
        """The rendezvous is over, so its long patience no longer applies."""
        if self.rendezvous:
            self.rendezvous = self.opening = False
            self.quorum.fenced_at = -math.inf

    def _give_up_on_missing(self, now: float) -> None:
        if self.rendezvous:
            # One that is alive would later find the others gone, and run the function alone.
            peers, missing = self.table.peers, self.quorum.missing
            seen = {peers[rank].machine for rank in self.quorum.links}
            if late := [rank for rank in missing if self.opening or peers[rank].machine in seen]:
                limit = f"barrier_timeout ({self.timing.barrier:g} s)"
                self.end("timeout", f"{m.named(late)} did not show up within {limit}", now)
                return
        self.roll = self.quorum.call_roll(self.timing.barrier)

    def _mark_dead(self, rank: int, loss: Loss) -> None:
        if rank in self.quorum.voters and rank in self.table.peers:
            self.table.lost[rank] = loss = self._departures.get(rank) or self._dying.get(rank, loss)
            self.quorum.mark_dead(rank)
            self.dismissed.pop(rank, None)
            self.roll = None
            self.deaths.append((rank, loss))

    def _clash(self, join: m.Join) -> str | None:
        for name, mine in self._terms.items():
            if (theirs := join.terms.get(name)) != mine:
                return _text.one_line(f"{join.peer} has {name}={theirs}, but {self.me} has {mine}")
        known = self.table.peers.get(join.peer.rank, join.peer)
        if (known.machine, known.pid) != (join.peer.machine, join.peer.pid):
            return f"two processes have RANK={m.slot(known.rank)}: {known} and {join.peer}"
        return None
