"""Asynchronous exceptions: the only module that thinks about them, or about signal handlers.

On the main thread, one real-time signal does two jobs. Tripped with `interrupt_main`, its handler
runs as soon as the thread executes bytecode and disturbs no system call: that is the probe for
progress. Sent with `pthread_kill`, it also breaks sleeps, locks and socket calls, and the handler
raises `RankShouldRestart`. Other threads cannot handle signals, so there the exception is set with
`PyThreadState_SetAsyncExc`, which waits for the next bytecode.

The exception is held back where it would do harm: in an import, which it can poison for good; in
code that is marked as protected; in a finalizer, a garbage collector's callback or logging, which
would swallow it or keep a lock; between a condition's lock and its `with` block; and while the
function is handling an exception, so that `finally` blocks finish. The sender keeps trying.
"""

import _thread
import contextlib
import ctypes
import gc
import logging
import operator
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from types import FrameType
from typing import Any, TypeVar

import attrs

from inprocess._os import clock, introspection, marks, sockets

T = TypeVar("T")

_SIGNAL: Any = signal.SIGRTMIN + 8
_FINALIZERS = "weakref", "_weakrefset", "torch.utils.weak", "multiprocessing.util"
"""Their callbacks run as `__del__` does. What those call may block, and stays interruptible."""
_LOCKS = "threading", "multiprocessing.synchronize"
_LONGEST_LOCKING = 0.5
_MOST_SWALLOWED = 3
_LONGEST_ABORT = 5.0
_native_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(
    ("PyOS_getsig", ctypes.pythonapi)
)
"""Null for the default action. `signal.getsignal` misses a handler that native code has set."""

marks.fragile(sys.modules["_frozen_importlib"])
marks.fragile(sys.modules["_frozen_importlib_external"])


class RankShouldRestart(BaseException):
    """Unwinds the function because the attempt has ended. If you catch it, raise it again."""


def history(
    error: BaseException | None, ignore: BaseException | None = None
) -> list[BaseException]:
    """`error` and the exceptions that led to it, oldest first, back to but without `ignore`."""
    chain: list[BaseException] = []
    while error is not None and error is not ignore and not any(error is e for e in chain):
        chain.append(error)
        error = error.__cause__ or error.__context__
    return chain[::-1]


@attrs.define
class Demand:
    """A standing request that the function unwind."""

    patient_until: float
    """Until then, its exception handlers are left to finish."""
    aborted: threading.Event = attrs.Factory(threading.Event)
    seen: int = 0
    """How many exceptions it has been seen with. All but the last, it swallowed."""
    last: BaseException | None = None
    trips: int = 0
    locking: tuple[FrameType, float] | None = None
    """The frame in which it was last seen taking or freeing a lock, and since when."""

    def awaits_lock(self, frame: FrameType) -> bool:
        """Whether an exception in `frame` could leave a lock taken, as a DataLoader's queues have.

        These locks are entered through Python, so the handler can run just after one is taken. It
        cannot tell that from a wait for the lock, except that a wait lasts.
        """
        before, self.locking = self.locking, None
        if frame.f_globals.get("__name__") not in _LOCKS:
            return False
        if frame.f_code.co_name not in ("__enter__", "__exit__"):
            return False
        since = before[1] if before and before[0] is frame else clock.now()
        if clock.now() - since < _LONGEST_LOCKING:
            self.locking = frame, since
        return self.locking is not None


@marks.protected
class Interrupter:
    """Probes and interrupts the thread that makes it."""

    def __init__(self, catch_up: Callable[[], None], behind: Callable[[], bool]) -> None:
        self.on_main = threading.current_thread() is threading.main_thread()
        self.signum = _SIGNAL if self.on_main else 0
        """The signal whose handler holds user code back, if that has one."""
        self.demand: Demand | None = None
        self.ambient = sys.exception()
        """What the caller of the wrapper was already handling."""
        self.answered_at = 0.0
        """When the main thread last ran the handler. A flag could be cleared before it is read."""
        self._catch_up, self._behind, self._wakeup_fd = catch_up, behind, -1
        self.thread, self._pid = threading.get_ident(), os.getpid()
        self._native_id = threading.get_native_id()
        self._cpu_clock, self._cpu_time = time.pthread_getcpuclockid(self.thread), 0
        self.inside = False
        """`inside` holds while user code runs."""
        self._sending = threading.Lock()
        self._errand: Callable[[], None] | None = None

    @contextlib.contextmanager
    def installed(self, wakeup_fd: int) -> Iterator[None]:
        """While no one else has asked for them, signal numbers are written to `wakeup_fd`."""
        with contextlib.ExitStack() as undo:
            if self.on_main:
                _install(_SIGNAL, self._handle, undo)
                if not _native_handler(signal.SIGCONT):
                    _install(signal.SIGCONT, self._handle, undo)
                if not _native_handler(signal.SIGURG):
                    _install(signal.SIGURG, self._handle, undo)
                    signal.siginterrupt(signal.SIGURG, False)
                if not _native_handler(signal.SIGTSTP):
                    _install(signal.SIGTSTP, self._defer_halt, undo)
                self._wakeup_fd = wakeup_fd
                undo.callback(self._release_wakeup)
                self._claim_wakeup()
            yield

    def defers_halt(self) -> bool:
        """Whether it falls to the watchdog to stop the process after SIGTSTP."""
        return signal.getsignal(signal.SIGTSTP) == self._defer_halt

    def halt(self) -> None:
        """Stops the process, so that the main thread runs the handler first when it goes on.

        SIGCONT would come too late, since any thread may take it. No bytecode runs between the two
        calls, and this thread stops before the second returns, so it keeps the GIL throughout.
        """
        stop = partial(signal.pthread_kill, threading.get_ident(), signal.SIGSTOP)
        list(map(operator.call, [partial(_thread.interrupt_main, _SIGNAL), stop]))

    def call(self, fn: Callable[[], T]) -> T:
        """Only code under this frame is ever interrupted."""
        if self.on_main:
            self._claim_wakeup()  # An event loop lets go of it without putting ours back.
        try:
            try:
                self.inside = True
                if self._behind():
                    self.probe()
                return fn()
            finally:
                self._leave()
        finally:
            self._leave()  # Off the main thread, one exception may have been on its way.

    def probe(self) -> None:
        """Has the main thread run the handler at its next bytecode."""
        if self.on_main:
            _thread.interrupt_main(_SIGNAL)

    def probe_on_break(self, fd: int) -> None:
        """Has the kernel probe when this idle socket breaks, even while the process is stopped.

        The main thread then runs the handler before any bytecode, whichever thread takes SIGCONT.
        SIGURG serves because it is ignored once the handler is gone.
        """
        if signal.getsignal(signal.SIGURG) == self._handle:
            sockets.signal_on_event(fd, signal.SIGURG, self._native_id)

    def run_when_safe(self, errand: Callable[[], None]) -> None:
        """On the main thread, if it stands where an exception could be raised. Else not at all."""
        self._errand = errand
        self.probe()

    def progressed(self, since: float) -> bool:
        """Off the main thread, since the last call."""
        if self.on_main:
            return self.answered_at >= since
        before, self._cpu_time = self._cpu_time, time.clock_gettime_ns(self._cpu_clock)
        return self._cpu_time != before

    def is_user_thread(self) -> bool:
        """Whether the calling thread is this one, in the middle of user code."""
        return self.inside and threading.get_ident() == self.thread

    def stack(self) -> list[FrameType]:
        """The frames of the user code that the thread runs, innermost first.

        On that thread, a variable that held the list would keep them all, with their tensors.
        """
        return _of_user_code(
            introspection.callers(introspection.innermost_frames().get(self.thread))
        )

    def importing(self) -> bool:
        return any(map(_is_fragile, self.stack()))

    def in_debugger(self) -> bool:
        bdb = sys.modules.get("bdb")
        return bdb is not None and any(frame.f_globals is vars(bdb) for frame in self.stack())

    def exception(self) -> BaseException | None:
        """What the thread is handling now."""
        error = introspection.exception_of(self.thread)
        return None if error is self.ambient else error

    def send(self) -> None:
        if self.on_main:
            signal.pthread_kill(self.thread, _SIGNAL)
            return
        with self._sending:
            if self._may_raise(self.stack(), self.exception()):
                thread, error = ctypes.c_ulong(self.thread), ctypes.py_object(RankShouldRestart)
                ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, error)

    def _leave(self) -> None:
        with self._sending:
            self.inside = False

    def _claim_wakeup(self) -> bool:
        """Returns whether the descriptor is ours."""
        previous = signal.set_wakeup_fd(self._wakeup_fd, warn_on_full_buffer=False)
        if previous not in (-1, self._wakeup_fd):
            signal.set_wakeup_fd(previous, warn_on_full_buffer=False)
        return previous == self._wakeup_fd

    def _release_wakeup(self) -> None:
        if (current := signal.set_wakeup_fd(-1)) != self._wakeup_fd:
            signal.set_wakeup_fd(current, warn_on_full_buffer=False)

    def _defer_halt(self, signum: int, frame: FrameType | None) -> None:
        """Has SIGTSTP do as usual only where no watchdog hears of it, as in a forked child."""
        if os.getpid() != self._pid or not self._claim_wakeup():
            signal.signal(signum, signal.SIG_DFL)
            signal.raise_signal(signum)
            signal.signal(signum, self._defer_halt)

    def _handle(self, signum: int, frame: FrameType | None) -> None:
        stack = _of_user_code(introspection.callers(frame))
        # Our own waits for other ranks run bytecode, but are no more progress than torch's.
        if not any(entry in marks.polling for entry in stack):
            self.answered_at = time.monotonic()
        if os.getpid() != self._pid or not self.inside:
            return
        if _is_protected(stack):
            # It may hold a lock here, or be in this handler already. After a pause, trip the
            # signal again until it is out.
            for _ in map(_thread.interrupt_main, [_SIGNAL] * self._behind()):
                return
            return
        errand, self._errand = self._errand, None
        if errand and _is_safe(stack):
            errand()
        self._catch_up()
        if not (demand := self.demand) or not self._may_raise(stack, self.exception()):
            return
        # A collective that NCCL aborts returns garbage, which no code may see meanwhile.
        demand.aborted.wait(_LONGEST_ABORT)
        error = RankShouldRestart()
        if demand.seen > _MOST_SWALLOWED:
            # A loop that swallows everything: trip the signal again, with no call after it that
            # would run the handler here, so that the next one lands outside the loop's `try`.
            # Python 3.12 counts the jump out of a handler as inside, so every third is let pass.
            demand.trips += 1
            for _ in map(_thread.interrupt_main, [_SIGNAL]):
                if demand.trips % 3 == 0:
                    return
                raise error
        raise error

    def _may_raise(self, stack: list[FrameType], handling: BaseException | None) -> bool:
        if not (demand := self.demand) or not self.inside or not _is_safe(stack):
            return False
        if demand.awaits_lock(stack[0]):
            return False
        oldest = next(iter(history(handling, self.ambient)), None)
        if oldest is None or oldest is not demand.last:
            demand.seen, demand.last = demand.seen + 1, oldest
        patient = demand.seen <= _MOST_SWALLOWED and clock.now() < demand.patient_until
        return oldest is None or not patient


def _of_user_code(frames: list[FrameType]) -> list[FrameType]:
    codes, entry = [frame.f_code for frame in frames], Interrupter.call.__code__
    return frames[: next((depth for depth, code in enumerate(codes) if code is entry), 0)]


def _is_protected(stack: list[FrameType]) -> bool:
    for frame in stack:
        if frame in marks.interruptible:
            return False
        if frame in marks.protected:
            return True
    return not stack


def _is_fragile(frame: FrameType) -> bool:
    return frame in marks.fragile


def _is_safe(stack: list[FrameType]) -> bool:
    if _is_protected(stack) or stack[0].f_globals.get("__name__") in _FINALIZERS:
        return False
    of_collector = [getattr(callback, "__code__", None) for callback in gc.callbacks]
    return not any(
        frame.f_code.co_name == "__del__"
        or frame.f_code in of_collector
        or frame.f_globals is vars(logging)
        or _is_fragile(frame)
        for frame in stack
    )


def _install(signum: int, handler: Callable[..., None], undo: contextlib.ExitStack) -> None:
    previous = signal.signal(signum, handler)
    undo.callback(signal.signal, signum, signal.SIG_DFL if previous is None else previous)
