"""Idle links from the successors to every process of the coordinator's machine.

Without them, only the coordinator hears from those processes, so when their host is lost nobody
knows anything of them. With them, a successor sees each one die. And they know when they last heard
from another machine, and count their lease from then; so their lease ends with the majority's
silence, and not a second silence later. `LostHost` in `election.py` draws that conclusion.
"""

import math
from collections.abc import Iterable

from inprocess._membership.protocol import messages as m


class Monitors:
    """A successor's end of the links."""

    def __init__(self, me: m.Peer, post: m.Post) -> None:
        self.links: dict[int, m.Peer] = {}
        self.dead: list[m.Peer] = []
        self._contacts: dict[str, float] = {}
        self._me, self._post = me, post
        self._wanted: set[m.Peer] = set()
        self._greeted: set[m.Peer] = set()
        self._offered: set[int] = set()
        """A candidate took these for a voter's, and resets them if it withdraws before `Hello`."""

    def dial(self, leader: m.Peer, view: m.View | None) -> None:
        """A fresh voter waits: it must not keep up a lease that others know nothing of."""
        self._wanted = set()
        if view and leader.machine != self._me.machine and self._me.rank not in view.fresh:
            there = (peer for peer in view.peers if peer.machine == leader.machine)
            self._wanted = {peer for peer in there if peer.rank not in view.lost}
        unlinked = self._wanted.difference(self.links.values(), self.dead)
        for peer in sorted(unlinked, key=lambda peer: peer.rank):
            self._dial(peer)

    def prune(self) -> None:
        """A roster stands, so nobody waits for news of an earlier coordinator's machine."""
        self.dead = [peer for peer in self.dead if peer in self._wanted]
        self._greeted &= self._wanted
        self._drop([link for link, peer in self.links.items() if peer not in self._wanted])

    def received(self, link: int, message: m.Down) -> None:
        if isinstance(message, m.Offer):
            self._offered.add(link)
        elif isinstance(message, m.Hello) and message.rank == self.links[link].rank:
            self._offered.discard(link)
            self._greeted.add(self.links[link])

    def renew(self, link: int, contact: float) -> None:
        machine = self.links[link].machine
        self._contacts[machine] = max(contact, self.contact(machine))

    def contact(self, machine: str) -> float:
        """The last contact on any link to this machine."""
        return self._contacts.get(machine, -math.inf)

    def lost(self, link: int, how: m.Break) -> None:
        if (peer := self.links.pop(link)) in self._greeted and how == "closed":
            self.dead.append(peer)
        elif link in self._offered and how == "reset":
            self._dial(peer)
        self._offered.discard(link)

    def abandon(self, machine: str) -> tuple[int, ...]:
        """Drops the links, so that `contact` is final. Returns whose lease counts on them."""
        self._drop(list(self.links))
        return tuple(sorted(peer.rank for peer in self._greeted if peer.machine == machine))

    def _dial(self, peer: m.Peer) -> None:
        self.links[link := self._post.dial(peer)] = peer
        self._post.send(link, m.Hello(self._me.rank))

    def _drop(self, links: list[int]) -> None:
        self._offered.difference_update(links)
        for link in links:
            del self.links[link]
            self._post.drop(link)


class Monitored:
    """The other end: when each successor elsewhere last answered."""

    def __init__(self) -> None:
        self.links: dict[int, int] = {}
        self._answers: dict[int, float] = {}

    def add(self, link: int, rank: int) -> None:
        self.links[link] = rank
        self.renew(link, -math.inf)

    def renew(self, link: int, answered: float) -> None:
        rank = self.links[link]
        self._answers[rank] = max(answered, self._answers.get(rank, answered))

    def lost(self, link: int, how: m.Break) -> None:
        rank = self.links.pop(link)
        if how == "closed":
            self._answers.pop(rank, None)

    def forget(self) -> None:
        """No other machine is left in the job."""
        self._answers.clear()

    def last_answer(self, line: Iterable[m.Peer]) -> float:
        """The last answer of any successor, or infinity if none relies on this process."""
        if not self._answers:
            return math.inf
        return max((self._answers.get(peer.rank, -math.inf) for peer in line), default=-math.inf)
