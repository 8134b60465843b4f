"""Finds what keeps an object alive, in words that point to a line of the user's code.

The search runs forward from the globals and the stacks. Running backward with `gc.get_referrers`
was rejected: it does not see frozen objects, and a script's globals are frozen.
"""

import gc
import os
import sys
import threading
from collections.abc import Iterable, Iterator
from types import FrameType, FunctionType, MethodType, ModuleType
from typing import NamedTuple

from inprocess._diagnostics.origin import is_library, is_ours
from inprocess._diagnostics.remedies import line_that_frees
from inprocess._os import introspection


class Holder(NamedTuple):
    """A variable that keeps objects alive."""

    place: str
    held: int
    """The id of the nearest of them."""
    remedy: str | None
    """What frees it, if the user can do anything."""


class _Root(NamedTuple):
    name: str
    value: object
    place: str
    is_users: bool
    thread: str | None = None


def find(wanted: Iterable[int]) -> list[Holder]:
    """The holders of these ids, the user's first. Some ids may have no holder."""
    missing, found = set(wanted), []
    modules = [module for module in list(sys.modules.values()) if _is_module(module)]
    # Going through these would blame a global for all that its class's module holds.
    seen = {id(sys.modules), *map(id, modules), *(id(_names(module)) for module in modules)}
    for root in _roots(modules):
        if not missing:
            break
        if chain := _reach(root.value, missing, seen):
            found.append(Holder(root.place, id(chain[-1]), _remedy(root, chain)))
    return found


def _reach(root: object, missing: set[int], seen: set[int]) -> list[object]:
    """Strikes out all that `root` holds. Returns the references that lead to the nearest."""
    levels: list[list[object]] = []
    chain: list[object] = []
    level = [root]
    while level and missing:
        fresh = {id(item): item for item in level if id(item) not in seen}
        seen.update(fresh)
        if held := missing.intersection(fresh):
            missing.difference_update(held)
            chain = chain or _trace_back(fresh[min(held)], levels)
        levels.append([item for item in fresh.values() if _leads_on(type(item))])
        level = gc.get_referents(*levels[-1])
    return chain


def _trace_back(held: object, levels: list[list[object]]) -> list[object]:
    chain = [held]
    for level in reversed(levels):
        owners = (item for item in level if id(chain[0]) in map(id, gc.get_referents(item)))
        chain.insert(0, next(owners, None))  # Another thread may have let go meanwhile.
    return chain


def _remedy(root: _Root, chain: list[object]) -> str | None:
    """Of a library's own state, only a cache is safe to clear."""
    threads = (item for item in chain if issubclass(type(item), threading.Thread))
    if thread := root.thread or next((t.name for t in threads if t.is_alive()), None):  # type: ignore[attr-defined]
        return None if thread.startswith("inprocess") else f"end the thread {thread!r}"
    line = line_that_frees(root.name, chain)
    if root.is_users or ("cache" in line.lower() and line.endswith("clear()")):
        return f"run `{line}`"
    for item in chain:
        function = item.__func__ if type(item) is MethodType else item
        if type(function) is FunctionType and not is_library(function.__code__.co_filename):
            code = function.__code__
            where = f"{os.path.basename(code.co_filename)}, line {code.co_firstlineno}"
            return f"remove the callback `{code.co_name}` ({where})"
    return None


def _leads_on(kind: type) -> bool:
    """Through the wrapper's own parts, any hooked function would seem to hold the user's."""
    return kind is not FrameType and not str(kind.__module__).startswith("inprocess._")


def _roots(modules: list[ModuleType]) -> Iterator[_Root]:
    """The user's come first, since those are the ones that the user can change."""
    files = [(str(_names(module).get("__file__") or ""), _names(module)) for module in modules]
    for file, names in files:
        if names.get("__name__") == "__main__" or (file and not is_library(file)):
            place = os.path.basename(file) or "__main__"
            for name, value in _globals(names):
                yield _Root(name, value, f"the global `{name}` in {place}", is_users=True)
    yield from _locals()
    for file, names in files:
        for name, value in () if is_ours(file) else _globals(names):
            name = f"{names.get('__name__')}.{name}"
            yield _Root(name, value, f"the global `{name}`", is_users=False)


def _globals(names: dict[str, object]) -> list[tuple[str, object]]:
    hidden = "__builtins__", "__loader__", "__spec__"
    return [(name, value) for name, value in list(names.items()) if name not in hidden]


def _locals() -> Iterator[_Root]:
    """Outermost first: inner frames mostly hold what was passed to them."""
    mine = threading.get_ident(), threading.main_thread().ident
    others = {t.ident: t.name for t in threading.enumerate() if t.ident not in mine}
    for thread, innermost in introspection.innermost_frames().items():
        for frame in reversed(introspection.callers(innermost)):
            code = frame.f_code
            if not is_library(code.co_filename) and code.co_name != "<module>":
                function = f"{code.co_name}() in {os.path.basename(code.co_filename)}"
                for name, value in introspection.variables(frame).items():
                    place = f"the variable `{name}` of {function}"
                    yield _Root(name, value, place, True, others.get(thread))


def _is_module(item: object) -> bool:
    return issubclass(type(item), ModuleType)


def _names(module: ModuleType) -> dict[str, object]:
    """Asking a lazy module for an attribute would load it."""
    names: dict[str, object] = object.__getattribute__(module, "__dict__")
    return names
