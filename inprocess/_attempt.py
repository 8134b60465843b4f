"""One attempt on one rank: from its store to the function, and back out through the abort."""

import contextlib
import functools
import os
import threading
import time
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any, Literal, NoReturn

import torch.distributed as dist

from inprocess import _blame, _text
from inprocess._membership import messages as m
from inprocess._rank import Rank, log
from inprocess._torch import errors, nccl
from inprocess._torch.stores import AttemptStore
from inprocess._watchdog.guard import Scope
from inprocess._watchdog.interrupt import history, stack
from inprocess.abort import AbortTorchDistributed
from inprocess.call import CallWrapper
from inprocess.compose import flatten
from inprocess.exception import HealthCheckError, InternalError, RestartAbort, RestartError
from inprocess.state import Restart, State

Function = Callable[[CallWrapper], Any]


class Attempt:
    def __init__(self, rank: Rank, state: State, plan: m.Plan, start: m.Start) -> None:
        self.state = state
        self.scope = rank.guard.scope(self)
        self.result: Any = None
        self.exit: SystemExit | None = None
        self.error: BaseException | None = None
        self.reading = _blame.Reading()
        self.stopped_at = 0.0
        self._rank = rank
        self._store = AttemptStore(
            start.address, start.port, state.active_rank, plan.active_world_size
        )
        self._explained = self._was_running = self._was_waiting = self._ended = False
        self._unhealthy = False
        self._excusing = threading.Lock()
        self._where: list[traceback.FrameSummary] = []
        rank.torch.begin(self._store)
        rank.environment.set(
            {
                "RANK": plan.rank,
                "WORLD_SIZE": plan.active_world_size,
                "MASTER_ADDR": start.address,
                "MASTER_PORT": start.port,
            }
        )
        rank.attempt = self.scope
        rank.session.refresh()

    def run(self, function: Function, on_entry: Callable[[], Restart | None]) -> bool:
        """Returns whether this rank did its part. What it raises, the rank must leave for."""
        pid = os.getpid()
        try:
            self._run(function, on_entry)
        except BaseException as error:
            if os.getpid() != pid or not self._can_restart_after(error):
                raise
            if not self.exit:
                self._failed(error)
                return False
        return not self.scope.stopping

    def end(self, aborted: bool) -> None:
        """Aborts if need be, and frees all that the attempt made."""
        if self._ended:
            return
        self._ended, self._rank.attempt = True, None
        if aborted:
            self.scope.stop()
        self.scope.close()
        self.excuse(-self.scope.pulse.excused)
        self._rank.torch.end(aborted or self.scope.stopping, self._collect)
        self._store.close()

    def let_go(self) -> None:
        """Even without their locals, a traceback's frames hold closures, and so perhaps a model."""
        held = self.error is not None or self.result is not None or self.exit
        self.error = self.result = self.exit = None
        self.reading = _blame.Reading()
        if held:
            self._rank.collector.collect()

    def report(self) -> m.Report:
        scope, reading = self.scope, self.reading
        suspect: Literal["no", "busy", "idle"] = "no"
        if self._was_running and not self._was_waiting and not reading.waiting:
            suspect = "idle" if scope.idle >= self._rank.guard.watchdog.soft / 2 else "busy"
        stalled = scope.stalled and reading.kind in ("none", "broken")
        return m.Report(
            self.state.iteration,
            "stalled" if stalled else reading.kind,
            _text.exception(reading.error) if reading.error is not None else "",
            _blame.signature(reading.error) if reading.error is not None else "",
            suspect,
            scope.pulse.step,
        )

    def explain(self) -> None:
        """Logs the traceback, once. For the rank that caused the restart."""
        if self._explained:
            return
        self._explained, title = True, f"inprocess: attempt {self.state.iteration}: {self._me}"
        if self.reading.error is not None:
            error, frames = self.reading.error, self.reading.error.__traceback__
            while frames and frames.tb_next and _is_ours(frames.tb_frame.f_code.co_filename):
                frames = frames.tb_next
            log.error("%s raised:", title, exc_info=(type(error), error, frames))
        elif theirs := [entry for entry in self._where[::-1] if not _is_ours(entry.filename)]:
            stack = "".join(traceback.format_list(theirs)).rstrip()
            log.error("%s was here (most recent call last):\n%s", title, stack)

    # What `CallWrapper` needs.

    def store(self) -> dist.Store:
        return self._store.view("user")

    def excuse(self, change: int) -> None:
        pulse = self.scope.pulse
        with self._excusing:
            before, pulse.excused = pulse.excused, max(0, pulse.excused + change)
            if bool(before) != bool(pulse.excused):
                self._rank.guard.watchdog.watch()
                self._rank.session.say(m.Excuse(bool(pulse.excused)))

    synchronize = staticmethod(nccl.synchronize)

    # What `Scope` needs, on the abort thread.

    def announce(self, scope: Scope, frame: FrameType | None) -> None:
        self.stopped_at = self.stopped_at or time.monotonic()
        if frame:
            self._was_running = True
            self._was_waiting = (
                scope.pulse.covered or errors.is_waiting(frame) or nccl.device_is_busy()
            )
            frames = ((entry, entry.f_lineno) for entry in stack(frame))
            self._where = traceback.StackSummary.extract(frames, lookup_lines=False)
        with contextlib.suppress(InternalError):
            if scope.ctrl_c:
                self._rank.session.say(m.Quit("was interrupted (KeyboardInterrupt)"))
            elif scope.stalled:
                self._rank.session.say(m.Fault())

    def abort(self) -> None:
        for hook in flatten([self._rank.setup.hooks["abort"], AbortTorchDistributed()]):
            try:
                hook(self.state)
            except BaseException:
                log.exception(
                    "inprocess: an abort hook failed on %s; the restart goes on.", self._me
                )

    def break_waits(self, devices: bool = True) -> None:
        self._rank.torch.break_waits(devices)

    @property
    def _me(self) -> m.Peer:
        return self._rank.meeting.me

    def _run(self, function: Function, on_entry: Callable[[], Restart | None]) -> None:
        rank, scope, state = self._rank, self.scope, self.state
        timeout, active = rank.setup.config.barrier_timeout, state.active_rank is not None
        if active:
            self._await(functools.partial(self._store.connect, rank.server, timeout))
        restart = on_entry()
        rank.run_hooks("initialize", state, scope)
        self._check_health()
        if active:
            self._await(functools.partial(self._store.barrier, timeout))
            call = CallWrapper(state, restart, self)
            self.result = rank.call(scope, functools.partial(function, call))
            rank.call(scope, nccl.synchronize)

    def _await(self, others: Callable[[], None]) -> None:
        self.scope.pulse.covered = True
        try:
            with self._rank.torch.quiet.during("entry"):
                self._rank.call(self.scope, others)
        finally:
            self.scope.pulse.covered = False

    def _check_health(self) -> None:
        try:
            self._rank.run_hooks("health_check", self.state, self.scope)
        except Exception as error:
            if self.scope.begun and any(map(_blame.is_echo, self._history(error))):
                raise
            self._unhealthy = True
            raise_unhealthy(error)

    def _history(self, error: BaseException) -> list[BaseException]:
        return history(error, self._rank.guard.interrupter.ambient)

    def _can_restart_after(self, error: BaseException) -> bool:
        chain = self._history(error)
        for link in chain:
            if isinstance(link, KeyboardInterrupt | RestartAbort):
                raise link
        if self._unhealthy:
            return False
        if _blame.is_echo(chain[0]):
            return True
        # A `finally` block that failed on the broken group does not undo an exit.
        if exit := next((link for link in chain if isinstance(link, SystemExit)), None):
            if exit.code not in (0, None):
                raise exit
            self.exit = exit if exit is error else None
            return True
        return isinstance(error, Exception) or errors.is_checkpoint_error(error) or self.scope.begun

    def _failed(self, error: BaseException) -> None:
        scope, chain = self.scope, self._history(error)
        late = scope.begun and not any(link is scope.handling for link in chain)
        self.stopped_at = self.stopped_at or time.monotonic()
        self.error = error
        self.reading = _blame.read(error, self._rank.guard.interrupter.ambient, late)
        if not scope.stopping:
            self._rank.session.say(m.Fault())

    def _collect(self) -> None:
        _blame.release_frames(self.error, self._rank.guard.interrupter.ambient)
        self._rank.collector.collect()


def _is_ours(file: str) -> bool:
    return file.startswith(os.path.dirname(__file__) + os.sep)


def raise_unhealthy(error: Exception) -> NoReturn:
    """The stock checks' own errors keep their type."""
    if isinstance(error, RestartError):
        raise error
    raise HealthCheckError(_text.exception(error)) from error
