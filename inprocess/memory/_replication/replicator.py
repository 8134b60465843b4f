"""Carries a rank's snapshots to its backup rank, the rank that holds a copy of them.

A backup rank takes them in on a thread, whenever they come. So a rank can send one that the others
do not send, as at a safe point that the coordinator then withdraws.
"""

import functools
import logging
import threading
from collections import Counter
from collections.abc import Callable, Sequence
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

_SNAPSHOTS, _RECEIPTS, _PRE_UPDATES = 1, 2, 3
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
        self._cache = cache
        self._sources = [rank for rank, backup in enumerate(chosen) if backup == peers.rank]
        for source in self._sources:
            work = peers.group, source, cache
            thread = threading.Thread(target=_keep, args=work, name="inprocess-backup", daemon=True)
            threads.append(thread)
            thread.start()

    def send(
        self, snapshot: Snapshot, shares: set[Share], keep: list[int], receipt: bool = True
    ) -> None:
        """Starts to send the local state and `shares`, with which its buffer must begin."""
        paths = [
            path for path in snapshot.weights if shares and snapshot.entries[path].share in shares
        ]
        metadata = (
            snapshot.metadata if paths else msgspec.structs.replace(snapshot.metadata, entries=None)
        )
        pieces = _pack(_Message(metadata, paths, keep, receipt))
        if paths and snapshot.buffer is not None:
            pieces.append(snapshot.buffer[: room(snapshot.entries[path] for path in paths)])
        group, backup = self._group, self._backup
        self._under_way += [group.send([piece], backup, _SNAPSHOTS) for piece in pieces]
        if receipt:
            self._under_way.append(group.recv([_empty(1)], backup, _RECEIPTS))

    def swap(self, metadata: Metadata) -> None:
        """Sends a pre-update state, and takes in those of the ranks that this one backs up.

        All ranks call it, so it needs no thread and no receipt: a barrier after it says as much.
        """
        group = self._group
        heads = [_empty(_HEAD) for _ in self._sources]
        arrivals = [
            group.recv([h], s, _PRE_UPDATES) for h, s in zip(heads, self._sources, strict=True)
        ]
        self._under_way += [group.send([p], self._backup, _PRE_UPDATES) for p in _pack(metadata)]
        for source, head, arrival in zip(self._sources, heads, arrivals, strict=True):
            arrival.wait()
            body = _unpack(head, functools.partial(_receive, group, source, _PRE_UPDATES))
            self._cache.put(Snapshot(msgspec.msgpack.decode(body, type=Metadata)))
        self.settle()

    def settle(self) -> None:
        """Waits until the backup rank holds all that was sent, up to the last with a receipt."""
        while self._under_way:
            self._under_way.pop(0).wait()


def _keep(group: Any, source: int, cache: SnapshotCache) -> None:
    receive = functools.partial(_receive, group, source, _SNAPSHOTS)
    try:
        while True:
            message = msgspec.msgpack.decode(
                _unpack(receive(_empty(_HEAD)), receive), type=_Message
            )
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


def _pack(record: Record) -> list[torch.Tensor]:
    body = msgspec.msgpack.encode(record)
    data = from_bytes((len(body).to_bytes(8) + body).ljust(_HEAD))
    return [data] if len(data) == _HEAD else [data[:_HEAD], data[_HEAD:]]


def _unpack(head: torch.Tensor, receive: Callable[[torch.Tensor], torch.Tensor]) -> bytes:
    data = to_bytes(head)
    end = 8 + int.from_bytes(data[:8])
    return data[8:end] + (to_bytes(receive(_empty(end - _HEAD))) if end > _HEAD else b"")


def _receive(group: Any, source: int, tag: int, data: torch.Tensor) -> torch.Tensor:
    group.recv([data], source, tag).wait(_FOR_EVER)
    return data


def _empty(size: int) -> torch.Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cpu")
