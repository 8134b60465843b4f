"""Applies the patches in `patch_table.py`, and reports those that do not fit their library."""

import dis
import functools
import importlib
import inspect
import logging
import os
import sys
from collections.abc import Callable
from pathlib import Path
from types import CellType, ModuleType, SimpleNamespace
from typing import Any, TypeVar

import torch
import wrapt

from inprocess import _text
from inprocess._torch.patch_table import Patch
from inprocess.exception import InternalError, RestartAbort

F = TypeVar("F", bound=Callable[..., Any])
Hook = Callable[[Any, Any, Any, Any], Any]
"""Takes the function, its instance, its arguments and its keywords."""

misfits: dict[Patch, str] = {}
"""What is wrong with each patch that has not fitted in this process."""

_awaited: set[str] = set()
_open: list["Patches"] = []


def uncompiled(function: F) -> F:
    """Keeps `torch.compile` from tracing a call of it, as `disable` would after a long import."""
    frames: Any = vars(torch._C._dynamo)["eval_frame"]
    skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)
    frames.set_code_exec_strategy(function.__code__, skip)
    return function


class Patches:
    """Hooks that `undo` removes. Each is applied now, or when its module is imported."""

    def __init__(self) -> None:
        self._pid = os.getpid()
        self._applied: list[tuple[Any, str, Any, Any]] = []
        self._pending: dict[str, list[Callable[[ModuleType], object]]] = {}
        _open.append(self)

    def add(self, patch: Patch, /, **hooks: Hook) -> None:
        """Puts each hook on the targets that its keyword names."""
        for name, hook in [*hooks.items(), *[("reads", None)] * ("reads" in patch.targets)]:
            for target in patch.targets[name]:
                self._on_import(patch, target, functools.partial(self._apply, patch, target, hook))

    def mark(self, patch: Patch, mark: Callable[[ModuleType], object]) -> None:
        """Calls `mark` with each module that the patch reads."""
        for target in patch.targets["reads"]:
            self._on_import(patch, target, mark)

    def undo(self) -> None:
        """Removes the hooks. One that someone else has patched over stays, and does nothing."""
        _open.remove(self)
        while self._applied:
            owner, name, hooked, original = self._applied.pop()
            if _own(owner, name) is hooked:
                delattr(owner, name) if original is None else setattr(owner, name, original)

    def _on_import(self, patch: Patch, target: str, act: Callable[[ModuleType], object]) -> None:
        if (module := target.partition(":")[0]) in sys.modules:
            act(sys.modules[module])
        elif module.startswith("torch.") and not _is_in_torch(module):
            report(patch, ModuleNotFoundError(module), module)
        else:
            self._pending.setdefault(module, []).append(act)
            if module not in _awaited:
                _awaited.add(module)
                wrapt.register_post_import_hook(functools.partial(_imported, module), module)

    def _apply(self, patch: Patch, target: str, hook: Hook | None, module: ModuleType) -> None:
        @uncompiled
        def wrapper(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
            if not hook or self not in _open or os.getpid() != self._pid:
                return wrapped(*args, **kwargs)
            try:
                return hook(wrapped, instance, args, kwargs)
            except (AttributeError, LookupError, TypeError, ValueError) as error:
                if _is_wrong_assumption(error):
                    raise InternalError(_describe(patch, error, target)) from error
                raise

        try:
            owner, name, found = _find(target, module)
        except AttributeError as error:
            if not target.endswith("?"):
                report(patch, error, target)
            return
        if not hook:
            return
        hooked: Any
        if isinstance(found, property):
            hooked = found.getter(lambda instance: wrapper(found.fget, instance, (instance,), {}))
        else:
            hooked = wrapt.FunctionWrapper(found, wrapper)
        self._applied.append((owner, name, hooked, _own(owner, name)))
        setattr(owner, name, hooked)


def report(patch: Patch, error: Exception, target: str = "torch") -> None:
    """Says once that a patch does not fit, or raises if its feature cannot do without it."""
    text = _describe(patch, error, target)
    if patch.need == "feature":
        raise RestartAbort(text)
    if patch not in misfits:
        misfits[patch] = text
        logging.getLogger("inprocess").warning("inprocess: %s", text)


def check(patch: Patch, libraries: Callable[[str], bool]) -> str:
    """Imports its targets in these `libraries`, and returns what is wrong, if anything."""
    for target in (target for targets in patch.targets.values() for target in targets):
        if libraries(_library(target)) and not target.endswith("?"):
            try:
                module = importlib.import_module(target.partition(":")[0])
                if not target.endswith(":"):
                    _find(target, module)
            except Exception as error:
                return _describe(patch, error, target)
    return misfits.get(patch, "")


def _find(target: str, module: ModuleType) -> tuple[Any, str, Any]:
    *path, name = target.partition(":")[2].rstrip("?").split(".")
    owner = functools.reduce(getattr, path, module)
    if name.startswith("<"):
        cells = dict(zip(owner.__code__.co_freevars, owner.__closure__ or (), strict=True))
        cell = getattr(SimpleNamespace(**cells), name.strip("<>"))
        return cell, "cell_contents", cell.cell_contents
    return owner, name, inspect.getattr_static(owner, name)


def _own(owner: Any, name: str) -> Any:
    """`None` for an attribute that is inherited."""
    return owner.cell_contents if isinstance(owner, CellType) else vars(owner).get(name)


def _describe(patch: Patch, error: Exception, target: str) -> str:
    library = _library(target)
    version = getattr(sys.modules.get(library), "__version__", "of this version")
    return (
        f"{library} {version} does not fit the patch by which inprocess {patch.purpose} "
        f"({_text.exception(error)}). Without it, {patch.loss}."
    )


def _library(target: str) -> str:
    return target.partition(":")[0].partition(".")[0]


def _is_in_torch(module: str) -> bool:
    """One that has moved would be awaited for ever."""
    path = Path(torch.__file__).parents[1].joinpath(*module.split("."))
    return path.with_suffix(".py").exists() or path.is_dir()


def _is_wrong_assumption(error: Exception) -> bool:
    """Whether a hook itself failed to take a value apart.

    What it calls or raises does not count.
    """
    last: Any = error.__traceback__
    while last.tb_next:
        last = last.tb_next
    is_ours = str(last.tb_frame.f_globals.get("__name__")).startswith("inprocess.")
    steps = [i for i in dis.get_instructions(last.tb_frame.f_code) if i.offset <= last.tb_lasti]
    return is_ours and not any(word in steps[-1].opname for word in ("CALL", "RAISE"))


def _imported(name: str, module: ModuleType) -> None:
    _awaited.discard(name)
    for patches in list(_open):
        for act in patches._pending.pop(name, ()):
            act(module)
