"""The coordinator's count of who is present, missing or dead, and who could succeed it."""

import itertools
import math
from collections.abc import Callable, Iterable, Set
from typing import Protocol

from inprocess._membership.protocol import messages as m
from inprocess._membership.protocol.rules import SKEW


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


LINE_LENGTH = 16


class RollCall(Barrier):
    """Who has yet to answer. An answer shows that the link held, and that all before was read."""

    def __init__(self, roll: m.Roll, ranks: Iterable[int], timeout: float) -> None:
        super().__init__(ranks, timeout, "barrier_timeout")
        self._roll = roll

    def completed_by(self, rank: int, answer: m.Roll) -> bool:
        if answer == self._roll:
            self.awaited.discard(rank)
        return not self.awaited


class Quorum:
    """The voters, who are all that are not known to be dead. Those with a link are present."""

    def __init__(self, voters: Iterable[int], fresh: Iterable[int], post: m.Post) -> None:
        self.voters = set(voters)
        self.fresh = self.voters.intersection(fresh)
        """Until all have heard of these, a quorum must be one with them and one without."""
        self.links: dict[int, int] = {}
        self.ranks: dict[int, int] = {}
        self.fenced_at = -math.inf
        """By this time every missing voter has stopped for good."""
        self._post, self._serials = post, itertools.count(1)

    @property
    def complete(self) -> bool:
        return len(self.links) == len(self.voters)

    @property
    def missing(self) -> list[int]:
        return sorted(self.voters - self.links.keys())

    def is_reached(self) -> bool:
        return self.complete or self.is_reached_by(self.links.keys())

    def is_reached_by(self, present: Set[int]) -> bool:
        def carries(voters: set[int], votes: int) -> bool:
            lead = 2 * votes - len(voters)
            return lead > 0 or (lead == 0 and min(voters, default=-1) in present)

        if not carries(self.voters, len(present)):
            return False
        if not self.fresh or not (older := self.voters - self.fresh):
            return True
        return carries(older, len(older.intersection(present)))

    def enrol(self, rank: int, link: int) -> None:
        self.voters.add(rank)
        self.fresh.add(rank)
        self.admit(rank, link)

    def admit(self, rank: int, link: int) -> None:
        self.disconnect(rank)
        self.links[rank], self.ranks[link] = link, rank

    def disconnect(self, rank: int) -> None:
        if (link := self.links.pop(rank, None)) is not None:
            del self.ranks[link]
            self._post.drop(link)

    def mark_dead(self, rank: int) -> None:
        self.disconnect(rank)
        self.voters.discard(rank)
        self.fresh.discard(rank)

    def allow_until(self, time: float) -> None:
        self.fenced_at = max(self.fenced_at, time)

    def send(self, rank: int, message: m.Message) -> None:
        if rank in self.links:
            self._post.send(self.links[rank], message)

    def broadcast(self, message: m.Message) -> None:
        for link in self.ranks:
            self._post.send(link, message)

    def call_roll(self, timeout: float = math.inf, settles: bool = False) -> RollCall:
        self.broadcast(roll := m.Roll(next(self._serials), settles))
        return RollCall(roll, self.links, timeout)


class Audience(Protocol):
    """Whom a replica group's messages reach: a `Crew`, or the whole `Quorum`."""

    links: dict[int, int]

    @property
    def voters(self) -> set[int]: ...
    def send(self, rank: int, message: m.Message) -> None: ...
    def broadcast(self, message: m.Message) -> None: ...


class Crew:
    """The voters that `members` lists."""

    def __init__(self, quorum: Quorum, members: Callable[[], Iterable[int]]) -> None:
        self.links, self._quorum, self._members = quorum.links, quorum, members

    @property
    def voters(self) -> set[int]:
        return self._quorum.voters.intersection(self._members())

    def send(self, rank: int, message: m.Message) -> None:
        self._quorum.send(rank, message)

    def broadcast(self, message: m.Message) -> None:
        for rank in self._members():
            self._quorum.send(rank, message)


class ContactSender:
    """Keeps every rank's contacts current, at a cost in proportion to the number of ranks."""

    def __init__(self, quorum: Quorum, me: m.Peer, view: m.View, now: float) -> None:
        self._quorum, self._me = quorum, me
        self.line: tuple[m.Peer, ...] = ()
        self._informed: set[int] = set()
        self._layout = False, False
        self._mates = {peer.rank for peer in view.peers if peer.machine == me.machine} - {me.rank}
        """Those of this machine who may give the coordinator up for lack of a `Renewal`."""
        self._renew_at = now + SKEW

    @property
    def due(self) -> float:
        return self._renew_at if self._mates else math.inf

    def renew_mates(self, now: float) -> None:
        if now >= self.due:
            self._renew_at = now + SKEW
            for rank in sorted(self._mates):
                self._quorum.send(rank, m.Renewal())

    def send_contacts(self, view: m.View, leaving: Iterable[int]) -> None:
        staying = self._quorum.voters.difference(leaving)
        machines: dict[str, list[m.Peer]] = {}
        for peer in sorted(view.peers, key=lambda peer: peer.rank):
            if peer.rank in self._quorum.voters:
                machines.setdefault(peer.machine, []).append(peer)
        hosts = [[peer for peer in peers if peer.rank in staying] for peers in machines.values()]
        line = _spread([peers for peers in hosts if peers])
        line += () if self._me in line else (self._me,)
        here = {peer.rank for peer in machines.get(self._me.machine, ())}
        is_self_sufficient = self._quorum.is_reached_by(here)
        self._mates = set() if is_self_sufficient else here - {self._me.rank}
        layout = len(machines) == 1, is_self_sufficient
        # A newcomer has mates, too.
        if (line, layout) != (self.line, self._layout) or view.fresh:
            self.line, self._layout, self._informed = line, layout, set()
        successors = {peer.rank for peer in line}
        for peers in machines.values():
            for peer in peers:
                link, successor = self._quorum.links.get(peer.rank), peer.rank in successors
                if link is not None and (successor or link not in self._informed):
                    self._informed.add(link)
                    update = m.Update(line, tuple(peers), view if successor else None, *layout)
                    self._quorum.send(peer.rank, update)


def _spread(hosts: list[list[m.Peer]]) -> tuple[m.Peer, ...]:
    """Evenly over the hosts, so that the larger side of a split has a successor in it."""
    if len(hosts) > LINE_LENGTH:
        hosts = [hosts[index * len(hosts) // LINE_LENGTH] for index in range(LINE_LENGTH)]
    rounds = itertools.chain.from_iterable(itertools.zip_longest(*hosts))
    return tuple(itertools.islice(filter(None, rounds), LINE_LENGTH))
