"""Waits that an interrupt cannot harm, and threads that can be abandoned."""

import collections
import math
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

from inprocess._os import clock
from inprocess.exception import TimeoutError

T = TypeVar("T")

_NAME = "inprocess-call"
_SLICE = 0.02


def poll(condition: Callable[[], object], timeout: float, longest_pause: float = 0.01) -> bool:
    """Returns whether `condition` came to hold in time. It takes no lock, as an `Event` would."""
    began = clock.now()
    while not condition():
        if (waited := clock.now() - began) >= timeout:
            return False
        time.sleep(min(0.0005 + waited / 10, longest_pause))
    return True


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

    left, looked = math.inf if timeout is None else timeout, clock.now()
    thread = threading.Thread(target=run, name=_NAME, daemon=True)
    thread.start()
    # Not `join`: interrupted, it can mark a thread that still runs as ended.
    while not done.acquire(timeout=_SLICE):
        before, looked = looked, clock.now()
        if not fair or looked - before < 2 * _SLICE:
            left -= looked - before
        if left <= 0:
            raise TimeoutError(f"{what} did not finish within {timeout:g} s.")
    if errors:
        raise errors.pop()
    return results.pop()


def await_abandoned(timeout: float) -> None:
    """Waits for abandoned calls: one that returns while Python exits aborts the process."""
    deadline = clock.now() + timeout
    for thread in threading.enumerate():
        if thread.name == _NAME and thread.is_alive():
            thread.join(max(0.0, deadline - clock.now()))


class Background:
    """Runs tasks in order, on a thread that exists only while there are any.

    An executor of the standard library would hold up the exit for a task that blocks.
    """

    def __init__(self, name: str, failed: Callable[[BaseException], None] = lambda _: None) -> None:
        self._name, self._failed = name, failed
        self._tasks: collections.deque[Callable[[], object]] = collections.deque()
        self._lock, self._thread = threading.Lock(), threading.Thread()
        self._busy = False

    def submit(self, task: Callable[[], object]) -> None:
        with self._lock:
            self._tasks.append(task)
            if not self._busy:
                self._thread = threading.Thread(target=self._run, name=self._name, daemon=True)
                self._thread.start()
                self._busy = True

    def finish(self, timeout: float) -> bool:
        """Returns whether the tasks ended in time."""
        if (thread := self._thread).is_alive():
            thread.join(timeout)
        return not thread.is_alive()

    def _run(self) -> None:
        while task := self._next():
            try:
                task()
            except BaseException as error:
                self._failed(error)

    def _next(self) -> Callable[[], object] | None:
        with self._lock:
            self._busy = bool(self._tasks)
            return self._tasks.popleft() if self._busy else None


class Reaper:
    """Drops objects on background threads, because a group's destructor waits for its threads."""

    NAME = "inprocess-reaper"

    def __init__(self) -> None:
        self._threads: list[threading.Thread] = []

    def discard(self, remains: list[Any]) -> None:
        if remains:
            thread = threading.Thread(target=remains.clear, name=self.NAME, daemon=True)
            thread.start()
            self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]

    def is_idle(self) -> bool:
        return not any(thread.is_alive() for thread in self._threads)
