"""Hooks on other libraries' functions, which last for one wrapped call."""

import functools
import os
import sys
from collections.abc import Callable
from typing import Any

import wrapt

Hook = Callable[[Any, Any, Any, Any], Any]
"""Takes the function, its instance, its arguments and its keywords."""

_awaited: set[str] = set()
_open: list["Patches"] = []


class Patches:
    def __init__(self, failed: Callable[[str, Exception], None]) -> None:
        self._failed, self._pid = failed, os.getpid()
        self._originals: list[tuple[Any, str, Any]] = []
        self._pending: dict[str, list[tuple[str, Hook]]] = {}
        _open.append(self)

    def add(self, owner: Any, name: str, hook: Hook) -> None:
        def wrapper(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
            if self not in _open or os.getpid() != self._pid:
                return wrapped(*args, **kwargs)
            return hook(wrapped, instance, args, kwargs)

        original = vars(owner)[name]
        self._originals.append((owner, name, original))
        setattr(owner, name, wrapt.FunctionWrapper(original, wrapper))

    def add_on_import(self, module: str, method: str, hook: Hook) -> None:
        """`method` is "Class.name". The function may be the first to import `module`."""
        self._pending.setdefault(module, []).append((method, hook))
        if module in sys.modules:
            self._apply(module, sys.modules[module])
        elif module not in _awaited:
            _awaited.add(module)
            wrapt.register_post_import_hook(functools.partial(_imported, module), module)

    def undo(self) -> None:
        _open.remove(self)
        while self._originals:
            setattr(*self._originals.pop())

    def _apply(self, name: str, module: Any) -> None:
        for method, hook in self._pending.pop(name, ()):
            owner, _, attribute = method.partition(".")
            try:
                self.add(getattr(module, owner), attribute, hook)
            except (AttributeError, KeyError) as error:
                self._failed(name, error)


def _imported(name: str, module: Any) -> None:
    _awaited.discard(name)
    for patches in _open:
        patches._apply(name, module)
