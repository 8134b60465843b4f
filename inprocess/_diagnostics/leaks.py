"""Notices groups and modules that outlive their attempt, and says what holds them."""

import gc
import itertools
import logging
import sys
import weakref
from collections.abc import Callable, Iterable

import torch.distributed as dist
from torch import fx, nn

from inprocess._diagnostics import holders

_log = logging.getLogger("inprocess")
_MOST_HOLDERS = 3


def held(groups: list[dist.ProcessGroup]) -> list[dist.ProcessGroup]:
    """Those that more than the list holds. Weak references would not tell: the rest die late."""
    control = [object()]
    alone, *counts = (sys.getrefcount(item) for item in itertools.chain(control, groups))
    return [group for group, count in zip(groups, counts, strict=True) if count > alone]


class Leaks:
    """Make it once the call's start is frozen: then `gc` lists little but what attempts made."""

    def __init__(self) -> None:
        self._groups: list[weakref.ref[dist.ProcessGroup]] = []
        self._known: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()
        self._known.update({id(module): module for module in _modules()})
        self._told: set[str] = set()

    def watch(self, groups: list[dist.ProcessGroup]) -> None:
        self._groups = list(map(weakref.ref, groups))

    def any_group(self) -> bool:
        return any(ref() is not None for ref in self._groups)

    def check(self, settle: Callable[[], None]) -> None:
        """`settle` frees all that can be freed. That is slow, and is left out if nothing is."""
        if not self._suspects():
            return
        settle()
        if not (names := self._suspects()):
            return
        found = holders.find(names)
        lines = [f"a {names[ids[0]]} is still referenced by {by}" for by, ids in found.items()]
        lines = lines or [f"a {next(iter(names.values()))} is still referenced from C++"]
        self._told.update(names.values())
        self.warn("; ".join(lines[:_MOST_HOLDERS]))

    def warn(self, problem: str) -> None:
        if problem not in self._told:
            self._told.add(problem)
            _log.warning("inprocess: after the restart, %s. Its memory is not freed.", problem)

    def _suspects(self) -> dict[int, str]:
        modules = [module for module in _modules() if id(module) not in self._known]
        groups = [group for ref in self._groups if (group := ref()) is not None]
        names = {id(item): type(item).__name__ for item in [*filter(_weighs, modules), *groups]}
        return {key: name for key, name in names.items() if name not in self._told}


def _modules() -> Iterable[nn.Module]:
    """Graphs are left out: compiled code is kept on purpose."""
    objects = gc.get_objects()
    kinds = {
        kind
        for kind in set(map(type, objects))
        if issubclass(kind, nn.Module) and not issubclass(kind, fx.GraphModule)
    }
    return [item for item in objects if type(item) in kinds] if kinds else []


def _weighs(module: nn.Module) -> bool:
    """Libraries keep empty modules as constants, and an interrupt can leave one half-made."""
    try:
        return next(nn.Module.parameters(module), None) is not None
    except Exception:
        return False
