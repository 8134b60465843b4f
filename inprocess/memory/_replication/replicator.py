"""Carries a rank's snapshots to its backup rank, the rank that holds a copy of them.

A backup rank takes them in on a thread, whenever they come. So a rank can send one that the others
do not send, as at a safe point that the coordinator then withdraws.
"""

import logging
import threading
from collections import Counter
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import msgspec
import torch

from inprocess._diagnostics import errors
from inprocess.memory._capture.cache import SnapshotCache
from inprocess.memory._capture.codec import from_bytes, to_bytes
from inprocess.memory._capture.records import Metadata, Path, Record, Share
from inprocess.memory._capture.snapshot import Snapshot, lay_out, room
from inprocess.memory._replication.peers import Peers

_SNAPSHOTS, _RECEIPTS = 1, 2
_FOR_EVER = timedelta(days=365)  # The abort ends this wait, or the end of the attempt.
_HEAD = 1 << 15  # A small message comes whole with its length, which saves a round trip.


class _Message(Record, frozen=True):
    """The head of one snapshot on its way. The weights at `paths` follow it."""

    metadata: Metadata
    paths: list[Path]
    keep: list[int]
    """The steps of the sender's earlier snapshots that may still be needed."""
    receipt: bool


def backup_ranks(hosts: Sequence[str]) -> list[int]:
    """Each rank's backup rank: on another host if there is one, and not its neighbour."""
    counts, size = Counter(hosts), len(hosts)
    order = sorted(range(size), key=lambda rank: (-counts[hosts[rank]], hosts[rank]))
    crowd = counts[hosts[order[0]]]
    if size / 2 < crowd < size:
        places = [crowd + place % (size - crowd) for place in range(crowd)] + [*range(size - crowd)]
    else:
        places = [(place + size // 2) % size for place in range(size)]
    return [order[place] for _, place in sorted(zip(order, places, strict=True))]


class Replicator:
    """Sends this rank's snapshots, and receives those of the ranks that it backs up."""

    def __init__(
        self,
        peers: Peers,
        hosts: Sequence[str],
        cache: SnapshotCache,
        threads: list[threading.Thread],
    ) -> None:
        chosen = backup_ranks(hosts)
        self._group, self._backup = peers.group, chosen[peers.rank]
        self._under_way: list[Any] = []
        for source in (rank for rank, backup in enumerate(chosen) if backup == peers.rank):
            work = peers.group, source, cache
            thread = threading.Thread(target=_keep, args=work, name="inprocess-backup", daemon=True)
            threads.append(thread)
            thread.start()

    def send(
        self, snapshot: Snapshot, shares: set[Share], keep: list[int], receipt: bool = True
    ) -> None:
        """Does not wait. `snapshot` must be a copy that begins with `shares`, if there are any."""
        paths = [
            path for path in snapshot.weights if shares and snapshot.entries[path].share in shares
        ]
        metadata = (
            snapshot.metadata if paths else msgspec.structs.replace(snapshot.metadata, entries=None)
        )
        body = msgspec.msgpack.encode(_Message(metadata, paths, keep, receipt))
        data = from_bytes((len(body).to_bytes(8) + body).ljust(_HEAD))
        pieces = [data[:_HEAD], data[_HEAD:]]
        if paths and snapshot.buffer is not None:
            pieces.append(snapshot.buffer[: room(snapshot.entries[path] for path in paths)])
        group, backup = self._group, self._backup
        self._under_way += [
            group.send([piece], backup, _SNAPSHOTS) for piece in pieces if len(piece)
        ]
        if receipt:
            self._under_way.append(group.recv([_empty(1)], backup, _RECEIPTS))

    def settle(self) -> None:
        """Waits until the backup rank holds all that was sent, up to the last with a receipt."""
        while self._under_way:
            self._under_way.pop(0).wait()


def _keep(group: Any, source: int, cache: SnapshotCache) -> None:
    def receive(data: torch.Tensor) -> torch.Tensor:
        if len(data):
            group.recv([data], source, _SNAPSHOTS).wait(_FOR_EVER)
        return data

    try:
        while True:
            head = to_bytes(receive(_empty(_HEAD)))
            end = 8 + int.from_bytes(head[:8])
            data = head + to_bytes(receive(_empty(end - _HEAD))) if end > _HEAD else head
            message = msgspec.msgpack.decode(data[8:end], type=_Message)
            cache.prune(message.metadata, message.keep)
            snapshot = Snapshot(message.metadata)
            if message.paths:
                snapshot = lay_out(message.metadata, message.paths, cache.pool)
            if snapshot.buffer is not None:
                receive(snapshot.buffer)
            cache.put(snapshot)
            if message.receipt:
                group.send([_empty(1).zero_()], source, _RECEIPTS).wait(_FOR_EVER)
    except Exception as error:
        if not errors.is_broken_wait(error):
            logging.getLogger("inprocess").exception(
                "inprocess: cannot keep rank %d's copy.", source
            )


def _empty(size: int) -> torch.Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cpu")
