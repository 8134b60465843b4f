"""Undoes what one run of a script has left, which a new process would not have."""

import atexit
import contextlib
import inspect
import itertools
import logging
import multiprocessing
import os
import sys
import types
from typing import Any

import torch

from inprocess._diagnostics.origin import is_ours
from inprocess._os import introspection
from inprocess._script.script import Script
from inprocess._torch.patches import Patches

_DEFINITIONS = types.ModuleType, types.FunctionType, types.BuiltinFunctionType, type


class Runs:
    """Runs a script, each time with new globals."""

    def __init__(self, script: Script) -> None:
        self._script, self._undo, self._pid = script, contextlib.ExitStack(), os.getpid()
        self._globals: dict[str, Any] = {}

    def run(self) -> None:
        self.forget()
        main, undo = self._script.new_module(), self._undo
        self._globals = vars(main)
        undo.callback(_drop_values, vars(main))
        undo.callback(os.chdir, os.getcwd())
        undo.callback(vars(sys).update, stdout=sys.stdout, stderr=sys.stderr)
        method = multiprocessing.get_start_method(allow_none=True)
        undo.callback(multiprocessing.set_start_method, method, force=True)
        patches = Patches(lambda module, error: None)
        patches.add(atexit, "register", self._register)
        patches.add(logging.Logger, "addHandler", self._add_handler)
        patches.add(torch, "set_num_interop_threads", _set_threads_once)
        try:
            self._script.run(main)
        except BaseException as error:
            if os.getpid() == self._pid and not isinstance(error, SystemExit | KeyboardInterrupt):
                _drop_values(vars(main))
            raise
        finally:
            patches.undo()

    def forget(self) -> None:
        """Comes only if there is a restart, so the last run ends as it would under Python."""
        self._undo.close()

    def _is_called_by_script(self) -> bool:
        """A module may set a thing up only once, at its import or on first use, so that stays."""
        callers = introspection.callers(inspect.currentframe())
        theirs = (frame for frame in callers if not is_ours(frame.f_code.co_filename))
        return any(frame.f_globals is self._globals for frame in itertools.islice(theirs, 1))

    def _register(self, wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
        if args and self._is_called_by_script():
            self._undo.callback(atexit.unregister, args[0])
        return wrapped(*args, **kwargs)

    def _add_handler(self, wrapped: Any, logger: Any, args: Any, kwargs: Any) -> Any:
        if self._is_called_by_script():
            self._undo.callback(logger.removeHandler, *args, **kwargs)
        return wrapped(*args, **kwargs)


def _drop_values(names: dict[str, Any]) -> None:
    """A cache or a thread may still hold the globals. Definitions stay, for destructors to use."""
    for name, value in reversed(list(names.items())):
        if not name.startswith("__") and not issubclass(type(value), _DEFINITIONS):
            del names[name]


def _set_threads_once(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> None:
    """Torch refuses a second call, even with the same number."""
    if args != (torch.get_num_interop_threads(),):
        wrapped(*args, **kwargs)
