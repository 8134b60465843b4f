"""Keeps how a run has rewired a module's layers, as pruning and parametrizations do, and redoes it.

Each layer, parameter and buffer is known by the name that it had when it was first remembered.
"""

import functools
import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from inprocess._torch import modules, tensors
from inprocess.exception import RestartAbort
from inprocess.memory._capture import codec
from inprocess.memory._capture.graphs import Describer, Handle, Maker, Unkeepable
from inprocess.memory._capture.leaves import Leaves
from inprocess.memory._capture.records import Metadata

LAYERS = "(layers)"
_TABLES = "_parameters", "_buffers", "_modules"

_first_names = WeakIdKeyDictionary()
_first_wiring: weakref.WeakKeyDictionary[nn.Module, object] = weakref.WeakKeyDictionary()
"""These two last as long as a model that outlives its attempt."""


class Layers:
    """The layers of the given modules, as they were built and as they are."""

    def __init__(self, given: Mapping[str, nn.Module]) -> None:
        self._named: dict[str, Any] = {}
        for name, module in given.items():
            if module not in _first_wiring:
                _name_parts(name, module)
            layers = list(module.modules())
            tables = (table for each in layers for table in (each._parameters, each._buffers))
            parts = [*layers, *(t for table in tables for t in table.values() if t is not None)]
            self._named |= {_first_names[part]: part for part in parts if part in _first_names}
        self._layers = {n: part for n, part in self._named.items() if isinstance(part, nn.Module)}
        self._names = {id(part): name for name, part in self._named.items()}
        self._seen: dict[str, object] = {}
        self._rewired: dict[str, bool] = {}
        """For each such layer, whether it was so before the job's first commit."""
        self._is_early, self._redone = True, set[str]()
        self._described: set[int] = set()
        """The `id` of each tensor that a restore would make again."""

    def look(self) -> bool:
        """Returns whether any layer has been rewired since the last look."""
        changed = False
        for name, layer in self._layers.items():
            tables = _held(layer), [*layer._buffers], [*layer._modules.items()]
            if tables != self._seen.get(name):
                changed, self._seen[name] = True, tables
                if name in self._redone:
                    raise RestartAbort(
                        f"The layers of {name} were restored as the run had changed them, and have "
                        "now been changed again. Change them before remember()."
                    )
                if _wiring(layer) != _first_wiring.get(layer):
                    self._rewired.setdefault(name, self._is_early)
        return changed

    def can_make(self, tensor: object) -> bool:
        """Whether a restore would have it, wherever it is now."""
        return id(tensor) in self._described or id(tensor) in self._names

    def committed(self) -> None:
        self._is_early, self._redone = False, set()

    def add_to(self, found: Leaves) -> None:
        """A layer that cannot be described is left out, and the audit reports its new keys."""
        if not self._rewired:
            return
        held = {id(value): path for path, value in (found.weights | found.others).items()}
        self._described = set()
        for name, is_early in self._rewired.items():
            made: set[int] = set()
            describer = Describer(functools.partial(self._name, held, made), lambda address: None)
            layer = self._layers[name]
            parts = [vars(layer)[table] for table in (*_TABLES, "_non_persistent_buffers_set")]
            try:
                wiring = describer.describe([*parts, modules.reparametrizers(layer)], name)
            except (Handle, Unkeepable):
                continue
            found.others[LAYERS, name] = is_early, wiring
            self._described |= made - self._new_parameters(found) if is_early else made

    def redo(self, metadata: Metadata, device: torch.device) -> bool:
        """Returns whether there was anything to redo."""
        local_state, self._is_early = metadata.local_state or {}, not metadata.generation.step
        maker = Maker(functools.partial(self._find, {}, device))
        records = {str(path[1]): data for path, data in local_state.items() if path[0] == LAYERS}
        for name in (name for name in records if name in self._layers):
            self._rewired[name], wiring = codec.decode(records[name])
            try:
                *tables, unsaved, hooks = maker.make(wiring)
            except LookupError as error:
                raise RestartAbort(
                    f"The remembered state does not fit: the layers of {name} need {error}, which "
                    "is not there when remember() is called."
                ) from None
            modules.rewire(
                self._layers[name], dict(zip(_TABLES, tables, strict=True)), unsaved, hooks
            )
        self._redone = set()
        self.look()
        self._redone = {name for name in records if self._rewired.get(name)}
        return bool(records)

    def _new_parameters(self, found: Leaves) -> set[int]:
        """Made before the first commit, they are probably made in every attempt."""
        return set(map(id, found.weights.values())) - self._names.keys()

    def _name(self, held: Mapping[int, Any], made: set[int], value: Any) -> Any:
        """A new tensor of the `state_dict`'s is named by its form. Loading that fills it."""
        if id(value) in held and isinstance(value, Tensor):
            made.add(id(value))
        if name := self._names.get(id(value)):
            return name
        if id(value) not in made:
            return None
        if tensors.is_distributed(value):
            raise Handle
        return held[id(value)], value.shape, value.dtype, isinstance(value, nn.Parameter)

    def _find(self, blanks: dict[object, Tensor], device: torch.device, name: Any) -> Any:
        if isinstance(name, str):
            return self._named[name]
        path, shape, dtype, is_parameter = name
        if path not in blanks:
            blank = torch.zeros(shape, dtype=dtype, device=device)
            blanks[path] = nn.Parameter(blank, requires_grad=False) if is_parameter else blank
        return blanks[path]


def _name_parts(name: str, module: nn.Module) -> None:
    for prefix, layer in module.named_modules(prefix=name):
        _first_names.setdefault(layer, prefix)
        for key, tensor in [*layer._parameters.items(), *layer._buffers.items()]:
            if tensor is not None:
                _first_names.setdefault(tensor, f"{prefix}.{key}")
    for layer in module.modules():
        _first_wiring.setdefault(layer, _wiring(layer))


def _wiring(layer: nn.Module) -> object:
    children = [
        (key, None if child is None else _first_names.get(child))
        for key, child in layer._modules.items()
    ]
    return _held(layer), [*layer._buffers], children


def _held(layer: nn.Module) -> list[str]:
    return [key for key, parameter in layer._parameters.items() if parameter is not None]
