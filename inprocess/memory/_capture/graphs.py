"""Turns what a run has made into plain data, and makes it again, without running its code.

A value that is no leaf of the codec's becomes a tuple that starts with a tag. What exists anyway
when the state is restored is not described, but named.
"""

import array
import collections
import contextlib
import decimal
import enum
import fractions
import importlib
import pathlib
import random
import sys
import types
import zlib
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from inprocess._torch import generators, tensors
from inprocess.memory._capture import codec, reach

SCALARS = frozenset({type(None), bool, int, float, str, bytes, torch.dtype, torch.Size})
SEQUENCES = list, set, collections.deque
_AS_TEXT: dict[str, Any] = {
    kind.__name__: kind
    for kind in (complex, decimal.Decimal, fractions.Fraction, pathlib.PosixPath)
}
_CONTAINERS: dict[str, Any] = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
_MAPPINGS = dict, collections.OrderedDict, collections.Counter, collections.defaultdict
_SMALLEST_ADDRESS, _DEEPEST = 1 << 20, 32


class Handle(Exception):
    """The value holds something that only the code that made it can make again."""


class Unkeepable(Exception):
    """The value holds numbers that cannot be kept. Its arguments are why, and what holds them."""


class Describer:
    """Describes values. `name_of` names what needs no description, or raises `Handle`."""

    def __init__(self, name_of: Callable[[Any], Any], name_at: Callable[[int], Any]) -> None:
        """`name_at` does the same for an `id`, by which a cache may know an object."""
        self._name_of, self._name_at = name_of, name_at
        self._numbers: dict[int, tuple[int, Any]] = {}
        self._open: set[int] = set()
        self._next = 0

    def describe(self, value: Any, place: str) -> Any:
        """What several places share is made once, so each `place` numbers its own."""
        self._next, self._open = zlib.crc32(place.encode()) << 24, set()
        return self._value(value)

    def contents(self, value: Any, place: str) -> Any:
        """Describes it even if it has a name."""
        self._next, self._open = zlib.crc32(place.encode()) << 24, set()
        return self._contents(value)

    def _value(self, value: Any) -> Any:
        kind = type(value)
        if kind is int and value > _SMALLEST_ADDRESS and (name := self._name_at(value)):
            return "id", name
        if kind in SCALARS:
            return value
        if name := self._name_of(value):
            return "named", name
        if id(value) in self._open or len(self._open) > _DEEPEST:
            raise Handle
        self._open.add(id(value))
        self._next += 1
        number, _ = self._numbers.setdefault(id(value), (self._next, value))
        contents = self._contents(value)
        self._open.remove(id(value))
        return "new", number, contents

    def _each(self, values: Iterable[Any]) -> list[Any]:
        found = list(values)
        return found if {float, str}.issuperset(map(type, found)) else [*map(self._value, found)]

    def _contents(self, value: Any) -> tuple[Any, ...]:
        kind = type(value)
        if kind in _CONTAINERS.values():
            return "items", kind.__name__, self._each(value)
        if kind is collections.deque:
            return "deque", self._each(value), value.maxlen
        if kind in _MAPPINGS:
            factory = self._value(getattr(value, "default_factory", None))
            return "mapping", kind.__name__, factory, self._each(value), self._each(value.values())
        if isinstance(value, Tensor):
            return _tensor(value)
        if generator := generators.adapt(value):
            bits = getattr(value, "bit_generator", value)
            return "generator", _class_name(kind), _class_name(type(bits)), generator.state_dict()
        if kind is bytearray or kind is array.array:
            return "bytes", getattr(value, "typecode", ""), bytes(value)
        if is_array(value):
            return _array(value)
        if kind in _AS_TEXT.values():
            return "text", kind.__name__, str(value)
        return self._object(value)

    def _object(self, value: Any) -> tuple[Any, ...]:
        kind = type(value)
        if isinstance(value, enum.Enum):
            return "member", _class_name(kind), value.name
        if any(value is factory for factory in (list, dict, set, int, float)) or _is_kernel(value):
            return "function", value.__name__
        if isinstance(value, tuple) and hasattr(kind, "_fields") and reach.is_open(kind):
            return "record", _class_name(kind), self._each(value)
        if not _is_plain(kind):
            raise Handle
        fields = reach.attributes(value)
        return "object", _class_name(kind), list(fields), self._each(fields.values())


class Maker:
    """Makes what a `Describer` described. `named` raises `LookupError` for what is not there."""

    def __init__(self, named: Callable[[Any], Any], like: Iterable[Tensor] = ()) -> None:
        """A DTensor is put on the mesh of one of the weights in `like`."""
        self._named, self._like = named, like
        self._made: dict[int, Any] = {}

    def make(self, described: Any) -> Any:
        if type(described) is not tuple:
            return described
        tag, *rest = described
        return getattr(self, f"_make_{tag}")(*rest)

    def _each(self, described: list[Any]) -> list[Any]:
        return [*map(self.make, described)]

    def _make_id(self, name: Any) -> int:
        return id(self._named(name))

    def _make_named(self, name: Any) -> Any:
        return self._named(name)

    def _make_new(self, number: int, contents: Any) -> Any:
        if number not in self._made:
            self._made[number] = self.make(contents)
        return self._made[number]

    def _make_items(self, kind: str, items: list[Any]) -> Any:
        return _CONTAINERS[kind](self._each(items))

    def _make_deque(self, items: list[Any], longest: int | None) -> Any:
        return collections.deque(self._each(items), longest)

    def _make_mapping(self, kind: str, factory: Any, keys: list[Any], values: list[Any]) -> Any:
        made: Any = next(each for each in _MAPPINGS if each.__name__ == kind)()
        if kind == "defaultdict":
            made.default_factory = self.make(factory)
        return refill(made, dict(zip(self._each(keys), self._each(values), strict=True)))

    def _make_tensor(self, values: Tensor, is_parameter: bool, learns: bool) -> Tensor:
        return nn.Parameter(values, learns) if is_parameter else values.requires_grad_(learns)

    def _make_shard(self, block: Tensor, axes: Any, shape: Any, dims: Any) -> Tensor:
        return tensors.on_mesh(block, self._like, axes, shape, dims)

    def _make_generator(self, kind: str, bits: str, state: Any) -> Any:
        found = _find_class(kind)
        if not issubclass(found, torch.Generator | random.Random) and "numpy" not in kind:
            raise LookupError(kind)
        made = found() if bits == kind else found(_find_class(bits, within="numpy.random")())
        return refill(made, state)

    def _make_bytes(self, code: str, data: bytes) -> Any:
        return array.array(code, data) if code else bytearray(data)

    def _make_array(self, values: Any) -> Any:
        return values

    def _make_text(self, kind: str, text: str) -> Any:
        return _AS_TEXT[kind](text)

    def _make_member(self, kind: str, name: str) -> Any:
        return _find_class(kind).__members__[name]

    def _make_function(self, name: str) -> Any:
        factories = {kind.__name__: kind for kind in (list, dict, set, int, float)}
        return factories.get(name) or vars(nn.functional)[name]

    def _make_record(self, kind: str, items: list[Any]) -> Any:
        return tuple.__new__(_find_class(kind), self._each(items))

    def _make_object(self, kind: str, names: list[str], values: list[Any]) -> Any:
        if not _is_plain(found := _find_class(kind)):
            raise LookupError(kind)
        made = found.__new__(found)
        for name, value in zip(names, self._each(values), strict=True):
            reach.assign(made, name, value)
        return made


def refill(thing: Any, values: Any) -> Any:
    """Gives a container, a tensor, an array or a generator other contents, in place."""
    if isinstance(thing, Tensor):
        block, values = tensors.local(thing), tensors.local(values)
        if (block.shape, block.dtype) == (values.shape, values.dtype):
            block.copy_(values)
        else:
            thing.data = values
    elif generator := generators.adapt(thing):
        generator.load_state_dict(values)
    elif isinstance(thing, dict):
        thing.clear()
        for key, value in values.items():
            thing[key] = value
    elif isinstance(thing, set | collections.deque):
        thing.clear()
        thing.update(values) if isinstance(thing, set) else thing.extend(values)
    else:
        thing[... if is_array(thing) else slice(None)] = values
    return thing


def is_array(value: Any) -> bool:
    numpy = sys.modules.get("numpy")
    return bool(numpy and (type(value) is numpy.ndarray or isinstance(value, numpy.generic)))


def _tensor(value: Tensor) -> tuple[Any, ...]:
    block = tensors.block(value)
    try:
        codec.check_dense(block)
    except TypeError as error:
        raise Unkeepable(str(error), value) from None
    if tensors.is_managed(value) or tensors.is_freed(block):
        raise Handle
    if not tensors.is_distributed(value):
        learns = value.requires_grad and value.is_leaf
        return "tensor", value.detach(), isinstance(value, nn.Parameter), learns
    if (layout := tensors.layout_of(value)) is None:
        raise Handle
    return "shard", block.detach(), *layout


def _array(value: Any) -> tuple[Any, ...]:
    if value.dtype.kind not in "biufc":
        raise Unkeepable(f"holds an array of {value.dtype}", value)
    return "array", value


def _is_kernel(value: Any) -> bool:
    return callable(value) and vars(nn.functional).get(getattr(value, "__name__", "")) is value


def _is_plain(kind: Any) -> bool:
    """Whether its attributes are all that an instance is."""
    if kind is types.SimpleNamespace:
        return True
    return kind.__new__ is object.__new__ and not hasattr(kind, "__del__") and reach.is_open(kind)


def _class_name(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def _find_class(name: str, within: str = "") -> Any:
    """Of a function's own classes, which each attempt makes anew, the newest."""
    module, _, path = name.partition(":")
    found: Any = None
    with contextlib.suppress(ImportError):  # The run may have imported it late.
        found = importlib.import_module(module)
    for part in path.split("."):
        found = getattr(found, part, None)
    if not isinstance(found, type):
        found = next((kind for kind in reversed(_classes()) if _class_name(kind) == name), None)
    if found is None or not module.startswith(within):
        raise LookupError(f"the class {path}")
    return found


def _classes() -> list[type]:
    found: list[type] = [object]
    seen: set[int] = set()
    for kind in found:
        below: list[type] = type.__subclasses__(kind)
        new = [each for each in below if id(each) not in seen]
        seen.update(map(id, new))
        found += new
    return found
