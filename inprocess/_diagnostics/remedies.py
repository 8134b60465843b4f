"""Words the line of Python that would break a chain of references."""

import collections
import contextlib
import functools
import types
from collections.abc import Sequence
from typing import Any

from inprocess._os import introspection

_CACHE = type(functools.cache(int))
_CONTAINERS = dict, list, set, collections.deque
_FIELDS: dict[type, tuple[str, ...]] = {
    types.FunctionType: ("__closure__", "__defaults__", "__kwdefaults__"),
    types.MethodType: ("__self__",),
    types.CellType: ("cell_contents",),
    functools.partial: ("args", "keywords"),
}


def line_that_frees(name: str, chain: Sequence[object]) -> str:
    """`chain` leads from the variable `name` to what is held.

    What is older than the wrapped call is kept, since the program counts on it, and only loses the
    attribute that leads on.
    """
    later, young = set(map(id, chain[1:])), introspection.unfrozen()
    owner, line = chain[0], f"{name} = None"
    while owner is not chain[-1]:
        if type(owner) is _CACHE:
            return f"{name}.cache_clear()"
        if issubclass(type(owner), _CONTAINERS):
            return f"{name}.clear()"
        if id(owner) in young and not issubclass(type(owner), type | tuple):
            break
        steps = [(step, member) for step, member in _members(owner) if id(member) in later]
        if not steps:
            break
        step, owner = steps[0]
        later.remove(id(owner))
        name += step
        line = line if step.startswith("[") else f"{name} = None"
    return line


def _members(owner: Any) -> list[tuple[str, object]]:
    """No code of the owner's is run."""
    if issubclass(kind := type(owner), tuple):
        return [(f"[{number}]", item) for number, item in enumerate(tuple.__iter__(owner))]
    found = {field: getattr(owner, field) for field in _FIELDS.get(kind, ())}
    with contextlib.suppress(AttributeError):
        found |= object.__getattribute__(owner, "__dict__")
    for base in kind.__mro__ if kind not in _FIELDS else ():
        for key, slot in vars(base).items() if "__slots__" in vars(base) else ():
            with contextlib.suppress(AttributeError):
                found |= (
                    {key: slot.__get__(owner)} if type(slot) is types.MemberDescriptorType else {}
                )
    return [(f".{key}", member) for key, member in found.items()]
