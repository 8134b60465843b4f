"""Runs user code under the watchdog, and gets the thread back when that code must stop."""

import contextlib
import logging
import math
import os
import queue
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Protocol, TypeVar

from inprocess._watchdog.interrupt import Demand, Interrupter, RankShouldRestart
from inprocess._watchdog.progress import Limit, Progress
from inprocess._watchdog.watchdog import Watchdog
from inprocess.config import FaultToleranceConfig

T = TypeVar("T")

_LONGEST_CLEAN_UP = 60.0


class AbortHandler(Protocol):
    """What stopping a scope takes. All run on the abort thread."""

    def announce(self, scope: "CancelScope", frame: FrameType | None) -> None: ...
    def abort(self) -> None: ...
    def review_extension(self) -> None: ...
    def waits_for_device(self) -> bool: ...
    def break_waits(self, devices: bool = True) -> None: ...


class Gate:
    """The part of a scope that user code touches."""

    def __init__(self) -> None:
        self.progress = Progress()
        self.stopping = False
        self.atomics: dict[int, int] = {}
        """How many atomic blocks each thread has open."""


class CancelScope(Gate):
    """An attempt or a hook: user code that is stopped as one."""

    def __init__(self, guard: "AbortThread", handler: AbortHandler) -> None:
        super().__init__()
        self.begun = False
        """The abort is under way: no atomic block is open, and none will be."""
        self.stalled = self.ctrl_c = False
        self.limit: Limit | None = None
        self.idle = False
        """Whether it had used up most of that limit when it was told to stop."""
        self.handling: BaseException | None = None
        """What it was already handling by then."""
        self._guard, self.handler = guard, handler
        self._outside, self._done = threading.Event(), threading.Event()
        self._outside.set()
        self._lock = threading.RLock()
        self._closed = False

    def call(self, fn: Callable[[], T]) -> T:
        watchdog = self._guard.watchdog
        self._outside.clear()
        try:
            self.check()
            watchdog.watch(self.progress)
            return self._guard.interrupter.call(fn)
        finally:
            self._outside.set()
            if os.getpid() == self._guard.pid:
                watchdog.watch(Progress())

    def check(self) -> None:
        if self.stopping:
            raise RankShouldRestart

    def stop(self) -> None:
        """Any thread may call this, and it does not block."""
        with self._lock:
            if not self.stopping and not self._closed:
                self.stopping = True
                self._guard.orders.put(self.carry_out)

    def stall(self) -> None:
        if not self._outside.is_set():
            self.stalled = True
            self.stop()

    def close(self) -> None:
        """Waits until a stop that was asked for is complete; the kernel timer bounds that."""
        with self._lock:
            self._closed = True
        if self.stopping:
            self._done.wait()
        self.handling = None
        self._guard.watchdog.watch(thaw=True)

    def carry_out(self) -> None:
        interrupter = self._guard.interrupter
        try:
            self.limit, self.handling = self._guard.watchdog.limit(), interrupter.exception()
            self.idle = self.stalled or self._guard.watchdog.is_nearly_stalled()
            self.handler.announce(self, None if self._outside.is_set() else interrupter.frame())
            self._await_atomics(interrupter)
            self._unwind(interrupter)
        finally:
            interrupter.demand = None
            self._done.set()

    def _await_atomics(self, interrupter: Interrupter) -> None:
        """`stopping` is set before this looks, and a block registers before it reads that.

        An import is waited for too: it cannot be interrupted, and its progress should count.
        """
        watchdog = self._guard.watchdog
        patience = min(watchdog.soft, _LONGEST_CLEAN_UP)
        deadline = time.monotonic() + patience
        while self.atomics or interrupter.importing():
            self.handler.review_extension()
            if self._outside.is_set():  # A suspended generator may have left a block open.
                self.atomics.pop(interrupter.thread, None)
            if self.stalled or self.ctrl_c or time.monotonic() > deadline:
                # These waits fail loudly. An aborted device would hand the block garbage, so that
                # is left until nothing but the kill remains, and the block is then unwound.
                self._break_waits(devices=False)
                if watchdog.blocked() > patience and self.handler.waits_for_device():
                    self.atomics.pop(interrupter.thread, None)
            time.sleep(0.005)

    def _break_waits(self, devices: bool) -> None:
        with contextlib.suppress(Exception):  # `abort` logs the same error, and logs it once.
            self.handler.break_waits(devices)

    def _unwind(self, interrupter: Interrupter) -> None:
        left = self._guard.watchdog.freeze()
        patience = left / 2 if left < math.inf else _LONGEST_CLEAN_UP
        interrupter.demand = demand = Demand(time.monotonic() + patience)
        self.begun = True
        interrupter.probe()
        try:
            self.handler.abort()
        finally:
            demand.aborted.set()
        pause = 0.002
        while not self._outside.is_set():
            interrupter.send()
            if not self._outside.wait(pause):
                self._break_waits(devices=True)
                self.handler.review_extension()
            pause = min(2 * pause, 0.05)


class AbortThread:
    """Belongs to the thread that makes it."""

    def __init__(self, config: FaultToleranceConfig, behind: Callable[[], bool]) -> None:
        self.pid = os.getpid()
        self.interrupter = Interrupter(self._catch_up)
        self.watchdog = Watchdog(config, self.interrupter, self)
        self.orders: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._behind = behind
        self._scope: CancelScope | None = None

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        thread = threading.Thread(target=self._serve, name="inprocess-abort", daemon=True)
        with self.watchdog.running():
            thread.start()
            try:
                yield
            finally:
                self.orders.put(None)
                thread.join()

    def scope(self, handler: AbortHandler) -> CancelScope:
        """The last one must be closed."""
        self._scope = CancelScope(self, handler)
        return self._scope

    def _serve(self) -> None:
        while order := self.orders.get():
            try:
                order()
            except Exception:
                logging.getLogger("inprocess").exception("inprocess: an abort failed.")

    def review_extension(self) -> None:
        if self._scope and not self._scope.stopping and self.orders.qsize() < 2:
            self.orders.put(self._scope.handler.review_extension)

    def stalled(self) -> None:
        if self._scope:
            self._scope.stall()

    def ctrl_c(self) -> None:
        if self._scope:
            self._scope.ctrl_c = True
            self._scope.stop()

    def _catch_up(self) -> None:
        """After a pause, holds user code back until this rank knows whether it is still in."""
        self.watchdog.refresh()  # The thread runs again, and may take the GIL next.
        if not self._behind():
            return
        deadline, scope = time.monotonic() + 2, self._scope
        while time.monotonic() < deadline and (
            self._behind() or (scope and scope.stopping and not scope.begun and not scope.atomics)
        ):
            time.sleep(0.001)
