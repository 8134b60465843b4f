"""Runs a script or a module as Python would, as often as it is asked to."""

import ast
import builtins
import contextlib
import importlib.machinery
import os
import pkgutil
import re
import runpy
import sys
import types
from collections.abc import Sequence
from pathlib import Path


class Script:
    """What `python <arguments>` would run: a file, a folder, a zip file, or `-m` and a module."""

    def __init__(self, arguments: list[str]) -> None:
        self._module = arguments[1] if arguments[0] == "-m" else None
        self._argv = ["-m", *arguments[2:]] if self._module else arguments
        self._path, self._source = os.path.abspath(arguments[0]), None
        self.folder = self._path
        """Where its own modules are found first."""
        if not self._module and pkgutil.get_importer(self._path):
            sys.path.insert(0, self._path)
            return
        if not self._module:  # Read once, so that editing the file changes no job that is running.
            self._source = Path(self._path).read_bytes()
        self.folder = os.getcwd() if self._module else os.path.dirname(os.path.realpath(self._path))
        if not os.environ.get("PYTHONSAFEPATH"):
            sys.path.insert(0, self.folder)

    def is_wrapped(self) -> bool:
        """Whether its own text imports this package, and names a `Wrapper` of it."""
        nodes: list[ast.AST] = []
        with contextlib.suppress(OSError, SyntaxError, ValueError):  # Running it will say so.
            nodes += ast.walk(ast.parse(self._source or self._module_source()))
        imports = [node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]
        ours = {
            alias.asname or alias.name.partition(".")[0]: alias.name
            for node in imports
            for alias in node.names
            if (getattr(node, "module", None) or alias.name).partition(".")[0] == "inprocess"
        }
        paths = (ast.unparse(n).split(".") for n in nodes if getattr(n, "attr", "") == "Wrapper")
        return "Wrapper" in ours.values() or any(path[0] in ours for path in paths)

    def calls_remember(self) -> bool:
        """Whether its own text imports this package, and calls something of that name."""
        source = self._source or self._module_source()
        return b"inprocess" in source and bool(re.search(rb"^[^#\n]*\bremember\(", source, re.M))

    def new_module(self) -> types.ModuleType:
        main = types.ModuleType("__main__")
        vars(main).update(__builtins__=builtins)
        if sys.version_info < (3, 14):
            main.__annotations__ = {}
        return main

    def run(self, main: types.ModuleType, more_arguments: Sequence[str] = ()) -> None:
        """Compiles it anew, since what torch has compiled for old code reads the old globals."""
        sys.argv, sys.modules["__main__"] = [*self._argv, *more_arguments], main
        if self._source is None:  # Python's own way in. The public ones leave `__main__` again.
            vars(runpy)["_run_module_as_main"](self._module or "__main__", bool(self._module))
            return
        loader = importlib.machinery.SourceFileLoader("__main__", self._path)
        vars(main).update(__file__=self._path, __cached__=None, __loader__=loader)
        exec(compile(self._source, self._path, "exec", dont_inherit=True), vars(main))

    def _module_source(self) -> bytes:
        """Finds the file without importing its packages, which belongs inside the wrapper."""
        spec, folders = None, None
        for name in [*(self._module.split(".") if self._module else ()), "__main__"]:
            if spec and not (folders := spec.submodule_search_locations):
                break
            if not (spec := importlib.machinery.PathFinder.find_spec(name, folders)):
                break
        return Path(spec.origin).read_bytes() if spec and spec.origin else b""
