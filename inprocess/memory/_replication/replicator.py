"""Carries a rank's frames to its keeper, the rank that holds a copy of them.

A keeper takes them in on a thread, whenever they come. So a rank can send one that the others do
not send, as at a safe point that the coordinator then withdraws.
"""

import logging
import threading
from collections import Counter
from collections.abc import Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import msgspec
import torch

from inprocess._diagnostics import errors
from inprocess.memory._capture.codec import from_bytes, to_bytes
from inprocess.memory._capture.records import Parcel, Path, Record, Share
from inprocess.memory._capture.snapshot import Frame, lay_out, room
from inprocess.memory._replication.peers import Peers

if TYPE_CHECKING:
    from inprocess.memory._capture.cache import Vault

_FRAMES, _RECEIPTS = 1, 2
_FOR_EVER = timedelta(days=365)  # The abort ends this wait, or the end of the attempt.
_HEAD = 1 << 15  # A small letter comes whole with its length, which saves a round trip.


class _Letter(Record, frozen=True):
    parcel: Parcel
    paths: list[Path]
    keep: list[int]
    """The steps of the sender's earlier frames that may still be needed."""
    receipt: bool


def keepers(hosts: Sequence[str]) -> list[int]:
    """Each rank's keeper: on another host if there is one, and not its neighbour."""
    counts, size = Counter(hosts), len(hosts)
    order = sorted(range(size), key=lambda rank: (-counts[hosts[rank]], hosts[rank]))
    crowd = counts[hosts[order[0]]]
    if size / 2 < crowd < size:
        places = [crowd + place % (size - crowd) for place in range(crowd)] + [*range(size - crowd)]
    else:
        places = [(place + size // 2) % size for place in range(size)]
    return [order[place] for _, place in sorted(zip(order, places, strict=True))]


class Courier:
    def __init__(self, peers: Peers, hosts: Sequence[str], vault: "Vault") -> None:
        chosen = keepers(hosts)
        self._group, self._keeper = peers.group, chosen[peers.rank]
        self._under_way: list[Any] = []
        for ward in (rank for rank, keeper in enumerate(chosen) if keeper == peers.rank):
            work = peers.group, ward, vault
            thread = threading.Thread(target=_keep, args=work, name="inprocess-keeper", daemon=True)
            vault.listeners.append(thread)
            thread.start()

    def send(self, frame: Frame, shares: set[Share], keep: list[int], receipt: bool = True) -> None:
        """Does not wait. `frame` must be a copy that begins with `shares`, if there are any."""
        paths = [path for path in frame.weights if shares and frame.entries[path].share in shares]
        parcel = frame.parcel if paths else msgspec.structs.replace(frame.parcel, entries=None)
        body = msgspec.msgpack.encode(_Letter(parcel, paths, keep, receipt))
        data = from_bytes((len(body).to_bytes(8) + body).ljust(_HEAD))
        pieces = [data[:_HEAD], data[_HEAD:]]
        if paths and frame.buffer is not None:
            pieces.append(frame.buffer[: room(frame.entries[path] for path in paths)])
        group, keeper = self._group, self._keeper
        self._under_way += [group.send([piece], keeper, _FRAMES) for piece in pieces if len(piece)]
        if receipt:
            self._under_way.append(group.recv([_empty(1)], keeper, _RECEIPTS))

    def settle(self) -> None:
        """Waits until the keeper holds all that was sent, up to the last with a receipt."""
        while self._under_way:
            self._under_way.pop(0).wait()


def _keep(group: Any, ward: int, vault: "Vault") -> None:
    def receive(data: torch.Tensor) -> torch.Tensor:
        if len(data):
            group.recv([data], ward, _FRAMES).wait(_FOR_EVER)
        return data

    try:
        while True:
            head = to_bytes(receive(_empty(_HEAD)))
            end = 8 + int.from_bytes(head[:8])
            data = head + to_bytes(receive(_empty(end - _HEAD))) if end > _HEAD else head
            letter = msgspec.msgpack.decode(data[8:end], type=_Letter)
            vault.prune(letter.parcel, letter.keep)
            frame = Frame(letter.parcel)
            if letter.paths:
                frame = lay_out(letter.parcel, letter.paths, vault.pool)
            if frame.buffer is not None:
                receive(frame.buffer)
            vault.put(frame)
            if letter.receipt:
                group.send([_empty(1).zero_()], ward, _RECEIPTS).wait(_FOR_EVER)
    except Exception as error:
        if not errors.is_broken_wait(error):
            logging.getLogger("inprocess").exception("inprocess: cannot keep rank %d's copy.", ward)


def _empty(size: int) -> torch.Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cpu")
