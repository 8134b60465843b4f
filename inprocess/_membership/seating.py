"""Turns the last roster and the arrivals into the next roster."""

from collections.abc import Set

import attrs

from inprocess._membership import messages as m
from inprocess.rank_assignment._chain import Chain, Keys
from inprocess.rank_assignment._roster import Roster


@attrs.define
class Seating:
    order: list[int]
    active: set[int]
    peers: dict[int, m.Peer]
    keys: dict[int, Keys]
    lost: dict[int, m.Loss]

    @classmethod
    def of(cls, view: m.View) -> "Seating":
        order = [peer.rank for peer in view.peers]
        peers = {peer.rank: peer for peer in view.peers}
        return cls(order, set(order[: view.active]), peers, dict(view.keys), dict(view.lost))

    def view(self) -> m.View:
        order = [rank for rank in self.order if rank in self.peers]
        keys = {rank: self.keys[rank] for rank in order if any(self.keys.get(rank, ()))}
        peers = tuple(self.peers[rank] for rank in order)
        return m.View(peers, len(self.active), keys, dict(self.lost))

    def propose(self, chain: Chain) -> Roster:
        hosts = {rank: self.peers[rank].host for rank in self.order}
        roster = Roster(self.order, lost=self.lost, was_active=self.active, hosts=hosts)
        return chain.assign(roster, self.keys)

    def adopt(self, roster: Roster) -> None:
        active = roster.active
        self.order = [*active, *(rank for rank in roster.healthy if rank in roster.spares)]
        self.active, self.lost = set(active), {}

    def promotions(self, ran: Set[int]) -> str:
        """The end of a restart's log line: ", spare 8 as rank 3"."""
        promoted = self.active - ran
        seats = [(rank, seat) for seat, rank in enumerate(self.order) if rank in promoted]
        shown = [f", spare {rank} as rank {seat}" for rank, seat in seats[:4]]
        return "".join(shown) + (f" and {len(seats) - 4} more" if len(seats) > 4 else "")
