"""One rank's state at one step, with the weights themselves."""

import math
import zlib
from collections import defaultdict
from collections.abc import Iterable

import attrs
import torch
from torch import Tensor

from inprocess._torch import streams, tensors
from inprocess.memory._capture.codec import dtype_named, to_bytes
from inprocess.memory._capture.records import Entry, Metadata, Path, Share

_ALIGNMENT = 16
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


@attrs.define(eq=False)
class Snapshot:
    """The metadata of a step, with the weights that this process holds of it."""

    metadata: Metadata
    weights: dict[Path, Tensor] = attrs.Factory(dict)
    buffer: Tensor | None = None
    """The host memory that `weights` lie in. With none, they are the model's own."""
    watched: list[Tensor] = attrs.Factory(list)
    """The model's tensors, until the attempt ends."""
    versions: list[int] = attrs.Factory(list)
    checksums: dict[Share, int] | None = None
    pinned: bool = False

    @property
    def entries(self) -> dict[Path, Entry]:
        return self.metadata.entries or {}

    def shares(self) -> set[Share]:
        return {self.entries[path].share for path in self.weights}

    def invalidate(self) -> None:
        """The model's weights are about to change."""
        if self.buffer is None:
            self.weights, self.watched = {}, []

    def is_intact(self) -> bool:
        if len(self.weights) < len(self.entries):
            return False
        if not self.watched or tensors.versions(self.watched) == self.versions:
            return True
        # DDP's constructor writes every weight, but with the values that they had.
        return self.checksums is not None and self.checksums == self.sum_up()

    def sum_up(self) -> dict[Share, int]:
        lines: dict[Share, list[str]] = defaultdict(list)
        for path, weight in self.weights.items():
            word = _WORDS.get(weight.element_size(), torch.int64)
            words, entry = weight.reshape(-1).view(word), self.entries[path]
            # The sum wraps around, and alone would often miss a change of sign or of scale.
            sums = int(words.sum(dtype=word)), zlib.crc32(to_bytes(words[:256]))
            lines[entry.share].append(f"{path} {entry.shape} {sums}")
        return {share: zlib.crc32(repr(sorted(own)).encode()) for share, own in lines.items()}


class Pool:
    """The buffers of dropped snapshots. Fresh memory takes several times as long to fill."""

    def __init__(self) -> None:
        self._free: dict[tuple[int, bool], list[Tensor]] = {}

    def give(self, snapshot: Snapshot | None) -> None:
        if snapshot and snapshot.buffer is not None:
            self._free.setdefault((len(snapshot.buffer), snapshot.pinned), []).append(
                snapshot.buffer
            )

    def take(self, size: int, pinned: bool) -> Tensor:
        try:
            return self._free[size, pinned].pop()
        except LookupError:
            self.clear()
        return (
            streams.pinned(size) if pinned else torch.empty(size, dtype=torch.uint8, device="cpu")
        )

    def clear(self) -> None:
        self._free = {}


def lay_out(metadata: Metadata, paths: list[Path], pool: Pool, pinned: bool = False) -> Snapshot:
    """A snapshot with room for the weights at `paths`."""
    entries = metadata.entries or {}
    buffer, start = pool.take(room(entries[path] for path in paths), pinned), 0
    snapshot = Snapshot(metadata, buffer=buffer, pinned=pinned)
    for path in paths:
        entry = entries[path]
        shape, length = entry.share.box(entry.shape).size, room([entry])
        flat = buffer[start : start + length].view(dtype_named(entry.dtype))
        snapshot.weights[path] = flat[: math.prod(shape)].view(shape)
        start += length
    return snapshot


def room(entries: Iterable[Entry]) -> int:
    sizes = (math.prod(e.share.box(e.shape).size) * dtype_named(e.dtype).itemsize for e in entries)
    return sum(size + _ALIGNMENT - size % _ALIGNMENT for size in sizes)
