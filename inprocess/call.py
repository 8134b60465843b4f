"""What the wrapped function can ask of the wrapper."""

import operator
from contextlib import AbstractContextManager, nullcontext
from threading import get_ident
from time import monotonic
from typing import TYPE_CHECKING, Protocol

from inprocess._watchdog.guard import Scope
from inprocess._watchdog.interrupt import RankShouldRestart
from inprocess._watchdog.watchdog import Pulse
from inprocess.state import Restart, State

if TYPE_CHECKING:
    from torch.distributed import Store

__all__ = ["CallWrapper"]


class _Attempt(Protocol):
    scope: Scope

    def store(self) -> "Store": ...
    def excuse(self, change: int) -> None: ...
    def synchronize(self) -> None: ...


class CallWrapper:
    """Given to the parameter annotated with it, or named `inprocess_call_wrapper`.

    Each attempt gets a new one. Only the wrapper makes them.
    """

    def __init__(
        self, state: State, last_restart: Restart | None = None, attempt: _Attempt | None = None
    ) -> None:
        self._state, self._last_restart, self._attempt = state, last_restart, attempt
        self._pulse = attempt.scope.pulse if attempt else Pulse()
        self._store: Store | None = None

    @property
    def iteration(self) -> int:
        """The attempt's number, from 0."""
        return self._state.iteration

    @property
    def state(self) -> State:
        return self._state

    @property
    def last_restart(self) -> Restart | None:
        """Why the attempt before ended; `None` in the first."""
        return self._last_restart

    @property
    def store(self) -> "Store":
        """A store that the attempt's ranks share, empty at its start."""
        if self._store is None:
            from torch.distributed import HashStore

            self._store = self._attempt.store() if self._attempt else HashStore()
        return self._store

    def ping(self, step: int | None = None) -> None:
        """Reports progress. After an attempt's first ping, only pings count as progress."""
        self._pulse.pinged = monotonic()
        if step is not None:
            self._pulse.step = operator.index(step)

    def atomic(self) -> AbstractContextManager[None]:
        """Holds a restart off until the block ends. Once one is under way, entry raises."""
        return _Atomic(self._attempt) if self._attempt else nullcontext()

    def disable_hang_protection(self) -> AbstractContextManager[None]:
        """Suspends both timeouts for the block, here and on the ranks that may wait for it."""
        return _Excused(self._attempt) if self._attempt else nullcontext()


# Classes, not generators: no interrupt lands in this file, but one could in contextlib.
class _Atomic:
    __slots__ = ("_attempt",)

    def __init__(self, attempt: _Attempt) -> None:
        self._attempt = attempt

    def __enter__(self) -> None:
        scope, thread = self._attempt.scope, get_ident()
        depth = scope.atomics.get(thread, 0)
        if not depth:
            self._attempt.synchronize()
        scope.atomics[thread] = depth + 1
        if scope.stopping and not depth:
            scope.atomics.pop(thread, None)
            raise RankShouldRestart

    def __exit__(self, *exception: object) -> None:
        atomics, thread = self._attempt.scope.atomics, get_ident()
        if (depth := atomics.get(thread, 0)) > 1:
            atomics[thread] = depth - 1
        else:
            atomics.pop(thread, None)


class _Excused:
    __slots__ = ("_attempt",)

    def __init__(self, attempt: _Attempt) -> None:
        self._attempt = attempt

    def __enter__(self) -> None:
        self._attempt.excuse(+1)

    def __exit__(self, *exception: object) -> None:
        self._attempt.excuse(-1)
