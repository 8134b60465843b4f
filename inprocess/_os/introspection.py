"""Looks at other threads' stacks and at the heap, without harming the threads that are running.

Both are unsafe from plain Python. On 3.11, `f_back` allocates; that can start a collection, whose
finalizers let go of the GIL while the other thread pops the frame. And `gc.get_objects()` lists
tuples that are still being built, whose builders fail if they resume while the list exists. So each
look is a chain of built-ins, which runs with no bytecode, no collection and so no thread switch.
"""

import ctypes
import gc
import operator
import os
import sys
import sysconfig
from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate, chain, compress, islice, repeat, takewhile
from types import FrameType
from typing import Any, TypeVar

T = TypeVar("T")
_Step = Callable[[], Any]


def callers(frame: FrameType | None, most: int | None = None) -> list[FrameType]:
    """`frame` and the frames that called it, innermost first."""
    walk: Any = accumulate(repeat("f_back"), getattr, initial=frame)
    return list(_at_once(partial(list, islice(takewhile(bool, walk), most)))) if frame else []


def own_callers(most: int | None = None) -> list[FrameType]:
    """The callers of the function that asks.

    Its own frame is left out. With the list in a variable, that would be a cycle, which keeps all
    these frames and their tensors until the next collection.
    """
    return callers(sys._getframe(1).f_back, most)


def innermost_frames() -> dict[int, FrameType]:
    """Where each thread is."""
    return dict(_at_once(sys._current_frames))


def variables(frame: FrameType) -> dict[str, object]:
    """The local variables of a frame of any thread."""
    return dict(_at_once(partial(getattr, frame, "f_locals")))


def snapshot(frame: FrameType) -> dict[str, Any]:
    """The dictionary that a function's frame keeps of its variables, before Python 3.13.

    Entries can be deleted from it. Once it has been read, a trace function would fill it again,
    unless it has been written back.
    """
    write_back = partial(ctypes.pythonapi.PyFrame_LocalsToFast, ctypes.py_object(frame), 0)
    found: dict[str, Any] = _at_once(partial(getattr, frame, "f_locals"), write_back)
    return found


def exception_of(thread: int) -> BaseException | None:
    """What `thread` is handling now."""
    error = _at_once(sys._current_exceptions).get(thread)
    return error[1] if isinstance(error, tuple) else error  # type: ignore[no-any-return]


def instances(*kinds: type[T]) -> list[T]:
    """The objects of these classes that the collector tracks. It does not list frozen ones."""
    heap: list[Any] = []
    found: list[T] = []
    matches = (map(partial(type.__subclasscheck__, kind), map(type, heap)) for kind in kinds)
    _at_once(
        partial(heap.extend, _heap()),
        *(partial(found.extend, compress(heap, match)) for match in matches),
        heap.clear,
    )
    return found


def _heap() -> Iterator[Any]:
    """Lists the unfrozen objects, but only when it is first read."""
    return chain.from_iterable(map(operator.call, [gc.get_objects]))


def _at_once(*steps: _Step) -> Any:
    """Calls built-ins in turn, and returns the first one's result."""
    pause, resume = partial(gc.set_threshold, 0), partial(gc.set_threshold, *gc.get_threshold())
    calls: tuple[_Step, ...] = pause, *steps, resume
    return list(map(operator.call, calls))[1]


_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD = sysconfig.get_path("stdlib") + os.sep


def is_ours(file: str) -> bool:
    return file.startswith(_PACKAGE)


def is_library(file: str) -> bool:
    """An environment may also see the packages of another, as it does in NVIDIA's containers."""
    is_installed = "/site-packages/" in file or "/dist-packages/" in file
    return is_installed or file.startswith((_PACKAGE, _STANDARD, "<frozen"))
