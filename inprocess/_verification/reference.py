"""Stores the first run's state at each commit, and compares another run's with it."""

import hashlib
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path as Folder
from typing import Any

import msgspec
import torch
from torch import Tensor

from inprocess import _text
from inprocess._os import files
from inprocess._torch import tensors
from inprocess._verification.records import Difference
from inprocess.memory._capture import codec
from inprocess.memory._capture.objects import GLOBAL_GENERATORS, Leaves, encode
from inprocess.memory._capture.records import Path, dotted

_Index = dict[Path, str]
"""The file that holds each value. Its name is a hash, so replicas store their weights once."""


class Reference:
    """One rank's states in the first run."""

    def __init__(self, folder: Folder, rank: int) -> None:
        self._folder, self._rank = folder, rank

    def store(self, step: int, leaves: Leaves) -> None:
        index: _Index = {}
        for path, data in _encoded(leaves):
            index[path] = _hash(data)
            if not (file := self._folder / index[path]).exists():
                files.replace(file, lambda new, data=data: new.write_bytes(data))  # type: ignore[misc]
        self._index(step).write_bytes(msgspec.msgpack.encode(index))

    def compare(
        self, step: int, leaves: Leaves, tolerance: "Tolerance"
    ) -> tuple[list[Difference], float]:
        """Returns the differences, and the largest relative one that counts as rounding.

        A weight that differs by rounding is given the first run's value. Otherwise the optimizer
        would amplify it from step to step, until no tolerance could tell it from lost state.
        """
        index = msgspec.msgpack.decode(self._index(step).read_bytes(), type=_Index)
        found: dict[Path, str | None] = {}
        comparison = _Comparison(tolerance)
        for path, data in _encoded(leaves):
            if (name := index.pop(path, None)) is None:
                found[path] = "the first run has no such key"
            elif name != _hash(data):
                first = codec.decode((self._folder / name).read_bytes())
                found[path] = comparison.of(first, codec.decode(data))
                if not found[path] and path in leaves.weights:
                    tensors.local(leaves.weights[path]).copy_(first)
        found |= dict.fromkeys(index, "only the first run has this key")
        differences = [
            Difference(dotted(path), how, path[0] == GLOBAL_GENERATORS)
            for path, how in found.items()
            if how
        ]
        return differences, comparison.rounding

    def _index(self, step: int) -> Folder:
        return self._folder / f"rank{self._rank}-step{step}"


class Tolerance:
    """How far two floating-point values may differ, relative to the largest in their tensor."""

    def __init__(self, relative: float, size: int) -> None:
        self._relative = relative
        self._reordered = size > 2 and relative > 0  # A sum of two has only one order.

    def of(self, dtype: torch.dtype) -> float:
        """A 16-bit number cannot differ by less than its last bit."""
        return max(self._relative, 2 * torch.finfo(dtype).eps * self._reordered)


class _Comparison:
    """Compares values of any kind that can be remembered."""

    def __init__(self, tolerance: Tolerance) -> None:
        self.rounding, self._tolerance = 0.0, tolerance

    def of(self, first: Any, now: Any) -> str | None:
        """Says how `now` differs, if it does by more than rounding."""
        if type(first) is not type(now):
            return f"{_show(now)}, not {_show(first)}"
        if isinstance(first, Mapping):
            same_keys = first.keys() == now.keys()
            return self._of_all((first[k], now[k]) for k in first) if same_keys else "other keys"
        if hasattr(first, "shape"):
            return self._of_tensors(torch.as_tensor(first), torch.as_tensor(now))
        if isinstance(first, Sequence) and not isinstance(first, str | bytes):
            if len(first) != len(now):
                return f"{len(now)} items, not {len(first)}"
            return self._of_all(zip(first, now, strict=True))
        if isinstance(first, float):
            same = not self._of_tensors(*torch.tensor([first, now], dtype=torch.float64))
        else:
            same = first == now
        if same:
            return None
        return "other bytes" if isinstance(first, bytes) else f"{_show(now)}, not {_show(first)}"

    def _of_all(self, pairs: Iterable[tuple[Any, Any]]) -> str | None:
        return next(filter(None, (self.of(*pair) for pair in pairs)), None)

    def _of_tensors(self, first: Tensor, now: Tensor) -> str | None:
        if (first.dtype, first.shape) != (now.dtype, now.shape):
            return f"{_layout(now)}, not {_layout(first)}"
        if first.is_floating_point() or first.is_complex():
            relative = _relative_difference(first, now)
            if relative <= self._tolerance.of(first.dtype):
                self.rounding = max(self.rounding, relative)
                return None
            how = f"off by {relative:.1e} of its largest value"
        elif count := int((first != now).sum()):
            how = f"{count} of {first.numel()} values differ"
        else:
            return None
        return f"{now.item():.9g}, not {first.item():.9g}" if first.numel() == 1 else how


def _relative_difference(first: Tensor, now: Tensor) -> float:
    """An infinity or a NaN matches only its like."""
    wide = torch.complex128 if first.is_complex() else torch.float64
    first, now = first.to(wide), now.to(wide)
    differs = (first != now) & ~(first.isnan() & now.isnan())
    if not differs.any():
        return 0.0
    if not (gaps := (first - now)[differs].abs()).isfinite().all():
        return math.inf
    return float(gaps.max() / torch.maximum(first.abs(), now.abs()).nan_to_num(0, 0).max())


def _encoded(leaves: Leaves) -> Iterator[tuple[Path, bytes]]:
    for path, weight in leaves.weights.items():
        yield path, codec.encode(tensors.local(weight), "cpu")
    yield from encode(leaves.others).items()


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _layout(tensor: Tensor) -> str:
    return f"{codec.dtype_name(tensor.dtype)}{list(tensor.shape)}"


def _show(value: object) -> str:
    return _text.one_line(repr(value), 60)
