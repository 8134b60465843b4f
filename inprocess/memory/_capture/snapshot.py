"""One rank's state at one step, with the weights themselves."""

import math
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterable

import attrs
import msgspec
import torch
from torch import Tensor

from inprocess._torch import streams, tensors
from inprocess.memory._capture.checksums import Checksums
from inprocess.memory._capture.codec import dtype_named, to_bytes
from inprocess.memory._capture.records import Entry, Metadata, Path, Share

_ALIGNMENT, _SAMPLED = 16, 256


class Watch:
    """Tells whether the model's tensors have been written since it was made.

    Those of the objects in `steady` are trusted to torch's count of writes. The rest are what
    `checksums` covers.
    """

    def __init__(
        self, weights: dict[Path, Tensor], steady: Collection[object], checksums: Checksums
    ) -> None:
        self._steady = [weight for path, weight in weights.items() if path[0] in steady]
        self._exposed = [weight for path, weight in weights.items() if path[0] not in steady]
        self._versions = tensors.versions(self._steady), tensors.versions(self._exposed)
        self._checksums, self._sums = checksums, checksums.take()

    def is_steady(self) -> bool:
        return tensors.versions(self._steady) == self._versions[0]

    def saw_writes(self) -> bool:
        """Quick, but blind to `.data`, and true also if the old values were written back."""
        return not self.is_steady() or tensors.versions(self._exposed) != self._versions[1]

    def is_unchanged(self) -> bool:
        return self.is_steady() and self._checksums.take() == self._sums


@attrs.define(eq=False)
class Snapshot:
    """The metadata of a step, with the weights that this process holds of it."""

    metadata: Metadata
    weights: dict[Path, Tensor] = attrs.Factory(dict)
    buffer: Tensor | None = None
    """The host memory that `weights` lie in. With none, they are the model's own."""
    watch: Watch | None = None
    """Over the model's own weights, until the attempt ends."""
    pinned: bool = False

    @property
    def entries(self) -> dict[Path, Entry]:
        return self.metadata.entries or {}

    def shares(self) -> set[Share]:
        return {self.entries[path].share for path in self.weights}

    def invalidate(self) -> None:
        """Lets go of the model's own weights, which have changed or are about to."""
        if self.buffer is None:
            self.weights, self.watch = {}, None

    def is_intact(self) -> bool:
        if len(self.weights) < len(self.entries):
            return False
        return self.watch is None or self.watch.is_unchanged()

    def sum_up(self) -> dict[Share, int]:
        """A checksum of each share, which is the same on its replicas."""
        sums: dict[Share, int] = defaultdict(int)
        small: dict[tuple[Share, object, object], list[Tensor]] = defaultdict(list)
        entries, encode = self.entries, msgspec.msgpack.encode
        for name, path in sorted((encode((p, entries[p].shape)), p) for p in self.weights):
            weight, share = self.weights[path], entries[path].share
            sums[share] = zlib.crc32(name, sums[share])
            if weight.numel() > _SAMPLED:
                words = tensors.words(weight).reshape(-1)
                # The sum wraps around, and alone would often miss a change of sign or of scale.
                weight = torch.cat([words[:_SAMPLED], words.sum(0, True, dtype=words.dtype)])
            small[share, weight.dtype, weight.device].append(weight)
        for (share, *_), blocks in small.items():
            sums[share] = zlib.crc32(to_bytes(tensors.join(blocks)), sums[share])
        return sums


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
