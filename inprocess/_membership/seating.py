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
    last_ranks: dict[int, int]
    former_hosts: dict[int, str]

    @classmethod
    def of(cls, view: m.View) -> "Seating":
        order = [peer.rank for peer in view.peers]
        peers = {peer.rank: peer for peer in view.peers}
        seats = view.last_ranks | {rank: seat for seat, rank in enumerate(order[: view.active])}
        active, former = set(order[: view.active]), dict(view.former_hosts)
        return cls(order, active, peers, dict(view.keys), dict(view.lost), seats, former)

    def view(self) -> m.View:
        keys = {rank: keys for rank, keys in self.keys.items() if any(keys)}
        peers = tuple(self.peers[rank] for rank in self.order)
        spares = self.order[len(self.active) :]
        seats = {rank: self.last_ranks[rank] for rank in spares if rank in self.last_ranks}
        return m.View(
            peers, len(self.active), keys, dict(self.lost), seats, dict(self.former_hosts)
        )

    def propose(self, chain: Chain, culprits: Set[int]) -> Roster:
        roster = Roster(
            self.order,
            lost=self.lost,
            previous=self.order[: len(self.active)],
            last_ranks=dict(self.last_ranks),
            culprits=culprits,
            hosts=self.former_hosts | {rank: self.peers[rank].host for rank in self.order},
        )
        return chain.assign(roster, self.keys)

    def adopt(self, roster: Roster) -> None:
        active = roster.active
        self.former_hosts |= {rank: self.peers[rank].host for rank in self.lost}
        self.last_ranks |= {rank: seat for seat, rank in enumerate(active)}
        self.order = [*active, *(rank for rank in roster.healthy if rank in roster.spares)]
        self.active, self.lost = set(active), {}

    def census(self) -> m.Census:
        ranks = self.order[: len(self.active)]
        active = dict.fromkeys(self.peers[rank].host for rank in ranks)
        hosts = dict.fromkeys(self.peers[rank].host for rank in self.order)
        return m.Census(tuple(active), tuple(h for h in hosts if h not in active), tuple(ranks))

    def promotions(self, ran: Set[int]) -> str:
        """The end of a restart's log line: ", spare 8 as rank 3"."""
        promoted = self.active - ran
        seats = [(rank, seat) for seat, rank in enumerate(self.order) if rank in promoted]
        shown = [f", spare {rank} as rank {seat}" for rank, seat in seats[:4]]
        return "".join(shown) + (f" and {len(seats) - 4} more" if len(seats) > 4 else "")
