"""Turns `preemption_signal` into a request to stop at a safe point."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from inprocess.exception import RestartError

_before: dict[int, Any] = {}


@contextlib.contextmanager
def handled(signum: signal.Signals, request: Callable[[], None]) -> Iterator[None]:
    """`request` runs between any two bytecodes of the main thread, so it may take no lock."""
    if threading.current_thread() is not threading.main_thread():
        raise RestartError("preemption_signal needs the wrapped call on the main thread.")
    previous = signal.getsignal(signum) or signal.SIG_DFL

    def handle(signum: int, frame: FrameType | None) -> None:
        request()
        if callable(previous) and previous is not signal.default_int_handler:
            previous(signum, frame)

    _before[signum] = previous
    signal.signal(signum, handle)
    try:
        yield
    finally:
        _restore()


def _restore() -> None:
    while _before:
        signal.signal(*_before.popitem())


os.register_at_fork(after_in_child=_restore)  # Or a worker could not be terminated.
