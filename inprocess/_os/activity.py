"""Tells whether this process and its children do any work, or only sleep and poll."""

import contextlib
import time

import psutil

_LEAST_SHARE = 0.1  # Of one core. A loop that polls every millisecond takes a third of that.
_LEAST_BYTES = 1 << 14


class Activity:
    """Compares their use of the CPU and of storage from one look to the next."""

    def __init__(self) -> None:
        self._at, (self._own, self._others, self._bytes) = time.monotonic(), _usage()

    def has_worked(self, spins: bool = False) -> bool:
        """Since the last call. The calling thread is not counted, nor any here if one `spins`."""
        now, (own, others, moved) = time.monotonic(), _usage()
        used = abs(others - self._others) + (0 if spins else own - self._own)
        worked = used > _LEAST_SHARE * (now - self._at) + 0.01
        self._at, self._own, self._others = now, own, others
        if abs(moved - self._bytes) >= _LEAST_BYTES:  # A slow download adds up.
            self._bytes, worked = moved, True
        return worked


def _usage() -> tuple[float, float, int]:
    """The CPU's seconds here and in the children, and the bytes that all have moved."""
    me = psutil.Process()
    children, seconds, moved = me.children(recursive=True), sum(me.cpu_times()[2:4]), 0
    for process in [*children, me]:
        with contextlib.suppress(psutil.Error):
            seconds += sum(process.cpu_times()[:4]) if process is not me else 0
            counters = process.io_counters()
            moved += counters.read_bytes + max(counters.write_bytes, counters.write_chars)
    return time.process_time() - time.thread_time(), seconds, moved
