"""The user's own resets."""

import inspect
from collections.abc import Callable
from typing import TypeVar

from inprocess._interfaces.participant import Participant
from inprocess.state import State

Reset = Callable[[State, State], object]
R = TypeVar("R", bound=Reset)

_registered: list[Reset] = []


def register_reset(reset: R) -> R:
    """Has `reset(before, after)` called between any two attempts in this process.

    It runs on the function's thread, after the built-in resets. If it raises, this rank leaves.
    """
    try:
        inspect.signature(reset).bind(None, None)
    except TypeError:
        raise TypeError(f"{reset!r} must take two states: (before, after).") from None
    if reset not in _registered:
        _registered.append(reset)
    return reset


class UserResets(Participant):
    """Calls the functions that were given to `register_reset`."""

    def reset(self, before: State | None, after: State) -> None:
        if before:
            for reset in list(_registered):
                reset(before, after)
