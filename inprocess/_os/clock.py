"""A monotonic clock that stands still while the job is suspended.

It is for timeouts. Leases stay on the real clock, since the other hosts may not be suspended.
"""

import math
import time
from typing import NamedTuple


class _Suspensions(NamedTuple):
    """Replaced as one, so that a reader needs no lock."""

    ended: int = 0
    seconds: float = 0.0
    since: float = math.inf


_state = _Suspensions()


def now() -> float:
    state = _state
    return min(time.monotonic(), state.since) - state.seconds


def suspended() -> float:
    """The seconds for which it has stood still, in all."""
    state = _state
    return state.seconds + max(0.0, time.monotonic() - state.since)


def resumptions() -> int:
    return _state.ended


def stands() -> bool:
    return _state.since < math.inf


def stop() -> None:
    global _state
    _state = _state._replace(since=min(_state.since, time.monotonic()))


def start() -> None:
    global _state
    if stands():
        _state = _Suspensions(_state.ended + 1, suspended())
