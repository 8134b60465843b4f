"""Numbers the active ranks on each node, and the nodes, as torchrun would."""

import itertools
from collections.abc import Mapping, Sequence

from inprocess._membership.protocol import messages as m


def place(active: Sequence[m.Peer], bound: Mapping[int, int]) -> dict[int, m.LocalPlacement]:
    """`bound` gives the `LOCAL_RANK` under which a process has started CUDA, and so must keep.

    A process gets another all the same if its node would else have no 0, or two of one number.
    """
    nodes: dict[tuple[str, str], list[m.Peer]] = {}
    for peer in active:
        nodes.setdefault((peer.host, peer.group), []).append(peer)
    found = {}
    for group, peers in enumerate(nodes.values()):
        devices = _devices([peer.rank for peer in peers], bound)
        has_zero = any(not peer.local_rank for peer in peers)
        for number, peer in enumerate(peers):
            device = devices[peer.rank]
            found[peer.rank] = m.LocalPlacement(
                number, len(peers), group, len(nodes), device, has_zero
            )
    return found


def _devices(ranks: list[int], bound: Mapping[int, int]) -> dict[int, int]:
    holders = {bound[rank]: rank for rank in reversed(ranks) if rank in bound}
    if 0 not in holders:
        first = next((rank for rank in ranks if rank not in holders.values()), ranks[0])
        holders = {device: rank for device, rank in holders.items() if rank != first} | {0: first}
    devices = {rank: device for device, rank in holders.items()}
    free = (device for device in itertools.count() if device not in holders)
    return devices | {rank: next(free) for rank in ranks if rank not in devices}
