"""Tells whether this process and its children do any work, or only sleep and poll."""

import contextlib
import time

import psutil

_LEAST_SHARE = 0.1  # Of one core. A loop that polls every millisecond takes a third of that.
_LEAST_BYTES = 1 << 14


class Activity:
    """Compares their use of the CPU and of storage from one look to the next."""

    def __init__(self) -> None:
        self._at, (self._seconds, self._bytes) = time.monotonic(), _usage()

    def has_worked(self) -> bool:
        """Since the last call, which must have been on the same thread. That one is not counted."""
        now, (seconds, moved) = time.monotonic(), _usage()
        worked = abs(seconds - self._seconds) > _LEAST_SHARE * (now - self._at) + 0.01
        self._at, self._seconds = now, seconds
        if abs(moved - self._bytes) >= _LEAST_BYTES:  # A slow download adds up.
            self._bytes, worked = moved, True
        return worked


def _usage() -> tuple[float, int]:
    me = psutil.Process()
    seconds, moved = 0.0, 0
    for process in [*me.children(recursive=True), me]:
        with contextlib.suppress(psutil.Error):
            seconds += sum(process.cpu_times()[:4])
            counters = process.io_counters()
            moved += counters.read_bytes + max(counters.write_bytes, counters.write_chars)
    return seconds - time.thread_time(), moved
