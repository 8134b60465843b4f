"""Tells whether tensors were written, also through `.data`, of which torch keeps no count."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from inprocess._torch import tensors
from inprocess.memory._capture.codec import to_bytes

_PIECES = 16


class Checksums:
    """Sums of every word of some tensors, each in pieces so that values that move are seen too.

    The views are made once, since for small tensors they would take longer than the sums.
    """

    def __init__(self, blocks: Iterable[Tensor]) -> None:
        self._rows = [_rows(block) for block in blocks]
        self._sums: list[Tensor] = []
        self._places: list[tuple[Tensor, Tensor]] = []
        for device in dict.fromkeys(rows.device for rows in self._rows):
            here = [rows for rows in self._rows if rows.device == device]
            lengths = [*map(len, here)]
            self._sums.append(torch.zeros(sum(lengths), dtype=torch.int64, device="cpu").to(device))
            self._places += zip(here, self._sums[-1].split(lengths), strict=True)

    def take(self) -> bytes:
        for rows, sums in self._places:
            torch.sum(rows, tuple(range(1, rows.dim())), dtype=torch.int64, out=sums)
        return b"".join(map(to_bytes, self._sums))


def _rows(block: Tensor) -> Tensor:
    """Its memory as integers, with a row for each sum."""
    words = tensors.words(block)
    if words.dtype is torch.int64:  # In whole words, two changes of sign would cancel.
        words = words.unsqueeze(-1).view(torch.int32)
    elif words.is_contiguous() and _fills_long_words(words):  # They add up fastest.
        words = words.view(-1).view(torch.int64)
    if not words.is_contiguous() or not words.numel():
        return words.unsqueeze(0)
    return words.view(math.gcd(words.numel(), _PIECES), -1)


def _fills_long_words(words: Tensor) -> bool:
    start = int(words.storage_offset()) * words.element_size()
    return words.nbytes > 0 and words.nbytes % 8 == start % 8 == 0
