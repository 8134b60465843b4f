"""What the wrapped function can ask of the wrapper."""

import logging
import math
import operator
from collections.abc import Iterable
from contextlib import AbstractContextManager
from threading import get_ident
from time import monotonic
from typing import TYPE_CHECKING, Any, Protocol, get_args

from inprocess._membership.protocol.safe_points import SafePointCounter
from inprocess._watchdog.interrupt import RankShouldRestart
from inprocess._watchdog.scope import Gate
from inprocess.config import FaultToleranceConfig
from inprocess.exception import RestartError
from inprocess.groups import StatelessGroups
from inprocess.memory import _remember
from inprocess.rank_assignment._layout import Axis, Layout
from inprocess.state import Restart, State
from inprocess.timeouts import Timeouts

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup, Store

    from inprocess.memory._capture.cache import SnapshotCache
    from inprocess.memory._replication.placement import Placement

__all__ = ["CallWrapper"]


class _SafePoints(Protocol):
    counter: SafePointCounter
    should_stop: bool

    def consider(self) -> None: ...


class _Attempt(Protocol):
    @property
    def halt(self) -> _SafePoints: ...
    @property
    def scope(self) -> Gate: ...
    @property
    def config(self) -> FaultToleranceConfig: ...
    @property
    def timeouts(self) -> Timeouts: ...
    @property
    def cache(self) -> "SnapshotCache": ...
    def placement(self) -> "Placement": ...
    def limits_changed(self) -> None: ...
    def first_ping(self) -> None: ...
    def store(self) -> "Store": ...
    def group(self, ranks: Iterable[int], backend: str | None) -> "ProcessGroup | None": ...
    def excuse(self, change: int) -> None: ...
    def synchronize(self) -> None: ...


class CallWrapper:
    """Given to the parameter annotated with it, or named `inprocess_call_wrapper`.

    Each attempt gets a new one. Only the wrapper makes them.
    """

    def __init__(self, state: State, last_restart: Restart | None, attempt: _Attempt) -> None:
        self._state, self._last_restart, self._attempt = state, last_restart, attempt
        self._progress, self._counter = attempt.scope.progress, attempt.halt.counter
        self._timeouts, config = attempt.timeouts, attempt.config
        self._usual = config.soft_timeout or config.hard_timeout or math.inf
        self._fresh_until = 0.0
        self._layout: Layout | None = None
        self._atomic = _Atomic(attempt)

    @property
    def iteration(self) -> int:
        """The attempt's number, from 0."""
        return self._state.iteration

    @property
    def state(self) -> State:
        """This rank's place in this attempt."""
        return self._state

    @property
    def last_restart(self) -> Restart | None:
        """Why the attempt before ended; `None` in the first."""
        return self._last_restart

    @property
    def store(self) -> "Store":
        """A store that the attempt's ranks share, empty at its start."""
        return self._attempt.store()

    def ping(self, step: int | None = None) -> None:
        """Reports progress. After an attempt's first ping, only pings count as progress."""
        progress, now = self._progress, monotonic()
        before, progress.pinged = progress.pinged, now
        progress.pings += 1
        if step is not None:
            progress.reach(operator.index(step))
        if now - before > self._timeouts._longest_beat or now > self._fresh_until:
            self._note_ping(before, now)

    def _note_ping(self, before: float, now: float) -> None:
        """The rare part of a ping. The first of an attempt always comes here: `before` is 0."""
        self._timeouts._observe_ping(now - (before or self._progress.began), first=not before)
        if not before or now > self._fresh_until:
            self._refresh(now)
        if not before:
            self._attempt.first_ping()

    remember = _remember  # Not written here, where no restart could interrupt it.

    def safe_point(self) -> None:
        """Marks a place where the job may restart to take ranks in or out, or learn to stop.

        Every active rank must call it equally often, as at the end of each step.
        """
        counter = self._counter
        counter.reached += 1
        if counter.reached >= counter.halt_at:
            self._attempt.halt.consider()

    @property
    def should_stop(self) -> bool:
        """After `preemption_signal` on any rank, turns true on all at the same safe point."""
        return self._attempt.halt.should_stop

    @property
    def timeouts(self) -> Timeouts:
        """The heartbeat and section limits in force."""
        return self._timeouts

    def section(self, name: str) -> AbstractContextManager[None]:
        """Puts the block under the limit that `rank_section_timeouts` gives `name`, if any."""
        return _Section(self, name)

    def start_section(self, name: str) -> None:
        """Opens a section where no `with` block fits."""
        self._open(name)

    def end_section(self, name: str) -> None:
        """Closes it."""
        if name not in self._progress.sections:
            self._misuse(f"The section {name!r} is not open.")
            return
        now = self._progress.close(name, timeouts := self._timeouts)
        if now > self._fresh_until or timeouts._limits_sections:
            self._note_section(name, now)

    def _open(self, name: str) -> bool:
        if name in self._progress.sections:
            self._misuse(f"The section {name!r} is open already.")
            return False
        now = self._progress.open(name, timeouts := self._timeouts)
        if now > self._fresh_until or timeouts._limits_sections:
            self._note_section(name, now)
        return True

    def _note_section(self, name: str, now: float) -> None:
        """The watchdog finds short limits by itself. A long one must be known before it matters."""
        timeouts = self._timeouts
        longest = timeouts.rank_out_of_section_timeout or 0.0
        if name in (listed := timeouts.rank_section_timeouts):
            beat = timeouts.rank_heartbeat_timeout or timeouts.initial_rank_heartbeat_timeout
            longest = max(longest, listed[name] or math.inf, beat or 0.0)
        if longest > self._usual or now > self._fresh_until:
            self._refresh(now)

    def _refresh(self, now: float) -> None:
        """Moves the kernel timer from here, since the GIL may be held from the next line on."""
        self._fresh_until = now + min(self._usual / 100, 1)
        self._attempt.limits_changed()

    def _misuse(self, problem: str) -> None:
        if not self._attempt.config.skip_section_response:
            raise RestartError(problem)
        logging.getLogger("inprocess").warning("inprocess: %s", problem)

    def atomic(self) -> AbstractContextManager[None]:
        """Holds a restart off until the block ends. Once one is under way, entry raises."""
        return self._atomic

    def disable_hang_protection(self) -> AbstractContextManager[None]:
        """Suspends both timeouts for the block, here and on the ranks that may wait for it."""
        return _Excused(self._attempt)

    def stateless_group(
        self, ranks: Iterable[int], *, backend: str | None = None
    ) -> "ProcessGroup | None":
        """A group of `ranks`, in that order, that needs no default group.

        Its members must all call this; any other rank gets `None`. `backend` is "gloo" or "nccl",
        by default NCCL where there is a GPU.
        """
        return self._attempt.group(ranks, backend)

    def stateless_groups(self, layout: Layout, *, backend: str | None = None) -> StatelessGroups:
        """This rank's DP, PP, CP and TP groups. Every active rank must call this."""
        rank, size = self._state.rank, self._state.active_world_size or 0
        self._layout = layout
        groups: dict[str, Any] = {
            axis: self.stateless_group(layout.group(axis, rank, size), backend=backend)
            for axis in get_args(Axis)
        }
        return StatelessGroups(**groups, coordinates=layout.coordinates(rank))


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

    def __exit__(self, kind: object, error: object, frames: object) -> None:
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


class _Section:
    __slots__ = ("_call", "_name", "_opened")

    def __init__(self, call: CallWrapper, name: str) -> None:
        self._call, self._name = call, name

    def __enter__(self) -> None:
        self._opened = self._call._open(self._name)

    def __exit__(self, kind: object, error: object, frames: object) -> None:
        if self._opened:
            self._call.end_section(self._name)
