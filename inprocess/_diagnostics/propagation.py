"""Tells whether an exception that is being cleaned up after is sure to leave the function.

It follows the exception through the bytecode of each frame on its way out. So it judges the code
that was loaded, whatever has become of the file, and it runs none of it. Whatever it cannot tell
counts as a place where the exception may yet be handled.
"""

import builtins
import contextlib
import dis
import functools
import inspect
import sys
from collections import ChainMap
from collections.abc import Iterator, Mapping
from types import CodeType, FrameType
from typing import Any, NamedTuple

from inprocess._os import introspection

_NEVER_SUPPRESS = "torch", "inprocess", "io", "_io", "_thread"
"""Packages whose context managers let every exception through."""
_RUNNER = "inprocess._script"
"""It runs the script under `--wrap`, and handles nothing."""
_ASYNC = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_FILLERS = "EXTENDED_ARG", "PRECALL", "PUSH_NULL", "NOP", "NOT_TAKEN", "TO_BOOL", "KW_NAMES"
_NAMES = "LOAD_GLOBAL", "LOAD_NAME", "LOAD_FAST", "LOAD_DEREF"
_ATTRIBUTES, _CONSTANTS = ("LOAD_ATTR", "LOAD_METHOD"), ("LOAD_CONST", "LOAD_SMALL_INT")
_HANDLES = "RETURN_VALUE", "RETURN_CONST", "YIELD_VALUE", "CHECK_EG_MATCH"

Names = Mapping[str, object]
Kind = type | None
"""An exception's class, if that is known."""


class _MayBeHandled(Exception):
    """Some path does not end in an exception that leaves the frame."""


class _Path(NamedTuple):
    """Where the frame may go on, and the exception that it has in hand there."""

    at: int
    kind: Kind
    depth: int = 0
    """How many handlers are open."""
    incidental: bool = False
    """The clean-up has failed by itself. That matters only if it then drops both exceptions."""


def will_escape(error: BaseException, stack: list[FrameType]) -> bool:
    """`stack` is the function's, innermost first, and one of its frames is handling `error`."""
    at = error.__traceback__
    if not isinstance(error, Exception) or isinstance(error, StopIteration):
        return False
    if at is None or at.tb_frame not in stack:
        return False
    kind: Kind = type(error)
    for frame in stack[stack.index(at.tb_frame) :]:
        code = frame.f_code
        of_contextlib = code.co_filename == contextlib.__file__
        # A context manager that is used as a decorator is entered in contextlib's `inner`.
        if code.co_flags & _ASYNC or code.co_name == ("inner" if of_contextlib else "__del__"):
            return False
        of_runner = frame.f_globals.get("__package__") == _RUNNER
        if code.co_exceptiontable and not of_contextlib and not of_runner:
            names = ChainMap(introspection.variables(frame), frame.f_globals, vars(builtins))
            try:
                kind = _flow(code).leave(frame.f_lasti, kind, names, frame is at.tb_frame)
            except _MayBeHandled:
                return False
    return True


class _Flow:
    """The control flow of one code object. Instructions go by their place in `steps`."""

    def __init__(self, code: CodeType) -> None:
        bytecode: Any = dis.Bytecode(code)
        self.steps: list[dis.Instruction] = [s for s in bytecode if s.opname not in _FILLERS]
        self._table = bytecode.exception_entries
        self._joins = {self._find(step.argval) for step in self.steps if _is_jump(step)}

    def leave(self, offset: int, kind: Kind, names: Names, handling: bool = False) -> Kind:
        """The class of what leaves the frame. It is raised at `offset`, unless `handling` there."""
        at = max((i for i, step in enumerate(self.steps) if step.offset <= offset), default=0)
        if handling and self.steps[at].opname != "WITH_EXCEPT_START":
            pending = [_Path(at, kind, depth=1)]
        else:
            pending = [self._raise(at, kind)]
        seen, kinds = set[_Path](), set[Kind]()
        while pending:
            if (path := pending.pop()).at < 0:
                kinds.add(path.kind)
            elif path not in seen:
                seen.add(path)
                pending += self._follow(path, names)
        if not kinds:
            raise _MayBeHandled
        return kinds.pop() if len(kinds) == 1 else None

    def returns_only_false(self) -> bool:
        return all(
            not step.argval if step.opname == "RETURN_CONST" else self._constant(at) in _FALSE
            for at, step in enumerate(self.steps)
            if step.opname.startswith("RETURN_")
        )

    def _follow(self, path: _Path, names: Names) -> Iterator[_Path]:
        at, kind, depth, incidental = path
        step, ahead = self.steps[at], path._replace(at=at + 1)
        inner = self._handler(at) if step.opname.startswith("CALL") and depth else -1
        if inner >= 0 and self.steps[inner].opname == "PUSH_EXC_INFO":
            yield _Path(inner, None, depth, incidental=True)
        if step.opname in _HANDLES:
            raise _MayBeHandled
        if step.opname in ("RERAISE", "RAISE_VARARGS"):
            if not incidental:
                another = step.opname == "RAISE_VARARGS" and step.arg
                yield self._raise(at, self._raised(at, kind, names) if another else kind)
        elif step.opname.startswith("CALL") and self._callee(at, names) is sys.exit:
            yield self._raise(at, self._failing_exit(at))
        elif step.opname == "PUSH_EXC_INFO":
            yield ahead._replace(depth=depth + 1)
        elif step.opname == "POP_EXCEPT" and self.steps[at + 1].opname != "RERAISE":
            if depth <= 1:
                raise _MayBeHandled
            yield ahead._replace(depth=depth - 1)
        elif step.opname in ("CHECK_EXC_MATCH", "WITH_EXCEPT_START"):
            if step.opname == "CHECK_EXC_MATCH":
                outcomes = self._matches(at, kind, names)
            else:
                outcomes = {False} if self._lets_through(at, names) else {False, True}
            jump = self.steps[at + 1]
            for outcome in outcomes:
                taken = jump.opname.endswith("TRUE") == outcome
                yield path._replace(at=self._find(jump.argval) if taken else at + 2)
        else:
            if _is_jump(step):
                yield path._replace(at=self._find(step.argval))
            if not step.opname.startswith("JUMP") or "_IF_" in step.opname:
                yield ahead

    def _find(self, offset: int) -> int:
        return next(at for at, step in enumerate(self.steps) if step.offset >= offset)

    def _handler(self, at: int) -> int:
        """Where an exception goes from there: -1 is out of the frame."""
        offset = self.steps[at].offset
        return next((self._find(e.target) for e in self._table if e.start <= offset < e.end), -1)

    def _raise(self, at: int, kind: Kind) -> _Path:
        return _Path(self._handler(at), kind)

    def _raised(self, at: int, kind: Kind, names: Names) -> Kind:
        """`except Exception as error: raise error` keeps the class."""
        if self.steps[at].arg == 2:  # It ends in `from`, and a name or `None`.
            at = self._value(at - 1, names)[1]
        operand = self.steps[at - 1]
        stores = [i for i, s in enumerate(self.steps) if s.opname.startswith("STORE_")]
        stores = [i for i in stores if self.steps[i].argval == operand.argval]
        if operand.opname.startswith(_NAMES) and stores and all(map(self._binds_error, stores)):
            return kind
        thing = self._callee(at - 1, names) or self._value(at - 1, names)[0]
        if isinstance(thing, type) and issubclass(thing, SystemExit):
            return self._failing_exit(at - 1)
        return None

    def _binds_error(self, at: int) -> bool:
        """Whether it is the assignment of `except ... as`, or the one that ends such a block."""
        return self.steps[at - 2].opname == "CHECK_EXC_MATCH" or self._constant(at) is None

    def _failing_exit(self, call: int) -> Kind:
        """With code 0, the function would count as having returned."""
        if self.steps[call].arg != 1 or self._constant(call) in (*_FALSE, _UNKNOWN):
            raise _MayBeHandled
        return SystemExit

    def _matches(self, at: int, kind: Kind, names: Names) -> set[bool]:
        last = self.steps[at - 1]
        count, at = (last.argval, at - 2) if last.opname == "BUILD_TUPLE" else (1, at - 1)
        bases: list[Any] = []
        for _ in range(count):
            base, first = self._value(at, names)
            bases, at = [*bases, base], first - 1
        if kind is None or not all(isinstance(base, type) for base in bases):
            return {False, True}
        return {issubclass(kind, tuple(bases))}

    def _lets_through(self, at: int, names: Names) -> bool:
        """Whether the context manager whose exit is called `at` can suppress no exception."""
        found = []
        for index, step in enumerate(self.steps):
            if step.opname == "BEFORE_WITH" and self._handler(index + 1) == at - 1:
                found.append(index)
            elif (step.opname, step.argrepr) == ("LOAD_SPECIAL", "__exit__"):  # From Python 3.14.
                call = next(i for i, s in enumerate(self.steps) if i > index and s.opname == "CALL")
                found += [index - 1] if self._handler(call + 1) == at - 1 else []
        if len(found) != 1 or found[0] in self._joins:
            return False
        if (made_by := self._callee(found[0] - 1, names)) is None:
            return _never_suppresses(type(self._value(found[0] - 1, names)[0]))
        is_factory = inspect.isclass(made_by) or inspect.isroutine(made_by)
        return is_factory and _never_suppresses(made_by)

    def _constant(self, at: int) -> object:
        """What the instruction there is given, if that is a constant."""
        before = self.steps[at - 1]
        return before.argval if before.opname in _CONSTANTS and at not in self._joins else _UNKNOWN

    def _value(self, last: int, names: Names) -> tuple[object, int]:
        """The value of the dotted name that ends there, or `None`; and where the name begins."""
        step = self.steps[last]
        if step.opname in _ATTRIBUTES and last not in self._joins:
            owner, first = self._value(last - 1, names)
            return inspect.getattr_static(owner, step.argval, None), first
        return names.get(step.argval) if step.opname.startswith(_NAMES) else None, last

    def _callee(self, call: int, names: Names) -> object:
        """What is called there, if that is a dotted name. Its parts begin where the call does."""
        if not self.steps[call].opname.startswith("CALL") or not (start := self._start(call)):
            return None
        parts = [at for at in range(call) if self._start(at) == start]
        loads = [at for at in parts if self.steps[at].opname.startswith(_NAMES)]
        parts = [at for at in parts if loads and at >= loads[-1]]
        parts = [at for at in parts if self.steps[at].opname not in _CONSTANTS]  # Its keywords.
        if not parts or parts != list(range(parts[0], parts[-1] + 1)):
            return None
        return self._value(parts[-1], names)[0]

    def _start(self, at: int) -> tuple[int | None, int] | None:
        place = self.steps[at].positions
        return (place.lineno, place.col_offset) if place and place.col_offset is not None else None


_flow = functools.lru_cache(maxsize=256)(_Flow)
_FALSE, _UNKNOWN = (None, False), object()


def _is_jump(step: dis.Instruction) -> bool:
    return step.opcode in dis.hasjrel


def _never_suppresses(owner: Any) -> bool:
    """`owner` is a context manager's class, or a function that returns one."""
    if str(getattr(owner, "__module__", "")).partition(".")[0] in _NEVER_SUPPRESS:
        return True
    if not inspect.isfunction(owner):
        code = getattr(inspect.getattr_static(owner, "__exit__", None), "__code__", None)
        return bool(code and _flow(code).returns_only_false())
    if not inspect.isgeneratorfunction(inner := inspect.unwrap(owner)):
        return False
    flow, names = _flow(inner.__code__), ChainMap(inner.__globals__, vars(builtins))
    try:  # As `contextlib.contextmanager` makes them: the exception is thrown in at the `yield`.
        for step in flow.steps:
            if step.opname == "YIELD_VALUE":
                flow.leave(step.offset, None, names)
    except _MayBeHandled:
        return False
    return True
