"""One attempt on one rank: from its store to the function, and back out through the abort."""

import contextlib
import functools
import itertools
import json
import os
import time
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any, NoReturn

import msgspec
import torch.distributed as dist

from inprocess import _text
from inprocess._backends import nccl
from inprocess._backends.stateless import GroupMaker
from inprocess._diagnostics import blame, errors, stacks
from inprocess._launch.variables import MOST_RANKS
from inprocess._membership.protocol import messages as m
from inprocess._restart.extension import TimeoutExtension
from inprocess._restart.safe_points import SafePoints
from inprocess._restart.worker import Worker, log
from inprocess._torch import stores
from inprocess._torch.stores import AttemptStore
from inprocess._watchdog.interrupt import history
from inprocess._watchdog.scope import CancelScope
from inprocess.abort import AbortTorchDistributed
from inprocess.call import CallWrapper
from inprocess.compose import flatten
from inprocess.exception import HealthCheckError, RestartAbort, RestartError
from inprocess.memory._replication.placement import Placement
from inprocess.memory._restore import spares
from inprocess.state import Restart, State

Function = Callable[[CallWrapper], Any]

_LONGEST_UPDATE = 60.0


class Attempt:
    def __init__(self, rank: Worker, state: State, plan: m.Plan, start: m.Start) -> None:
        self.state = state
        self.scope = rank.guard.scope(self)
        self.result: Any = None
        self.exit: SystemExit | None = None
        ambient = rank.guard.interrupter.ambient
        self.evidence = blame.Evidence(plan.attempt, rank.rendezvous.me, ambient)
        self.stopped_at = 0.0
        self._rank = rank
        self._store = AttemptStore(
            start.address, start.port, state.active_rank, plan.active_world_size
        )
        self._ended = self._unhealthy = False
        self._groups: GroupMaker | None = None
        self._extension = TimeoutExtension(rank, self.scope.progress)
        self.cache = rank.cache
        self.cache.begin(state.active_rank is not None and rank.rendezvous.me.rank < MOST_RANKS)
        self.halt = SafePoints(rank.session, self.scope, self.cache)
        self._reductions, self._score = itertools.count(), plan.score
        self._saved: tuple[int | None, int | None] = None, None
        self.config, self.timeouts = rank.setup.config, rank.timeouts
        if state.active_rank is None:  # The active ranks' limits will be the newer.
            self.timeouts._changed_at = 0.0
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
        if self.state.active_rank is not None and not self.scope.stopping:
            self.evidence.returned()
        return not self.scope.stopping

    def end(self, aborted: bool) -> None:
        """Aborts if need be, and frees all that the attempt made."""
        if self._ended:
            return
        self._ended, self._rank.attempt = True, None
        if aborted:
            self.scope.stop()
        self.scope.close()
        self._extension.end()
        if not self.scope.stopping:  # Before the cache ends its threads by breaking all of Gloo.
            self._rank.torch.await_saves()
        self.cache.release(functools.partial(self.break_waits, devices=False))
        self._rank.torch.end(aborted or self.scope.stopping, self._collect)
        if aborted:
            self.cache.isolate()
        self._store.close()
        self._groups = self.timeouts._ranks = None
        self._rank.reporter.attempt_ended(time.monotonic() - (self.stopped_at or time.monotonic()))
        if aborted and self.state.rank == 0:
            self._saved = self._saved[0], self._rank.reporter.saved_iteration()

    def let_go(self) -> None:
        """Drops the exception and the result, which were kept in case this was the last attempt."""
        held = self.evidence.forget() or self.result is not None or self.exit
        self.result = self.exit = None
        if held:
            self._rank.collector.collect()

    def report(self) -> m.Report:
        progress, from_file = self.scope.progress, self.config.checkpoint_iteration_file
        first, step = self._saved if from_file else (progress.first_step, progress.step)
        report = self.evidence.report(self.scope)
        planned = stop.planned if (stop := self._rank.session.member.stop) else ""
        return msgspec.structs.replace(
            report, first_step=first, step=step, score=self._score, planned=planned
        )

    # What `CallWrapper` needs.

    def store(self) -> dist.Store:
        return self._store.view("user")

    def group(self, ranks: Iterable[int], backend: str | None) -> dist.ProcessGroup | None:
        torch, store = self._rank.torch, self._store
        if self._groups is None:
            view = store.view("groups")
            self._groups = GroupMaker(view, self.state.rank, store.world_size, torch.track)
        with torch.quiet.during("group"):
            return self._groups.make(ranks, backend)

    def placement(self) -> Placement:
        rank, scope = self._rank, self.scope
        return Placement(
            state=self.state,
            host=rank.rendezvous.me.host,
            policies=rank.setup.rules.chain.policies,
            store=functools.partial(self._store.view, "memory"),
            track=rank.torch.track,
            quiet=functools.partial(rank.torch.quiet.during, "group"),
            aborted=lambda: scope.begun,
            restarts=True,
        )

    def reduce(self, value: str, combine: stores.Combine) -> str:
        store = self._store.view(f"reduce{next(self._reductions)}")
        return stores.reduce(store, self.state.rank, self._store.world_size, value, combine)

    def excuse(self, change: int) -> None:
        self._extension.excuse(change)

    def limits_changed(self) -> None:
        self._extension.refresh()

    def first_ping(self) -> None:
        if os.getpid() == self._rank.guard.pid:
            self._rank.reporter.first_ping(self.scope.progress.step)

    synchronize = staticmethod(nccl.synchronize)

    # What `Scope` needs, on the abort thread.

    def announce(self, scope: CancelScope, frame: FrameType | None) -> None:
        self.stopped_at = self.stopped_at or time.monotonic()
        self._rank.torch.reserve.release()
        if frame:
            self.evidence.observe(frame, scope.progress.covered)
        if scope.ctrl_c:
            self._rank.session.say(m.Quit("was interrupted (KeyboardInterrupt)"))
        else:
            self._raise_alarm(scope)
        self._await_update(scope)

    def abort(self) -> None:
        for hook in flatten([self._rank.setup.hooks["abort"], AbortTorchDistributed()]):
            try:
                hook(self.state)
            except BaseException:
                me = self._rank.rendezvous.me
                log.exception("inprocess: an abort hook failed on %s; the restart goes on.", me)

    def break_waits(self, devices: bool = True) -> None:
        self._rank.torch.break_waits(devices)

    def review_extension(self) -> None:
        self._extension.review()

    waits_for_device = staticmethod(nccl.device_is_busy)

    def _run(self, function: Function, on_entry: Callable[[], Restart | None]) -> None:
        rank, scope, state = self._rank, self.scope, self.state
        timeout, active = rank.setup.config.barrier_timeout, state.active_rank is not None
        if active:
            self._await(functools.partial(self._store.connect, rank.server, timeout))
        restart = on_entry()
        if state.rank == 0:
            self._saved = rank.reporter.saved_iteration(missing=0), None
        rank.run_hooks("initialize", state, scope)
        self._check_health()
        if active:
            self._await(self._enter_together)
            self.timeouts._ranks = self
            call = CallWrapper(state, restart, self)
            scope.progress.begin(self.timeouts)
            self._call(functools.partial(function, call))
            rank.call(scope, nccl.synchronize)
        elif self.cache.snapshots():
            self._await(self._offer_memory)

    def _call(self, function: Callable[[], Any]) -> None:
        pid = os.getpid()
        try:
            self.result = self._rank.call(self.scope, function)
        except SystemExit as exit:
            if not exit.code and os.getpid() == pid:
                self._rank.call(self.scope, self.cache.finish)
            raise
        finally:
            self.cache.window.updating = False
        self._rank.call(self.scope, self.cache.finish)

    def _offer_memory(self) -> None:
        def await_key(store: dist.Store, key: str) -> bool:
            while not self._rank.session.wait(lambda member: member.verdict or member.stop, pause):
                if store.check([key]):
                    return True
            return False

        pause = 0.01
        with contextlib.suppress(dist.DistError):  # Rank 0 has failed, or the job is complete.
            self._store.connect(None, self.config.barrier_timeout)
            spares.offer(self.placement(), self.cache, await_key)

    def _await_update(self, scope: CancelScope) -> None:
        deadline = time.monotonic() + (self.config.soft_timeout or _LONGEST_UPDATE)

        def patient() -> bool:
            self._extension.review()
            return not (scope.stalled or scope.ctrl_c) and time.monotonic() < deadline

        self.cache.window.await_closing(patient)

    def _enter_together(self) -> None:
        """A promoted spare takes over the timeouts that the others have learned or set."""
        store, timeouts = self._store.view("timeouts"), self.timeouts
        if timeouts._changed_at:
            store.set("state", json.dumps(timeouts.state_dict()))
        self._store.barrier(self.config.barrier_timeout)
        if self.state.iteration and not timeouts._changed_at and store.check(["state"]):
            timeouts.load_state_dict(json.loads(store.get("state")))

    def _raise_alarm(self, scope: CancelScope) -> None:
        rank, dump = self._rank, self.config.timeout_dump
        chosen = scope.stalled and bool(scope.limit and scope.limit.section in dump.sections)
        if scope.stalled:
            rank.session.say(m.Fault(dump=dump.enabled and chosen))
        stop, me = rank.session.member.stop, rank.rendezvous.me
        if dump.enabled and (chosen or (stop and stop.dump)) and self.state.active_rank is not None:
            name = f"{rank.reporter.job}.{me.host}.attempt{self.state.iteration}.txt"
            sharers = sum(mate.host == me.host for mate in rank.session.member.contacts.mates)
            self.excuse(+1)
            stacks.dump(dump, name, str(me), max(sharers, 1))
            self.excuse(-1)

    def _await(self, others: Callable[[], None]) -> None:
        with self.scope.progress.waiting(), self._rank.torch.quiet.during("entry"):
            self._rank.call(self.scope, others)

    def _check_health(self) -> None:
        try:
            self._rank.run_hooks("health_check", self.state, self.scope)
        except Exception as error:
            if self.scope.begun and any(map(blame.is_secondary, self._history(error))):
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
        if blame.is_secondary(chain[0]):
            return True
        # A `finally` block that failed on the broken group does not undo an exit.
        if exit := next((link for link in chain if isinstance(link, SystemExit)), None):
            if exit.code not in (0, None):
                raise exit
            self.exit = exit if exit is error else None
            return True
        return isinstance(error, Exception) or errors.is_checkpoint_error(error) or self.scope.begun

    def _failed(self, error: BaseException) -> None:
        self.stopped_at = self.stopped_at or time.monotonic()
        self.evidence.caught(error, self.scope)
        if not self.scope.stopping:
            self._rank.session.say(m.Fault())

    def _collect(self) -> None:
        self.evidence.release_frames()
        self._rank.collector.collect()


def raise_unhealthy(error: Exception) -> NoReturn:
    """The stock checks' own errors keep their type."""
    if isinstance(error, RestartError):
        raise error
    raise HealthCheckError(_text.exception(error)) from error
