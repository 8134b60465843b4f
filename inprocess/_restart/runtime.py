"""Torch under the wrapper: the hooks on its functions, the abort, and the clean-up after it."""

import contextlib
import functools
import gc
import importlib
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from inprocess._backends import nccl, unwaited
from inprocess._backends.gloo import Gloo
from inprocess._diagnostics.leaks import Leaks, held
from inprocess._os import sockets
from inprocess._os.environment import Environment
from inprocess._restart import user_resets
from inprocess._torch import compiled, resets, stores
from inprocess._torch.ddp import Replicas
from inprocess._torch.loaders import Loaders
from inprocess._torch.modes import Modes
from inprocess._torch.patches import Patches
from inprocess._torch.quiet import Quiet
from inprocess._torch.saves import Saves
from inprocess.exception import RestartError
from inprocess.state import State

_rendezvous = importlib.import_module("torch.distributed.rendezvous")
importlib.import_module("torch.distributed.nn")  # Later, its defaults would pin a live group.
_LONGEST_QUIESCE = 2.0
_LONGEST_CUT_SAVE, _LONGEST_SAVE = 60.0, 1800.0
_RUN_ID = "TORCHELASTIC_RUN_ID"

_current: "Runtime | None" = None


def break_waits() -> None:
    if _current:
        _current.break_waits()


def kill_checkpoint_writers() -> None:
    if _current:
        _current.saves.kill_writers()


def _shut_down(groups: list[dist.ProcessGroup]) -> None:
    for group in reversed(groups):
        group.shutdown()


class Runtime:
    def __init__(self, vacate: Callable[[int], None]) -> None:
        if dist.is_initialized():
            raise RestartError(
                "A default process group exists already, and a restart could not rebuild it. Call "
                "init_process_group() inside the wrapped function, or destroy the group before."
            )
        self._user_thread: int | None = None
        self._vacate = vacate
        self._gloo = Gloo()
        self._store: stores.AttemptStore | None = None
        self._kept: list[Any] = []
        self._groups: list[dist.ProcessGroup] = []
        self._stateless: list[dist.ProcessGroup] = []
        self._aborted: set[dist.ProcessGroup] = set()
        self._reapers: list[threading.Thread] = []
        self._excepthook = sys.excepthook
        self._aborting = self._still_saving = False
        self._environment, self._resets, self._replicas = Environment(), resets.Resets(), Replicas()
        self._loaders = Loaders(lambda: self._aborting, lambda: bool(self._user_thread))
        self._leaks: Leaks | None = None
        self._modes, self.saves = Modes(), Saves()
        self.quiet = Quiet()
        self.reserve = sockets.Reserve()

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        global _current
        with contextlib.ExitStack() as stack:
            patches = Patches(self._resets.failed)
            stack.callback(patches.undo)
            patches.add(_rendezvous, "_create_c10d_store", self._create_store)
            patches.add(c10d, "_new_process_group_helper", self._new_group)
            patches.add(dist.TCPStore, "__init__", self._construct_store)
            for method in ("get", "wait", "multi_get", "queue_pop"):
                patches.add(dist.Store, method, functools.partial(self._wait_on_store, method))
            for part in (self._loaders, self._replicas, self.saves):
                part.install(patches)
            stack.callback(self.reserve.release)
            stack.callback(self._environment.restore)
            _current = self
            try:
                yield
            finally:
                _current = None
                self._await_reapers()
                self.quiet.clear()

    @contextlib.contextmanager
    def running_user_code(self) -> Iterator[None]:
        self._user_thread = threading.get_ident()
        try:
            yield
        finally:
            self._user_thread = None

    def begin(self, store: stores.AttemptStore) -> None:
        self._store, self._aborting = store, False
        self.reserve.fill()
        self._loaders.begin(store.world_size)
        if self._leaks is None:
            self._leaks = Leaks()
            # Lightning ignores RANK, and deletes WORLD_SIZE, unless it takes this for torchrun.
            self._environment.set({_RUN_ID: os.environ.get(_RUN_ID, "inprocess")})
            self._take_placement(store.rank, store.world_size)

    def reenter(self, before: State, after: State) -> None:
        """Between two attempts, on the function's thread, once the last one's objects are free."""
        if self._still_saving:
            raise RestartError(
                f"An asynchronous checkpoint save was still running {_LONGEST_CUT_SAVE:g} s after "
                "its attempt ended, and would disturb the next one."
            )
        self._resets.run([resets.Reset("torch", self._modes.restore)])
        self._take_placement(after.active_rank, after.active_world_size or 0)
        for reset in list(user_resets.registered):
            reset(before, after)
        if self._leaks:
            self._leaks.check(self._settle)
            if unwaited.count():
                self._leaks.warn("torch still holds a functional collective that nobody waited for")

    def _take_placement(self, rank: int | None, world_size: int) -> None:
        self._resets.run([resets.Reset("torch.nn.parallel", self._replicas.detach)])
        if rank is not None:
            self._resets.take(resets.Placement(rank, world_size))

    def _settle(self) -> None:
        gc.collect()
        if self._leaks and self._leaks.any_group():
            for reaper in self._reapers:
                reaper.join(_LONGEST_QUIESCE / len(self._reapers))

    def track(self, group: dist.ProcessGroup) -> None:
        """Aborts and frees with the attempt a group that torch's registry does not hold."""
        self._stateless.append(group)

    def break_waits(self, devices: bool = True) -> bool:
        """Returns whether Gloo had nothing left to break."""
        self._aborting = True
        self.quiet.add("abort")
        self._loaders.hurry()
        if store := self._store:
            store.break_waits()
        quiet = self._gloo.break_waits()
        if devices and (
            groups := {*self._groups, *self._stateless, *list(c10d._world.pg_map)} - self._aborted
        ):
            self._aborted |= groups
            nccl.abort(filter(None, map(nccl.backend_of, groups)))
        return quiet

    def await_saves(self) -> None:
        self.saves.finish(_LONGEST_SAVE, None)

    def end(self, aborted: bool, collect: Callable[[], None]) -> None:
        """Leaves torch ready for `init_process_group()`. `collect` frees the function's objects."""
        deadline = time.monotonic() + _LONGEST_QUIESCE
        while aborted and not self.break_waits() and time.monotonic() < deadline:
            time.sleep(0.0005)
        if aborted:
            self._still_saving = not self.saves.finish(_LONGEST_CUT_SAVE, self.break_waits)
            self._loaders.end_workers()
            unwaited.release(self.break_waits)
        _shut_down(self._stateless)
        groups = list(dict.fromkeys([*self._groups, *self._stateless, *c10d._world.pg_map]))
        kept = self._kept
        self._groups, self._stateless, self._kept = [], [], []
        self._aborted, self._store = set(), None
        resets.forget_groups()
        self._resets.run(resets.AFTER_EACH_ATTEMPT)
        if getattr(sys.excepthook, "__name__", "") == "_distributed_excepthook":
            sys.excepthook = self._excepthook
        collect()
        self._aborting = False
        self.quiet.clear()
        if held(groups):
            compiled.unpin(groups)
        if self._leaks:
            self._leaks.watch(held(groups))
        groups += kept
        kept.clear()
        self.discard(groups)

    def discard(self, remains: list[Any]) -> None:
        """A group's destructor waits for its threads, which need not hold the restart up."""
        self._reapers = [reaper for reaper in self._reapers if reaper.is_alive()]
        if remains:
            reaper = threading.Thread(target=remains.clear, name="inprocess-reaper", daemon=True)
            self._reapers.append(reaper)
            reaper.start()

    def _await_reapers(self) -> None:
        """A group with an operation that nobody waited for or matched cannot end by itself."""
        began = time.monotonic()
        for reaper in self._reapers:
            while reaper.is_alive() and time.monotonic() < began + 2 * _LONGEST_QUIESCE:
                reaper.join(0.01)
                if time.monotonic() > began + _LONGEST_QUIESCE:
                    self._gloo.break_waits()

    def _is_whole_attempt(self, rank: int, world_size: int) -> bool:
        return bool(
            self._store and (rank, world_size) == (self._store.rank, self._store.world_size)
        )

    def _create_store(self, wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
        """`env://` and `tcp://` get the attempt's store: it is connected, and has no stale key."""
        _, port, rank, world_size, *_ = args
        if self._store and self._is_whole_attempt(rank, world_size):
            return self._store.view()
        if self._store and port == self._store.endpoint[1]:
            raise ValueError(
                f"init_process_group() got rank {rank} of {world_size}, but this attempt has rank "
                f"{self._store.rank} of {self._store.world_size}. Read RANK and WORLD_SIZE inside "
                "the wrapped function, or pass neither."
            )
        return wrapped(*args, **kwargs)

    def _new_group(self, wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
        """Gloo waits on its store in C++, where only a store of ours can be shut down."""
        size, rank, members, backend, store, *rest = args
        ours = self._store
        if ours and not members and self._is_whole_attempt(rank, size) and not ours.serves(store):
            self._kept.append(store)
            store = ours.view()
        with self.quiet.during("group"):
            group, group_store = wrapped(size, rank, members, backend, store, *rest, **kwargs)
        # Holding the groups keeps their destructors from running under the GIL, inside DDP's.
        self._groups = [held for held in self._groups if held in c10d._world.pg_map]
        if isinstance(group, dist.ProcessGroup):
            self._groups.append(group)
        return group, group_store

    def _construct_store(self, wrapped: Any, instance: Any, args: Any, kwargs: Any) -> None:
        if self._user_thread != threading.get_ident():
            wrapped(*args, **kwargs)
            return
        given = stores.arguments(args, kwargs)
        if self._store and given.get("port") == self._store.endpoint[1]:
            given["is_master"] = False  # It read MASTER_PORT, where the attempt's store listens.
        elif given.get("is_master"):
            self._vacate(given.get("port", 0))
        stores.construct(wrapped, given, lambda: self._aborting)

    def _wait_on_store(self, method: str, wrapped: Any, store: Any, args: Any, kwargs: Any) -> Any:
        native = isinstance(
            store, dist.TCPStore | dist.PrefixStore | dist.FileStore | dist.HashStore
        )
        mine = self._user_thread == threading.get_ident() and (args or kwargs)
        if native and mine and not (self._store and self._store.serves(store)):
            stores.await_keys(method, store, args, kwargs, lambda: self._aborting)
        return wrapped(*args, **kwargs)
