"""Finds the tensors that hold a NaN or an infinity, in one read of each."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import TypeVar

import torch
from torch import Tensor

from inprocess._torch import tensors

K = TypeVar("K")

_WIDE = frozenset({torch.float32, torch.float64, torch.bfloat16})


def total(tensor: Tensor) -> Tensor:
    """The sum of this rank's part, left on its device. If that is finite, so is every value."""
    values = _values(tensor)
    return values.sum() if values.dtype in _WIDE else values.sum(dtype=torch.float32)


def merged(totals: Iterable[Tensor]) -> list[Tensor]:
    """One total for each device, left there."""
    by_device: dict[torch.device, list[Tensor]] = defaultdict(list)
    for each in totals:
        by_device[each.device].append(each)
    return [torch.stack(found).sum() for found in by_device.values()]


def are_finite(totals: Iterable[Tensor]) -> bool:
    """Reads one number from each device that they are on."""
    return all(math.isfinite(each.item()) for each in merged(totals))


def not_finite(named: Mapping[K, Tensor]) -> list[K]:
    """Exact: where a sum is not finite, it looks at the values, since the sum may overflow."""
    totals = {key: total(t) for key, t in named.items() if t.is_floating_point() or t.is_complex()}
    if are_finite(totals.values()):
        return []
    doubtful = [key for key, each in totals.items() if not each.isfinite()]
    return [key for key in doubtful if not _values(named[key]).isfinite().all()]


def is_mask(tensor: Tensor) -> bool:
    """Whether all of its values that are not finite are `-inf`."""
    return bool((_values(tensor) < math.inf).all())


def has_nan(tensor: Tensor) -> bool:
    return bool(_values(tensor).isnan().any())


def _values(tensor: Tensor) -> Tensor:
    values = tensors.block(tensor)
    if values.requires_grad:
        values = values.detach()
    if values.layout is not torch.strided:
        values = values._values() if values.is_sparse else values.values()
    if values.is_complex():
        return torch.view_as_real(values.resolve_conj())
    return values.bfloat16() if values.element_size() == 1 else values  # fp8 has few kernels.
