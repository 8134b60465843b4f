"""The state of optimizers that a `state_dict` leaves out, or that loading it would change."""

from collections.abc import Iterable, Mapping
from typing import Any

import msgspec
from torch import Tensor

from inprocess._torch import optimizers, tensors
from inprocess.memory._capture.leaves import Leaves
from inprocess.memory._capture.records import Path

ALIASES, PARAMETERS = "(aliases)", "(parameters)"
_Pairs = list[tuple[Path, Path]]


def merge_aliases(found: Leaves, inner: Iterable[object], wrappers: Iterable[object]) -> None:
    """Keeps a tensor once, as a wrapper's weight, if an inner optimizer holds it too."""
    theirs = {tensors.identity(t): path for path, t in _tensors(found, set(wrappers)).items()}
    pairs = []
    for path, tensor in _tensors(found, set(inner)).items() if theirs else ():
        if outer := theirs.get(tensors.identity(tensor)):
            found.others.pop(outer, None)
            found.weights[outer] = found.weights.pop(path, tensor)
            found.others.pop(path, None)
            pairs.append((path, outer))
    found.others[ALIASES,] = msgspec.msgpack.encode(pairs)


def aliases(packed: Any) -> dict[Path, Path]:
    """For each tensor that `merge_aliases` took from an inner optimizer, where it is kept."""
    return dict(msgspec.msgpack.decode(packed, type=_Pairs)) if packed else {}


def name_parameters(found: Leaves, every: Mapping[str, Any]) -> dict[int, Path]:
    """The path of each tensor, by its `id`. Adds the parameters that only an optimizer holds."""
    paths = {id(weight): path for path, weight in found.weights.items()}
    loose: dict[Path, Tensor] = {
        (PARAMETERS, name, number): parameter
        for name, optimizer in every.items()
        for number, parameter in enumerate(optimizers.parameters(optimizer))
        if id(parameter) not in paths
    }
    kept = {tensors.identity(t): path for path, t in _tensors(found).items()} if loose else {}
    for path, parameter in loose.items():
        paths[id(parameter)] = path = kept.setdefault(tensors.identity(parameter), path)
        found.others.pop(path, None)
        found.weights.setdefault(path, parameter)
    return paths


def _tensors(found: Leaves, names: set[object] | None = None) -> dict[Path, Tensor]:
    return {
        path: value
        for path, value in (found.weights | found.others).items()
        if (names is None or path[0] in names) and tensors.is_dense(value)
    }
