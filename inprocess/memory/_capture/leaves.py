"""Nested state as a flat table of values, and back."""

import collections
from collections.abc import Collection
from typing import Any, NamedTuple

from torch import Tensor

from inprocess._torch import tensors
from inprocess.memory._capture.records import Path

_BRANCHES = (dict, collections.OrderedDict)
_KEYS = frozenset({str, int})


class Leaves(NamedTuple):
    """The values in the objects' state, by path."""

    weights: dict[Path, Tensor]
    others: dict[Path, Any]


def flatten(path: Path, value: Any, large: Collection[type], found: Leaves) -> None:
    """Adds `value` to `found`. DTensors, and tensors of the types in `large`, are weights."""
    kind = type(value)
    if kind in _BRANCHES and value and _KEYS.issuperset(map(type, value)):
        for key, item in value.items():
            if type(item) in large:
                found.weights[*path, key] = item
            else:
                flatten((*path, key), item, large, found)
    elif kind is list and value and tensors.is_distributed(value[0]):
        for index, item in enumerate(value):
            flatten((*path, None, index), item, large, found)
    else:
        (found.weights if tensors.is_distributed(value) else found.others)[path] = value


def nest(leaves: dict[Path, Any]) -> Any:
    """The inverse of `flatten`."""
    if () in leaves:
        return leaves[()]
    branches: dict[Any, dict[Path, Any]] = collections.defaultdict(dict)
    for path, value in leaves.items():
        branches[path[0]][path[1:]] = value
    nested = {key: nest(branch) for key, branch in branches.items()}
    return [item for _, item in sorted(nested[None].items())] if None in nested else nested
