"""Says what a saved object holds, which tells a checkpoint's main file from the rest."""

import contextlib
import itertools
import re
from collections.abc import Iterator, Mapping, Set
from typing import Any

import torch
from msgspec.structs import replace

from inprocess._membership.protocol.messages import SavedFile

Shapes = Set[tuple[int, ...]]
"""Those of the parameters that are being trained."""

_MOST_ITEMS = 20_000
_COUNT = re.compile(r"(?i)(?!max|num|total|n_|.*per)\w*(epoch|step|iter)\w*", re.ASCII)
DISTRIBUTED = SavedFile("", (), 0, weights="model", optimizer=True, stands_for_folder=True)


def of_object(saved: object, trained: Shapes) -> SavedFile:
    """Of the argument of `torch.save`. Only the fields on its contents are filled in."""
    items = list(itertools.islice(_walk(saved), _MOST_ITEMS))
    tensors = [item for item in items if isinstance(item, torch.Tensor) and _has_shape(item)]
    shapes = {tuple(tensor.shape) for tensor in tensors if tensor.is_floating_point()}
    found = _described(shapes, trained, any(map(_is_optimizer, items)))
    pairs = itertools.islice(dict.items(saved), _MOST_ITEMS) if isinstance(saved, dict) else ()
    counts = [f"{k} {n}" for k, n in pairs if type(n) is int and _COUNT.fullmatch(str(k))]
    return replace(found, position=", ".join(counts)[:100])


def of_safetensors(saved: Mapping[str, Any], trained: Shapes) -> SavedFile:
    """Of the argument of `serialize_file`. Up to safetensors 0.7, each tensor is a `dict` there."""
    specs = [
        (s["dtype"], s["shape"]) if type(s) is dict else (s.dtype, s.shape) for s in saved.values()
    ]
    return _described(
        {tuple(shape) for kind, shape in specs if "f" in kind.lower()}, trained, False
    )


def _described(shapes: Shapes, trained: Shapes, optimizer: bool) -> SavedFile:
    weights: Any = "" if not shapes else "other" if shapes.isdisjoint(trained) else "model"
    return SavedFile("", (), 0, weights=weights, optimizer=optimizer)


def _has_shape(tensor: torch.Tensor) -> bool:
    return not torch.nn.parameter.is_lazy(tensor) and not tensor.is_nested


def _is_optimizer(item: object) -> bool:
    is_state = isinstance(item, dict) and "param_groups" in item
    return is_state or isinstance(item, torch.optim.Optimizer)


def _walk(saved: object) -> Iterator[object]:
    """Breadth first, and not into an optimizer, whose tensors have the shapes of the weights."""
    queue = [saved]
    for item in queue:
        yield item
        if isinstance(item, torch.Tensor) or _is_optimizer(item):
            continue
        if isinstance(item, dict | list | tuple):
            parts = dict.values(item) if isinstance(item, dict) else item
            queue += list(itertools.islice(parts, _MOST_ITEMS // 10))
        elif not isinstance(item, type):
            with contextlib.suppress(AttributeError):  # None of the object's own code is run.
                queue += list(object.__getattribute__(item, "__dict__").values())
