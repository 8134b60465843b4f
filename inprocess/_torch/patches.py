"""Hooks on other libraries' functions, which last for one wrapped call."""

import functools
import inspect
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
    """Hooks that `undo` removes. A function that is missing is reported to `failed`."""

    def __init__(self, failed: Callable[[str, Exception], None]) -> None:
        self._failed, self._pid = failed, os.getpid()
        self._applied: list[tuple[Any, str, Any, Any]] = []
        self._pending: dict[str, list[tuple[str, Hook]]] = {}
        _open.append(self)

    def add(self, owner: Any, name: str, hook: Hook) -> None:
        def wrapper(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
            if self not in _open or os.getpid() != self._pid:
                return wrapped(*args, **kwargs)
            return hook(wrapped, instance, args, kwargs)

        try:
            found = inspect.getattr_static(owner, name)
        except AttributeError as error:
            self._failed(getattr(owner, "__module__", None) or owner.__name__, error)
            return
        patch: Any
        if isinstance(found, property):
            patch = found.getter(lambda instance: wrapper(found.fget, instance, (instance,), {}))
        else:
            patch = wrapt.FunctionWrapper(found, wrapper)
        self._applied.append((owner, name, patch, vars(owner).get(name)))
        setattr(owner, name, patch)

    def add_on_import(self, module: str, method: str, hook: Hook) -> None:
        """Hooks `method`, which is "name" or "Class.name", now or when `module` is imported."""
        self._pending.setdefault(module, []).append((method, hook))
        if module in sys.modules:
            self.apply_pending(module, sys.modules[module])
        elif module not in _awaited:
            _awaited.add(module)
            wrapt.register_post_import_hook(functools.partial(_imported, module), module)

    def apply_pending(self, name: str, module: Any) -> None:
        for method, hook in self._pending.pop(name, ()):
            *owner, attribute = method.split(".")
            try:
                self.add(functools.reduce(getattr, owner, module), attribute, hook)
            except AttributeError as error:
                self._failed(name, error)

    def undo(self) -> None:
        """Removes the hooks. One that someone else has patched over stays, and does nothing."""
        _open.remove(self)
        while self._applied:
            owner, name, patch, original = self._applied.pop()
            if vars(owner).get(name) is patch:
                delattr(owner, name) if original is None else setattr(owner, name, original)


def _imported(name: str, module: Any) -> None:
    _awaited.discard(name)
    for patches in _open:
        patches.apply_pending(name, module)
