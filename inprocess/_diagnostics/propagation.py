"""Tells whether an exception that is being cleaned up after is sure to leave the function.

It reads the source of each frame on the exception's way out, and runs none of the user's code.
Whatever it cannot tell counts as a place where the exception may yet be handled.
"""

import ast
import builtins
import contextlib
import functools
import inspect
import linecache
import sys
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping
from types import CodeType, FrameType
from typing import Any

from inprocess._os import introspection

_NEVER_SUPPRESS = "torch", "inprocess", "io", "_io", "_thread"
"""Packages whose context managers let every exception through."""
_RUNNER = "inprocess._script"
"""It runs the script under `--wrap`, and handles nothing but a failed import."""
_FUNCTIONS = ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda
_ASYNC = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR

Names = Mapping[str, object]


def will_escape(error: BaseException, stack: list[FrameType]) -> bool:
    """`stack` is the function's, innermost first, and one of its frames is handling `error`."""
    at = error.__traceback__
    if not isinstance(error, Exception) or isinstance(error, StopIteration):
        return False
    if at is None or at.tb_frame not in stack:
        return False
    callers = stack[stack.index(at.tb_frame) + 1 :]
    kind: type | None = type(error)
    for frame, line in [(at.tb_frame, at.tb_lineno), *((f, f.f_lineno) for f in callers)]:
        code = frame.f_code
        of_contextlib = code.co_filename == contextlib.__file__
        # A context manager that is used as a decorator is entered in contextlib's `inner`.
        if code.co_flags & _ASYNC or code.co_name == ("inner" if of_contextlib else "__del__"):
            return False
        of_runner = frame.f_globals.get("__package__") == _RUNNER
        if code.co_exceptiontable and not of_contextlib and not of_runner:
            names = ChainMap(introspection.variables(frame), frame.f_globals, vars(builtins))
            passes, kind = _passes(code, line, kind, names, frame.f_lineno)
            if not passes:
                return False
    return True


def _passes(
    code: CodeType, line: int, kind: type | None, names: Names, now: int
) -> tuple[bool, type | None]:
    """Whether an exception from `line` leaves `code`, and its class then, if that is known.

    It has already left the blocks that do not hold the line that runs `now`.
    """
    if not (scope := _source_of(code)):
        return False, None
    around = (node for node in _walk([scope]) if isinstance(node, ast.Try | ast.TryStar | ast.With))
    for node in sorted(
        (n for n in around if _spans([n], line) and _spans([n], now)), key=lambda n: -n.lineno
    ):
        if isinstance(node, ast.With):
            if not all(_lets_through(item.context_expr, names) for item in node.items):
                return False, None
            continue
        handlers = node.handlers if _spans(node.body, line) else []
        handlers = [handler for handler in handlers if _may_catch(handler, kind, names)]
        cleanup = [*node.finalbody, *handlers]
        if _jumps(cleanup) or not all(_ends_by_raising(h.body, names) for h in handlers):
            return False, None
        if any(_raises_another(part, names) for part in cleanup):
            kind = None
    return True, kind


def _ends_by_raising(body: list[ast.stmt], names: Names) -> bool:
    """Whether no path reaches the end of `body`."""

    def raises(node: ast.stmt) -> bool:
        match node:
            case ast.If():
                return all(_ends_by_raising(part, names) for part in (node.body, node.orelse))
            case ast.With():
                passes = all(_lets_through(item.context_expr, names) for item in node.items)
                return passes and _ends_by_raising(node.body, names)
            case ast.Try():
                parts = [node.body + node.orelse, *(handler.body for handler in node.handlers)]
                in_all = all(_ends_by_raising(part, names) for part in parts)
                return in_all or _ends_by_raising(node.finalbody, names)
        return _is_failing_exit(node, names) or (
            isinstance(node, ast.Raise) and not _may_be_exit(node.exc, names)
        )

    return any(map(raises, body))


def _raises_another(part: ast.AST, names: Names) -> bool:
    """`except Exception as error: raise error` does not."""
    own = part.name if isinstance(part, ast.ExceptHandler) else None
    inside = list(_walk([part]))
    if any(
        isinstance(n, ast.Name) and n.id == own and isinstance(n.ctx, ast.Store) for n in inside
    ):
        own = None
    raised = [node.exc for node in inside if isinstance(node, ast.Raise) and node.exc]
    other = any(not (isinstance(value, ast.Name) and value.id == own) for value in raised)
    return other or any(_is_failing_exit(node, names) for node in inside)


def _is_failing_exit(node: ast.AST, names: Names) -> bool:
    """Whether it is as `sys.exit(1)`. With code 0, the function would count as having returned."""
    match node:
        case ast.Expr(ast.Call(callee, [ast.Constant(code)])) if code:
            return _look_up(callee, names) is sys.exit
        case ast.Raise(ast.Call(callee, [ast.Constant(code)])) if code:
            return _look_up(callee, names) is SystemExit
    return False


def _may_be_exit(raised: ast.expr | None, names: Names) -> bool:
    callee = raised.func if isinstance(raised, ast.Call) else raised
    kind = callee and _look_up(callee, names)
    return isinstance(kind, type) and issubclass(kind, SystemExit)


def _may_catch(handler: ast.ExceptHandler, kind: type | None, names: Names) -> bool:
    if handler.type is None or kind is None:
        return True
    listed = handler.type.elts if isinstance(handler.type, ast.Tuple) else [handler.type]
    caught = (_look_up(expression, names) for expression in listed)
    return any(not isinstance(base, type) or issubclass(kind, base) for base in caught)


def _lets_through(expression: ast.expr, names: Names) -> bool:
    """Whether the context manager that `expression` gives can suppress no exception."""
    called = isinstance(expression, ast.Call)
    thing: Any = _look_up(
        expression.func if isinstance(expression, ast.Call) else expression, names
    )
    owner = (
        thing if called and (inspect.isclass(thing) or inspect.isroutine(thing)) else type(thing)
    )
    if str(getattr(owner, "__module__", "")).partition(".")[0] in _NEVER_SUPPRESS:
        return True
    if inspect.isfunction(owner):  # As `contextlib.contextmanager` makes them.
        inner = inspect.unwrap(owner)
        if not inspect.isgeneratorfunction(inner) or not (scope := _source_of(inner.__code__)):
            return False
        lines = (node.lineno for node in _walk([scope]) if isinstance(node, ast.Yield))
        theirs = ChainMap(inner.__globals__, vars(builtins))
        return all(_passes(inner.__code__, line, None, theirs, line)[0] for line in lines)
    code = getattr(inspect.getattr_static(owner, "__exit__", None), "__code__", None)
    if not code or not (scope := _source_of(code)):
        return False
    results = (node.value for node in _walk([scope]) if isinstance(node, ast.Return) and node.value)
    return all(isinstance(result, ast.Constant) and not result.value for result in results)


def _look_up(expression: ast.expr, names: Names) -> object:
    """The value of a dotted name, or `None`."""
    if isinstance(expression, ast.Attribute):
        return inspect.getattr_static(_look_up(expression.value, names), expression.attr, None)
    return names.get(expression.id) if isinstance(expression, ast.Name) else None


def _jumps(nodes: Iterable[ast.AST]) -> bool:
    """Whether a `return`, or a `break` or `continue` of some loop around them, is among these."""
    inside = list(_walk(nodes))
    bodies = (node.body for node in inside if isinstance(node, ast.For | ast.While))
    looped = {node for body in bodies for node in _walk(body)}
    return any(
        isinstance(node, ast.Return)
        or (isinstance(node, ast.Break | ast.Continue) and node not in looped)
        for node in inside
    )


def _spans(body: list[Any], line: int) -> bool:
    return bool(body[0].lineno <= line <= body[-1].end_lineno)


def _walk(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """These nodes and all below them, but for nested functions."""
    for node in nodes:
        yield node
        yield from _walk(n for n in ast.iter_child_nodes(node) if not isinstance(n, _FUNCTIONS))


@functools.lru_cache(maxsize=256)
def _source_of(code: CodeType) -> ast.AST | None:
    file = code.co_filename
    if file.startswith("<frozen "):  # As runpy is, through which `-m` runs a module.
        file = getattr(sys.modules.get(file.split()[1].rstrip(">")), "__file__", file)
    try:
        module = ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):
        return None
    if code.co_name == "<module>":
        return module if module.body else None
    for node in ast.walk(module):
        if isinstance(node, ast.FunctionDef) and node.name == code.co_name:
            first = min([node.lineno, *(decorator.lineno for decorator in node.decorator_list)])
            if first == code.co_firstlineno:
                return node
    return None
