"""The one place where code that was handed no `CallWrapper` finds the running one."""

from collections.abc import Callable
from typing import Any

from inprocess.call import CallWrapper

_running: list[CallWrapper] = []


def current() -> CallWrapper:
    """The running attempt's `CallWrapper`, on any thread.

    Outside a wrapped call it is that of a disabled wrapper, so the script runs under plain Python.
    """
    for call in _running[-1:]:
        return call
    from inprocess._restart import plain  # It imports torch.

    return plain.unwrapped()


def serve(function: Callable[[CallWrapper], Any], call: CallWrapper) -> Any:
    """Calls `function`, with `call` as the current one."""
    _running.append(call)
    try:
        return function(call)
    finally:
        _running.remove(call)
