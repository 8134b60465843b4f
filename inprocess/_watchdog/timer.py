"""A kernel timer that ends this process even if it is stopped or the GIL is held."""

import ctypes
import faulthandler
import math
import os
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager

# PyDLL keeps the GIL: these calls are quick, and a thread that let go of it might not get it back.
_libc = ctypes.PyDLL(None, use_errno=True)
_librt = _libc if hasattr(_libc, "timer_create") else ctypes.PyDLL("librt.so.1", use_errno=True)
_TIMER_ABSTIME, _SIGEV_SIGNAL, _SIGEV_THREAD_ID = 1, 0, 4
_SIGNAL_FOR_STACKS = signal.SIGRTMIN + 10
_SIGNAL_FOR_PID_1 = signal.SIGRTMIN + 9


class _SigEvent(ctypes.Structure):
    """Linux's `struct sigevent`."""

    _fields_ = (
        ("value", ctypes.c_void_p),
        ("signo", ctypes.c_int),
        ("notify", ctypes.c_int),
        ("thread", ctypes.c_int),
        ("padding", ctypes.c_char * 44),
    )


class Timer:
    """A POSIX timer that sends a signal to the process, or to one thread."""

    def __init__(self, signum: int, thread: int = 0) -> None:
        self._id = ctypes.c_void_p()
        self._at = math.inf
        notify = _SIGEV_THREAD_ID if thread else _SIGEV_SIGNAL
        event = ctypes.byref(_SigEvent(signo=signum, notify=notify, thread=thread))
        if _librt.timer_create(time.CLOCK_MONOTONIC, event, ctypes.byref(self._id)) != 0:
            raise OSError(code := ctypes.get_errno(), f"timer_create: {os.strerror(code)}")

    def set(self, at: float) -> None:
        """`at` is on the monotonic clock. Infinity disarms."""
        if at != self._at:
            self._at = at
            seconds, nanoseconds = (0, 0) if at == math.inf else divmod(int(at * 1e9), 10**9)
            spec = (ctypes.c_long * 4)(0, 0, seconds, nanoseconds)
            _librt.timer_settime(self._id, _TIMER_ABSTIME, spec, None)

    def delete(self) -> None:
        _librt.timer_delete(self._id)


@contextmanager
def timer(signum: int = signal.SIGKILL) -> Iterator[Timer]:
    if signum == signal.SIGKILL and os.getpid() == 1:
        with _exits_at_once(_SIGNAL_FOR_PID_1), timer(_SIGNAL_FOR_PID_1) as stand_in:
            yield stand_in
        return
    made = Timer(signum)
    try:
        yield made
    finally:
        made.delete()


@contextmanager
def stack_timer(thread: int) -> Iterator[Timer]:
    """Prints all Python stacks without the GIL. It signals `thread`, to disturb no other's call."""
    made = Timer(_SIGNAL_FOR_STACKS, thread)
    faulthandler.register(_SIGNAL_FOR_STACKS, file=2)
    try:
        yield made
    finally:
        made.delete()
        faulthandler.unregister(_SIGNAL_FOR_STACKS)


@contextmanager
def _exits_at_once(signum: int) -> Iterator[None]:
    """A container's PID 1 survives its own SIGKILL, so there `_exit` itself is the handler."""
    install = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)(("signal", _libc))
    previous = install(signum, ctypes.cast(_libc._exit, ctypes.c_void_p))
    try:
        yield
    finally:
        install(signum, previous)
