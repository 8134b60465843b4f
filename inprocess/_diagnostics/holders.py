"""Finds what keeps an object alive, in words that point to a line of the user's code.

The search runs forward from the globals and the stacks. Running backward with `gc.get_referrers`
was rejected: it does not see frozen objects, and a script's globals are frozen.
"""

import gc
import os
import sys
from collections.abc import Iterable, Iterator
from types import FrameType, ModuleType

from inprocess._diagnostics.origin import is_library, is_ours
from inprocess._os import introspection

_Root = tuple[str, object]


def find(wanted: Iterable[int]) -> dict[str, list[int]]:
    """Gives each holder the ids that it keeps alive, nearest first. Some may have no holder."""
    missing, found = set(wanted), {}
    modules = [module for module in list(sys.modules.values()) if _is_module(module)]
    # Going through these would blame a global for all that its class's module holds.
    seen = {id(sys.modules), *map(id, modules), *(id(_names(module)) for module in modules)}
    for holder, root in _roots(modules):
        if not missing:
            break
        if held := _reach(root, missing, seen):
            found[holder] = held
    return found


def _reach(root: object, missing: set[int], seen: set[int]) -> list[int]:
    held: list[int] = []
    level = [root]
    while level and missing:
        fresh = {id(item): item for item in level if id(item) not in seen}
        seen.update(fresh)
        held += missing.intersection(fresh)
        missing.difference_update(held)
        level = gc.get_referents(*(v for v in fresh.values() if _leads_on(type(v))))
    return held


def _leads_on(kind: type) -> bool:
    """Through the wrapper's own parts, any hooked function would seem to hold the user's."""
    return kind is not FrameType and not str(kind.__module__).startswith("inprocess._")


def _roots(modules: list[ModuleType]) -> Iterator[_Root]:
    """The user's come first, since those are the ones that the user can change."""
    files = [(str(_names(module).get("__file__") or ""), _names(module)) for module in modules]
    for file, names in files:
        if names.get("__name__") == "__main__" or (file and not is_library(file)):
            yield from _globals(names, os.path.basename(file) or "__main__")
    yield from _locals()
    for file, names in files:
        if not is_ours(file):
            yield from _globals(names, str(names.get("__name__")))


def _globals(names: dict[str, object], place: str) -> Iterator[_Root]:
    for name, value in list(names.items()):
        if name not in ("__builtins__", "__loader__", "__spec__"):
            yield f"the global `{name}` in {place}", value


def _locals() -> Iterator[_Root]:
    """Outermost first: inner frames mostly hold what was passed to them."""
    for innermost in introspection.innermost_frames().values():
        for frame in reversed(introspection.callers(innermost)):
            code = frame.f_code
            if not is_library(code.co_filename) and code.co_name != "<module>":
                place = f"{code.co_name}() in {os.path.basename(code.co_filename)}"
                for name, value in introspection.variables(frame).items():
                    yield f"the variable `{name}` of {place}", value


def _is_module(item: object) -> bool:
    return issubclass(type(item), ModuleType)


def _names(module: ModuleType) -> dict[str, object]:
    """Asking a lazy module for an attribute would load it."""
    names: dict[str, object] = object.__getattribute__(module, "__dict__")
    return names
