"""Keeps the code between `remember` and the loop from counting twice.

It runs in every attempt, after the restore, but in a run with no fault it runs once. So what it
changed at the first start is put back where the loop begins: at the `for` or `while` that reads
`memory.step`, or else at the one that commits, which a trace function finds. If its own lines do
not show that, it is the loop in which the first start made its first commit.
"""

import ast
import contextlib
import functools
import itertools
import linecache
import logging
import sys
from types import CodeType, FrameType
from typing import Any, NamedTuple

from inprocess._os import introspection
from inprocess._os.introspection import is_library
from inprocess._torch import generators
from inprocess._torch.patches import uncompiled
from inprocess.exception import RestartAbort
from inprocess.memory._capture.objects import GLOBAL_GENERATORS, Objects, encode
from inprocess.memory._capture.snapshot import Snapshot

_WEIGHTS, _LOOP = "(weights)", "(loop) "


class _Loop(NamedTuple):
    """A `for` or a `while`, by its lines."""

    first: int
    end_of_head: int
    last: int
    commits: bool
    reads_step: bool
    name: str
    """Its first two lines, which find it again in an edited file too."""


class Preamble:
    """One attempt's. It is made ahead of the restore, and ends at the first update."""

    def __init__(self, objects: Objects) -> None:
        self._objects, self._rewind = objects, generators.rewinder()
        self._callers = {(id(frame), frame.f_lasti) for frame in introspection.own_callers()}
        self._package = _package_of_script()
        self._start: Snapshot | None = None
        self._entered: set[tuple[CodeType, int]] = set()
        self._is_owed = False
        """Some of what the code has changed is yet to be put back."""
        self._is_tracing = False
        self._around: list[_Loop] = []
        """The loops that `remember` itself stands in."""
        self._current: tuple[int, _Loop] | None = None
        """A loop under way that has given no sign, with the id of its frame."""
        self._guess: tuple[int, _Loop] | None = None
        """The one that is taken for the training loop, until it ends or the first commit comes."""

    def begin(self, start: Snapshot) -> None:
        """Code that drew random numbers gets the generators that it had then."""
        self._start, self._is_owed = start, bool(self._objects.preamble)
        if GLOBAL_GENERATORS in self._objects.preamble:
            self._rewind()
        if self._is_owed or not start.metadata.generation.step:
            self._await_loop()

    def step_was_read(self) -> None:
        if self._start and self._enters_loop(list(filter(self._is_new, self._stack()))):
            self._undo()

    def end(self) -> None:
        start, self._start = self._start, None
        self.stop_tracing()
        if start and self._is_owed:
            if GLOBAL_GENERATORS in self._objects.preamble:
                self._objects.reload(start.metadata.local_state or {}, [GLOBAL_GENERATORS])
            self._objects.preamble = []
            logging.getLogger("inprocess").warning(
                "inprocess: the loop no longer begins as it did, so the code ahead of it has "
                "counted twice, and its first step may have drawn other random numbers."
            )

    def committing(self) -> None:
        """A loop that this commit is not in was only a part of the step."""
        if guess := self._guess:
            frames = (f for f in introspection.own_callers() if id(f) == guess[0])
            if not any(guess[1] in _loops(frame) for frame in frames):
                self._leave_loop()
            self._guess = None

    def stop_tracing(self) -> None:
        was_tracing, self._is_tracing, self._current = self._is_tracing, False, None
        if was_tracing and sys.gettrace() == self._trace_call:
            sys.settrace(None)
            for frame in introspection.own_callers():
                frame.f_trace = None

    def _await_loop(self) -> None:
        """Traces the user's lines, unless a debugger does, or the loop will give a sign itself."""
        frames = self._stack()
        ahead = [loop for f in frames for loop in _own_loops(f) if loop.first > f.f_lineno]
        loop = next((loop for loop in ahead if loop.commits), None)
        will_tell = loop.reads_step if loop else any(loop.reads_step for loop in ahead)
        if not will_tell and sys.gettrace() is None and self._package:
            self._is_tracing, self._around = True, [one for f in frames for one in _loops(f)]
            for frame in frames:
                frame.f_trace = self._trace_line
            sys.settrace(self._trace_call)

    @uncompiled
    def _trace_call(self, frame: FrameType, event: str, value: object) -> Any:
        if self._is_tracing and not self._current and self._is_users(frame) and _own_loops(frame):
            return self._trace_line
        return None

    @uncompiled
    def _trace_line(self, frame: FrameType, event: str, value: object) -> Any:
        if self._current and self._current[0] == id(frame):
            loop = self._current[1]
            if event == "return" or not loop.first <= frame.f_lineno <= loop.last:
                self._leave_loop()
        if event == "line" and self._is_tracing and not self._current:
            for loop in [loop for loop in _loops(frame) if loop not in self._around][:1]:
                self._enter_loop(frame, loop)
        return self._trace_line if self._is_tracing else None

    def _enter_loop(self, frame: FrameType, loop: _Loop) -> None:
        assert self._start
        self._current, objects = (id(frame), loop), self._objects
        outer = filter(self._is_new, introspection.callers(frame)[1:])
        if any(not _source(f.f_code) or {*_loops(f)} - {*self._around} for f in outer):
            return  # Another loop has called this, or may have, perhaps within a step.
        if loop.reads_step:
            if not any(one.commits and one.first > loop.last for one in _own_loops(frame)):
                self.stop_tracing()
        elif loop.commits or loop.name in objects.preamble:
            self.stop_tracing()
            self._undo()
        elif not self._start.metadata.generation.step:
            with contextlib.suppress(RestartAbort):  # Some state cannot be read within a step.
                self._undo()
            if objects.preamble:
                self._guess, objects.preamble = self._current, [*objects.preamble, loop.name]

    def _leave_loop(self) -> None:
        """It has made no commit, so it was not the training loop."""
        if self._guess:
            self._objects.preamble = []
        self._current = self._guess = None

    def _stack(self) -> list[FrameType]:
        """The user's frames. With one of ours, a variable that holds them would make a cycle."""
        return list(filter(self._is_users, introspection.own_callers()))

    def _is_users(self, frame: FrameType) -> bool:
        """The script may be installed, as a library is."""
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        return package == self._package or not is_library(frame.f_code.co_filename)

    def _is_new(self, frame: FrameType) -> bool:
        return (id(frame), frame.f_lasti) not in self._callers

    def _undo(self) -> None:
        if not (start := self._start):
            return
        objects, then = self._objects, start.metadata.local_state or {}
        if not start.metadata.generation.step:
            pairs = encode(objects.leaves().others).items() ^ then.items()
            changed = objects.reloadable({path[0] for path, _ in pairs})
            objects.preamble = sorted(changed | ({_WEIGHTS} if _is_written(start) else set()))
        elif _WEIGHTS in objects.preamble and _is_written(start):
            raise RestartAbort(
                "The code between remember() and the loop has changed the weights that were "
                "restored, as it did the new ones. Move that code ahead of remember()."
            )
        elif objects.preamble:
            objects.reload(then, objects.preamble)
        self._is_owed = False

    def _enters_loop(self, frames: list[FrameType]) -> bool:
        """Whether the step is read in the head of a loop, for the first time, and in no body."""
        loops = _loops(frames[0]) if frames else []
        if len(loops) != 1 or frames[0].f_lineno > loops[0].end_of_head:
            return False
        if any(map(_loops, frames[1:])):
            return False
        is_first = (loop := (frames[0].f_code, loops[0].first)) not in self._entered
        self._entered.add(loop)
        return is_first


def _is_written(start: Snapshot) -> bool:
    return bool(start.watch and not start.watch.is_unchanged())


def _package_of_script() -> str | None:
    """The package that has called `remember`. `None` for an adapter, whose trainer has the loop."""
    modules = [str(frame.f_globals.get("__name__")) for frame in introspection.own_callers()]
    ours = list(itertools.takewhile(lambda name: name.startswith("inprocess."), modules))
    if any(name.startswith("inprocess.integrations.") and name.endswith("_run") for name in ours):
        return None
    return modules[len(ours)].partition(".")[0]


def _loops(frame: FrameType) -> list[_Loop]:
    """Those of its function that the frame stands in."""
    return [loop for loop in _own_loops(frame) if loop.first <= frame.f_lineno <= loop.last]


def _own_loops(frame: FrameType) -> list[_Loop]:
    """Those of its function, in the order of their lines."""
    return _loops_of(frame.f_code, frame.f_code.co_filename)


def _source(code: CodeType) -> list[str]:
    """Code from `exec` or `python -c` may have none."""
    return linecache.getlines(code.co_filename)


@functools.lru_cache(maxsize=256)
def _loops_of(code: CodeType, file: str) -> list[_Loop]:
    """Equal code in two files has other loops. A lambda has none, though its line may have one."""
    if code.co_name.startswith("<") and code.co_name != "<module>":
        return []
    lines = {line for _, _, line in code.co_lines()}
    return sorted(loop for loop in _parse("".join(_source(code))) if loop.first in lines)


@functools.lru_cache(maxsize=8)
def _parse(source: str) -> list[_Loop]:
    def describe(loop: ast.For | ast.While) -> _Loop:
        head = loop.iter if isinstance(loop, ast.For) else loop.test
        lines = loop.lineno, head.end_lineno or 0, loop.end_lineno or 0
        name = _LOOP + "".join(ast.unparse(loop).splitlines()[:2])
        return _Loop(*lines, _names(loop, "commit"), _names(head, "step"), name)

    with contextlib.suppress(SyntaxError, ValueError):  # The file has been edited meanwhile.
        return [
            describe(n) for n in ast.walk(ast.parse(source)) if isinstance(n, ast.For | ast.While)
        ]
    return []


def _names(code: ast.AST, attribute: str) -> bool:
    return any(isinstance(n, ast.Attribute) and n.attr == attribute for n in ast.walk(code))
