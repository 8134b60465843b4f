"""Tells whether tensors were written, also through `.data`, of which torch keeps no count.

A large tensor's words are laid out as a grid with a prime number of columns, and summed along
both axes. A change goes unseen only if it cancels in every row and every column that it touches,
which takes at least four words, at distances that are multiples of that prime. A CRC of all the
memory would take three times as long on a CPU, and a GPU has no kernel for one.
"""

import zlib
from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

from inprocess._torch import tensors
from inprocess.memory._capture.codec import to_bytes

_COLUMNS = 1021
_ROW = 8 * _COLUMNS
_CACHED_ROWS = 64
"""A CPU sums this many at a time, so that the second axis reads its cache."""
_SAMPLES = 64


class Checksums:
    """A checksum of some tensors, which is alike for equal ones with equal strides.

    The views are made once, since they would take longer than the sums.
    """

    def __init__(self, blocks: Iterable[Tensor]) -> None:
        self._whole: dict[object, list[Tensor]] = defaultdict(list)
        """What is read as it is, by device and dtype: small tensors, and large ones' tails."""
        self._scattered: list[Tensor] = []
        grids: dict[torch.device, list[Tensor]] = defaultdict(list)
        for block in blocks:
            if block.nbytes < 4 * _ROW:
                self._whole[block.device, block.dtype].append(block)
            elif (memory := _memory(block)) is None:
                self._scattered.append(block)
            else:
                end = len(memory) - len(memory) % _ROW
                grid = memory[:end].view(torch.int64).view(-1, _COLUMNS)
                grids[block.device] += grid.split(_CACHED_ROWS) if block.is_cpu else [grid]
                self._whole[block.device, torch.uint8].append(memory[end:])
        self._sums: list[tuple[Tensor, int, Tensor]] = []
        self._totals = [self._plan(device, here) for device, here in grids.items()]

    def take(self) -> int:
        for grid, axis, sums in self._sums:
            torch.sum(grid, axis, out=sums)
        crc = 0
        for blocks in self._whole.values():
            crc = zlib.crc32(to_bytes(tensors.join(blocks)), crc)
        copies = (block.clone(memory_format=torch.contiguous_format) for block in self._scattered)
        others = [*(t.take() for t in self._totals), *(Checksums([c]).take() for c in copies)]
        return zlib.crc32(repr(others).encode(), crc)

    def _plan(self, device: torch.device, grids: list[Tensor]) -> "Checksums":
        """Makes room for their sums, which are summed up in turn, so that few leave the device."""
        lengths = [length for grid in grids for length in grid.shape]
        room = torch.zeros(sum(lengths), dtype=torch.int64, device="cpu").to(device)
        places = iter(room.split(lengths))
        self._sums += [(grid, axis, next(places)) for grid in grids for axis in (1, 0)]
        return Checksums([room])


def sample(block: Tensor) -> Tensor:
    """A view of some values from all over it."""
    if block.numel() <= 4 * _SAMPLES:
        return block
    shape, steps = block.shape, [1] * block.dim()
    for dim, length in enumerate(shape):
        steps[dim] = max(1, length // round(_SAMPLES ** (1 / block.dim()))) | 1
    return block[tuple(slice(None, None, step) for step in steps)]


def _memory(block: Tensor) -> Tensor | None:
    """Its bytes, if they lie together and begin on a word."""
    block = block.permute(sorted(range(block.dim()), key=block.stride, reverse=True))
    if not block.is_contiguous() or int(block.storage_offset()) * block.element_size() % 8:
        return None
    return block.view(-1).view(torch.uint8)
