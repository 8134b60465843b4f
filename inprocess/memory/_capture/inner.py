"""The state of optimizers that a `state_dict` leaves out, or that loading it would change."""

from collections.abc import Iterable, Mapping
from typing import Any

import msgspec
import torch
from torch import Tensor

from inprocess._torch import optimizers, tensors
from inprocess.memory._capture import discovery
from inprocess.memory._capture.checksums import Checksums
from inprocess.memory._capture.leaves import Leaves
from inprocess.memory._capture.records import Path

ALIASES, PARAMETERS, ATTRIBUTES = "(aliases)", "(parameters)", "(attributes)"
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


class Attributes:
    """The numbers and tensors that optimizers and their wrappers hold outside any `state_dict`.

    Only those that change are kept, since the others may describe this rank or this world.
    """

    def __init__(self, holders: Mapping[str, Any]) -> None:
        self._holders = {
            name: holder
            for name, holder in holders.items()
            if not isinstance(holder, torch.nn.Module | dict | list | tuple)
            and not type(holder).__module__.startswith("torch.")
        }
        self._built: dict[Path, object] | None = None
        self._changed: set[Path] = set()

    def add_to(self, found: Leaves) -> None:
        if not self._holders:
            return
        values: dict[Path, Any] = {
            (ATTRIBUTES, name, key): value
            for name, holder in self._holders.items()
            for key, value in discovery.attributes(holder).items()
            if key not in ("defaults", "state", "param_groups") and _is_data(value)
        }
        if any(map(_tensors_in, values.values())):
            kept = {
                tensors.identity(t)[0]
                for t in _tensors_in([*found.weights.values(), *found.others.values()])
            }
            values = {path: value for path, value in values.items() if not _lies_in(value, kept)}
        marks = {path: _mark(value) for path, value in values.items() if path not in self._changed}
        self._built = marks if self._built is None else self._built
        self._changed |= {path for path, mark in marks.items() if self._built.get(path) != mark}
        found.others.update({path: v for path, v in values.items() if path in self._changed})

    def load(self, state: Mapping[str, Mapping[str, Any]]) -> None:
        for name in state.keys() & self._holders.keys():
            for key, value in state[name].items():
                self._changed.add((ATTRIBUTES, name, key))
                _assign(self._holders[name], key, value)


def _items(value: Any) -> list[Any]:
    return [*value.values()] if isinstance(value, dict) else value


def _is_data(value: Any) -> bool:
    if type(value) in (list, tuple, dict):
        keys = value if type(value) is dict else ()
        return all(type(key) in (str, int) for key in keys) and all(map(_is_data, _items(value)))
    plain = type(value) in tensors.PLAIN and tensors.is_dense(value)
    return plain or value is None or type(value) in (bool, int, float)


def _tensors_in(value: Any) -> list[Tensor]:
    if type(value) in (list, tuple, dict):
        return [tensor for item in _items(value) for tensor in _tensors_in(item)]
    return [value] if tensors.is_dense(value) else []


def _lies_in(value: Any, storages: set[int]) -> bool:
    held = _tensors_in(value)
    return bool(held) and all(tensors.identity(tensor)[0] in storages for tensor in held)


def _mark(value: Any) -> object:
    held = _tensors_in(value)
    return Checksums(map(tensors.local, held)).take() if held else repr(value)


def _assign(holder: Any, key: str, value: Any) -> None:
    """In place where it can be, since something else may hold the same tensors."""
    now, then = _tensors_in(getattr(holder, key, None)), _tensors_in(value)
    if not now or [(t.shape, t.dtype) for t in now] != [(t.shape, t.dtype) for t in then]:
        setattr(holder, key, value)
        return
    for tensor, remembered in zip(now, then, strict=True):
        tensor.detach().copy_(remembered)
