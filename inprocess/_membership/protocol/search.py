"""Looks along the line of successors for the best coordinator on offer."""

import math
from collections.abc import Iterable

from inprocess._membership.protocol.messages import Offer, Peer, Post

_HEAD_START = 0.2
"""Candidates are dialled one by one for this long, so that a plain death causes no contest."""


class Search:
    """Dials the candidates until `deadline`, and collects their offers."""

    def __init__(self, line: Iterable[Peer], post: Post, now: float, deadline: float) -> None:
        self.deadline = deadline
        self.links: dict[int, Peer] = {}
        self.offers: dict[int, Offer] = {}
        self.candidates = sorted(line, key=lambda peer: peer.rank)
        self._post = post
        self._began = now
        self._dial_at = {peer.rank: now + _HEAD_START for peer in self.candidates}
        self._untried = list(self.candidates)
        self._dial_next(now)

    def best(self) -> int | None:
        """One that already leads, else the lowest rank; one that lost a quorum comes last."""

        def merit(link: int) -> tuple[bool, bool, int]:
            offer = self.offers[link]
            return not offer.leading, offer.resigned, self.links[link].rank

        return min(self.offers, key=merit, default=None)

    def failed(self, link: int, now: float) -> None:
        peer = self.links.pop(link)
        self.offers.pop(link, None)
        if peer in self.candidates:
            self._dial_at[peer.rank] = now + self.interval(now)
        if not self.links:
            self._dial_next(now)

    def strike(self, rank: int) -> None:
        self.candidates = [peer for peer in self.candidates if peer.rank != rank]
        self._dial_at.pop(rank, None)

    def interval(self, now: float) -> float:
        return min(max(0.01, (now - self._began) / 4), 0.5)

    def due(self) -> float:
        return min(self.deadline, min(self._dial_at.values(), default=math.inf))

    def tick(self, now: float) -> None:
        for peer in self.candidates:
            if self._dial_at.get(peer.rank, math.inf) <= now:
                self._dial(peer)

    def close(self, keep: int | None = None) -> None:
        for link in self.links:
            if link != keep:
                self._post.drop(link)

    def _dial_next(self, now: float) -> None:
        while self._untried:
            if (peer := self._untried.pop(0)).rank in self._dial_at:
                self._dial(peer)
                return

    def _dial(self, peer: Peer) -> None:
        del self._dial_at[peer.rank]
        self.links[self._post.dial(peer)] = peer
