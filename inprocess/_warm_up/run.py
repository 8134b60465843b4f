"""A warm spare: runs the function up to its first step, alone, so that its imports are made and
its code is compiled before it is needed."""

import contextlib
import functools
import gc
import logging
import os
import socket
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import TYPE_CHECKING

import attrs
import torch
from torch.optim import Optimizer

from inprocess import _text
from inprocess._backends import silent
from inprocess._backends.scope import Scope
from inprocess._backends.stores import AttemptStore, Server
from inprocess._interfaces.participant import Context
from inprocess._membership.protocol import messages as m
from inprocess._os.introspection import is_library
from inprocess._process.process_changes import ProcessChanges
from inprocess._torch import compiler, generators
from inprocess._torch.patches import Patches
from inprocess._torch.steps import StepListener
from inprocess._warm_up import handover, isolation
from inprocess._warm_up.isolation import ReadOnlyFiles
from inprocess._watchdog.interrupt import RankShouldRestart
from inprocess._watchdog.progress import Limits
from inprocess._watchdog.scope import AbortHandler, CancelScope
from inprocess.call import CallWrapper
from inprocess.memory._keeper import MemoryKeeper
from inprocess.rank_assignment._groups import group_at
from inprocess.state import Mode, State
from inprocess.timeouts import Timeouts

if TYPE_CHECKING:
    from inprocess._restart.worker import Worker

Represent = Callable[[Callable[[], None]], contextlib.AbstractContextManager[None]]
"""Keeps this spare's place in the job during a block, and calls its argument when it is needed."""

_log = logging.getLogger("inprocess")


class WarmUp:
    """An attempt of this process alone, with a store of its own and groups that talk to nobody."""

    def __init__(self, worker: "Worker") -> None:
        self._worker, self._participants = worker, worker.participants

    def fetch(self, job: m.Standby, ends: Callable[[float], object]) -> bytes | None:
        """Waits until rank 0 has run a step, and returns what it has compiled."""
        return self._worker.handover.receive(job, ends)

    def run(self, spare: State, job: m.Standby, compiled: bytes, represent: Represent) -> bool:
        """Returns whether the function exited."""
        began, pid, exited = time.monotonic(), os.getpid(), False
        spare = attrs.evolve(
            spare, replica_group=group_at(self._worker.setup.rules.groups, job.group)
        )
        state, scope = _stand_in_state(spare, job), self._worker.abort_thread.scope()
        scope.handler = AbortHandler(self._participants.abort)
        files, patches = ReadOnlyFiles(self._worker.stack, self._is_spare), Patches()
        # A finalizer may write too, so the isolation lasts until all that the run made is freed.
        with represent(scope.stop), files.warming(), contextlib.ExitStack() as stack:
            stack.callback(patches.undo)
            try:
                self._run_alone(state, scope, compiled, patches)
            except BaseException as error:
                if os.getpid() != pid or isinstance(error, KeyboardInterrupt):
                    raise
                exited = isinstance(error, SystemExit)
                if scope.stalled or not scope.stopping:
                    why = "it made no progress" if scope.stalled else _text.exception(error)
                    _log.warning("inprocess: %s stays a cold spare: %s", self._worker.me, why)
                    _log.debug("inprocess: its warm-up ended here:", exc_info=True)
            scope.stop()
            scope.close()
            self._participants.release(aborted=True)
            compiler.forget_warm_up()
            self._participants.reset(state, spare)
            gc.collect()
            self._worker.collector.freeze_imports()  # Or its promotion would search them all.
        if scope.ctrl_c:
            raise KeyboardInterrupt
        _log.debug("inprocess: the warm-up took %.1f s.", time.monotonic() - began)
        return exited

    def _is_spare(self) -> bool:
        return (store := self._worker.stores.current) is None or store.rank is None

    def _run_alone(
        self, state: State, gate: CancelScope, compiled: bytes, lasting: Patches
    ) -> None:
        with contextlib.ExitStack() as stack:
            server = Server(socket.create_server(("127.0.0.1", 0)))
            stack.enter_context(_same_random_state())
            self._participants.reset(None, state)
            context = self._begin(state, gate, server, stack)
            patches = Patches()
            stack.callback(ProcessChanges(patches, _runs_again).undo)
            stack.callback(patches.undo)
            silent.install(patches)
            stack.callback(silent.end_all)
            isolation.of_files(lasting)
            isolation.of_stores(patches, server.port)
            context.steps.listen(end := _EndAtFirstStep(context, gate))
            stack.callback(context.steps.dismiss, end)
            gate.call(functools.partial(handover.load_artifacts, compiled))
            gate.call(functools.partial(self._worker.bare_function, CallWrapper(context)))

    def _begin(
        self, state: State, gate: CancelScope, server: Server, stack: contextlib.ExitStack
    ) -> Context:
        """Its timeouts and its memory are its own, and end with it."""
        worker, config, size = self._worker, self._worker.setup.config, state.active_world_size or 0
        store = AttemptStore(
            ("127.0.0.1", server.port), state.rank, size, worker.rendezvous.key, state.iteration
        )
        store.connect(server, None)
        limits, memory = Limits(config), MemoryKeeper(config, worker.memory.kept)
        stack.callback(memory.close)
        context = Context(
            setup=worker.setup,
            state=state,
            gate=gate,
            scope=Scope(store, state.rank, size, is_silent=True),
            timeouts=Timeouts(config, limits),
            steps=worker.steps,
            memory=memory,
        )
        self._participants.begin(context)
        memory.begin(context)
        stack.callback(memory.release, aborted=False)
        gate.progress.begin(limits)
        return context


class _EndAtFirstStep(StepListener):
    """That is ahead of the update, so a model that outlives the function keeps its weights."""

    hears_every_ping = True

    def __init__(self, context: Context, gate: CancelScope) -> None:
        self._steps, self._gate = context.steps, gate

    def updating(self, optimizer: Optimizer) -> None:
        optimizer.zero_grad()
        self._end()

    def pinged(self, step: int | None) -> None:
        if self._steps.has_stepped:
            self._end()

    def _end(self) -> None:
        self._gate.stop()
        raise RankShouldRestart


def _stand_in_state(spare: State, job: m.Standby) -> State:
    """Rank 1 where there is one, since rank 0 writes the logs and the checkpoints."""
    rank, size = min(1, job.active_world_size - 1), job.active_world_size
    return attrs.evolve(
        spare,
        rank=rank,
        active_rank=rank,
        active_world_size=size,
        iteration=job.attempt,
        mode=Mode.ACTIVE,
    )


@contextlib.contextmanager
def _same_random_state() -> Iterator[None]:
    before, seed = generators.GLOBAL.state_dict(), torch.initial_seed()
    try:
        yield
    finally:
        generators.GLOBAL.load_state_dict(before)
        if "cuda" not in before and torch.cuda.is_initialized():
            torch.cuda.manual_seed_all(seed)


def _runs_again(frames: list[FrameType]) -> bool:
    """Whether the innermost is the user's own code, which no import has called."""
    importing = any(frame.f_code.co_filename.startswith("<frozen importlib") for frame in frames)
    return not importing and not is_library(frames[0].f_code.co_filename)
