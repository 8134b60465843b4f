"""Answers `inprocess status`."""

from collections.abc import Mapping

from inprocess._membership.protocol import messages as m
from inprocess._membership.protocol.election import Office
from inprocess._membership.protocol.ledger import Register


def rows(office: Office, register: Register, alive: Mapping[int, m.Alive]) -> tuple[m.Row, ...]:
    seating, present = office.seating, office.electorate.links
    seats = {rank: seat for seat, rank in enumerate(seating.order[: len(seating.active)])}
    holders = {slot: r for slot, r in seating.holders().items() if r not in seating.lost}
    hosts = seating.former_hosts | {m.slot(r): p.host for r, p in seating.peers.items()}

    def row(slot: int) -> m.Row:
        rank, entry = holders.get(slot, -1), register[slot]
        peer, word = seating.peers.get(rank), alive.get(rank) if rank in seats else None
        role = "active" if rank in seats else "spare"
        return m.Row(
            launch_rank=slot,
            rank=seats.get(rank),
            host=peer.host if peer else hosts.get(slot),
            pid=peer.pid if peer else None,
            role=role if rank in present else "missing" if slot in holders else "lost",
            health=entry.health.name,
            finding=register.leaving.get(rank) or entry.finding,
            replacements=entry.replacements,
            step=word.step if word else None,
            idle=round(word.idle, 3) if word and word.idle < m.LONGEST_IDLE else None,
        )

    return tuple(map(row, sorted(holders.keys() | hosts.keys())))
