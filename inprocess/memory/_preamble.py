"""Keeps the code between `remember` and the loop from counting twice.

It runs in every attempt, after the restore, but in a run with no fault it runs once. So what it
changed at the first start is put back where the loop begins: at the `for` or `while` that reads
`memory.step`, or if that was read into a variable, at the next one that commits.
"""

import ast
import contextlib
import functools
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

_WEIGHTS = "(weights)"


class _Loop(NamedTuple):
    """A `for` or a `while`, by its lines."""

    first: int
    end_of_head: int
    last: int
    commits: bool
    reads_step: bool


class Preamble:
    """One attempt's. It is made ahead of the restore, and ends at the first update."""

    def __init__(self, objects: Objects) -> None:
        self._objects, self._rewind = objects, generators.rewinder()
        self._callers = {(id(frame), frame.f_lasti) for frame in _stack()}
        self._start: Snapshot | None = None
        self._entered: set[tuple[CodeType, int]] = set()
        self._owes_generators = False
        self._awaited = range(0)
        """The lines of the loop that a trace function waits for."""

    def begin(self, start: Snapshot) -> None:
        """Code that drew random numbers gets the generators that it had then."""
        self._start = start
        self._owes_generators = GLOBAL_GENERATORS in self._objects.preamble
        if self._owes_generators:
            self._rewind()

    def step_was_read(self) -> None:
        if not self._start:
            return
        frames = [f for f in _stack() if (id(f), f.f_lasti) not in self._callers]
        if self._enters_loop(frames):
            self._undo()
        elif not any(map(_loops, frames)):
            self._await_loop(frames)

    def _await_loop(self, frames: list[FrameType]) -> None:
        """Traces the lines of one frame, unless a debugger does so, until its loop begins."""
        for frame in frames if sys.gettrace() is None else ():
            lines = {line for _, _, line in frame.f_code.co_lines()}
            ahead = (loop for loop in _all_loops(frame) if loop.first > frame.f_lineno)
            if loop := min(
                (one for one in ahead if one.commits and one.first in lines), default=None
            ):
                if not loop.reads_step:
                    self._awaited, frame.f_trace = range(loop.first, loop.last + 1), self._trace
                    sys.settrace(_ignore_calls)
                return

    def _trace(self, frame: FrameType, event: str, value: object) -> Any:
        if event == "return" or (event == "line" and frame.f_lineno in self._awaited):
            frame.f_trace = None
            if sys.gettrace() is _ignore_calls:
                sys.settrace(None)
            if event == "line":
                self._undo()
        return frame.f_trace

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
        self._owes_generators = False

    def end(self) -> None:
        start, self._start = self._start, None
        if start and self._owes_generators:
            self._objects.reload(start.metadata.local_state or {}, [GLOBAL_GENERATORS])
            self._objects.preamble = []
            logging.getLogger("inprocess").warning(
                "inprocess: the loop no longer begins by reading memory.step, so its first step "
                "drew other random numbers than it would have."
            )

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


@uncompiled
def _ignore_calls(frame: FrameType, event: str, value: object) -> None:
    """A frame's own trace function is called only while its thread has one."""


def _is_written(start: Snapshot) -> bool:
    return bool(start.watch and not start.watch.is_unchanged())


def _stack() -> list[FrameType]:
    """The user's frames. With one of ours, a variable that holds the list would make a cycle."""
    return [f for f in introspection.own_callers() if _is_users(f)]


def _is_users(frame: FrameType) -> bool:
    return not is_library(frame.f_code.co_filename)


def _loops(frame: FrameType) -> list[_Loop]:
    """Those of its function that the frame stands in."""
    first, line = frame.f_code.co_firstlineno, frame.f_lineno
    return [loop for loop in _all_loops(frame) if first <= loop.first <= line <= loop.last]


def _all_loops(frame: FrameType) -> list[_Loop]:
    return _parse("".join(linecache.getlines(frame.f_code.co_filename)))


@functools.lru_cache(maxsize=8)
def _parse(source: str) -> list[_Loop]:
    def describe(loop: ast.For | ast.While) -> _Loop:
        head = loop.iter if isinstance(loop, ast.For) else loop.test
        lines = loop.lineno, head.end_lineno or 0, loop.end_lineno or 0
        return _Loop(*lines, _names(loop, "commit"), _names(head, "step"))

    with contextlib.suppress(SyntaxError, ValueError):  # The file has been edited meanwhile.
        return [
            describe(n) for n in ast.walk(ast.parse(source)) if isinstance(n, ast.For | ast.While)
        ]
    return []


def _names(code: ast.AST, attribute: str) -> bool:
    return any(isinstance(n, ast.Attribute) and n.attr == attribute for n in ast.walk(code))
