"""Calls that cannot be interrupted, made on a thread that can be abandoned."""

import math
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from inprocess.exception import TimeoutError

T = TypeVar("T")

_NAME = "inprocess-call"
_SLICE = 0.02


def call_within(fn: Callable[[], T], timeout: float | None, what: str, *, fair: bool = False) -> T:
    """Returns `fn()`, unless `timeout` passes first. The wait itself can be interrupted.

    If `fair`, time does not count while some other thread keeps the GIL from this one.
    """
    results: list[T] = []
    errors: list[BaseException] = []
    done = threading.Lock()
    done.acquire()

    def run() -> None:
        try:
            results.append(fn())
        except BaseException as error:
            errors.append(error)
        finally:
            done.release()

    left, looked = math.inf if timeout is None else timeout, time.monotonic()
    thread = threading.Thread(target=run, name=_NAME, daemon=True)
    thread.start()
    # Not `join`: interrupted, it can mark a thread that still runs as ended.
    while not done.acquire(timeout=_SLICE):
        before, looked = looked, time.monotonic()
        left -= min(looked - before, 2 * _SLICE if fair else math.inf)
        if left <= 0:
            raise TimeoutError(f"{what} did not finish within {timeout:g} s.")
    if errors:
        raise errors.pop()
    return results.pop()


def await_abandoned(timeout: float) -> None:
    """A daemon thread that returns from C++ while Python shuts down aborts the process."""
    deadline = time.monotonic() + timeout
    for thread in threading.enumerate():
        if thread.name == _NAME and thread.is_alive():
            thread.join(max(0.0, deadline - time.monotonic()))
