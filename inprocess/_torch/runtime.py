"""Torch under the wrapper: the hooks on its functions, the abort, and the clean-up after it."""

import contextlib
import functools
import importlib
import itertools
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from multiprocessing.process import BaseProcess
from typing import Any

import torch.distributed as dist
import torch.distributed.nn  # Imported later, its default arguments would pin a live group.
import torch.utils.data
import wrapt
from torch.distributed import distributed_c10d as c10d
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

from inprocess import _sockets
from inprocess._torch import nccl, resets, stores
from inprocess._torch.gloo import Gloo
from inprocess._torch.quiet import Quiet
from inprocess.exception import RestartError
from inprocess.state import State

_data_utils: Any = torch.utils.data._utils
_rendezvous = importlib.import_module("torch.distributed.rendezvous")
_LONGEST_QUIESCE = 2.0

_current: "Runtime | None" = None


def break_waits() -> None:
    if _current:
        _current.break_waits()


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
        self._pid = os.getpid()
        self._gloo = Gloo()
        self._store: stores.AttemptStore | None = None
        self._kept: list[Any] = []
        self._groups: list[dist.ProcessGroup] = []
        self._stateless: list[dist.ProcessGroup] = []
        self._aborted: set[dist.ProcessGroup] = set()
        self._reapers: list[threading.Thread] = []
        self._excepthook = sys.excepthook
        self._closing_workers: dict[int, list[BaseProcess]] = {}
        self._aborting = False
        self.quiet = Quiet()
        self.reserve = _sockets.Reserve()

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        global _current
        with contextlib.ExitStack() as stack:
            patch = functools.partial(self._patch, stack)
            patch(_rendezvous, "_create_c10d_store", self._create_store)
            patch(c10d, "_new_process_group_helper", self._new_group)
            patch(dist.TCPStore, "__init__", self._construct_store)
            for method in ("get", "wait", "multi_get", "queue_pop"):
                patch(dist.Store, method, functools.partial(self._wait_on_store, method))
            patch(_data_utils.signal_handling, "_error_if_any_worker_fails", self._check_workers)
            patch(_MultiProcessingDataLoaderIter, "_shutdown_workers", self._shut_down_workers)
            stack.callback(self.reserve.release)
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

    def reenter(self, before: State, after: State) -> None:
        """Between two attempts, on the function's thread, once the last one's objects are free."""
        if (before.rank, before.active_world_size) != (after.rank, after.active_world_size):
            resets.drop_compiled_code()

    def track(self, group: dist.ProcessGroup) -> None:
        """Aborts and frees with the attempt a group that torch's registry does not hold."""
        self._stateless.append(group)

    def break_waits(self, devices: bool = True) -> bool:
        """Returns whether Gloo had nothing left to break."""
        self._aborting = True
        self.quiet.add("abort")
        for worker in itertools.chain(*list(self._closing_workers.values())):
            worker.terminate()
        if store := self._store:
            store.break_waits()
        quiet = self._gloo.break_waits()
        if devices and (
            groups := {*self._groups, *self._stateless, *list(c10d._world.pg_map)} - self._aborted
        ):
            self._aborted |= groups
            nccl.abort(filter(None, map(nccl.backend_of, groups)))
        return quiet

    def end(self, aborted: bool, collect: Callable[[], None]) -> None:
        """Leaves torch ready for `init_process_group()`. `collect` frees the function's objects."""
        deadline = time.monotonic() + _LONGEST_QUIESCE
        while aborted and not self.break_waits() and time.monotonic() < deadline:
            time.sleep(0.0005)
        _shut_down(self._stateless)
        remains = [*self._groups, *self._stateless, *c10d._world.pg_map, *self._kept]
        self._groups, self._stateless, self._kept = [], [], []
        self._aborted, self._store = set(), None
        resets.forget_groups()
        resets.clear_dtensor_caches()
        if getattr(sys.excepthook, "__name__", "") == "_distributed_excepthook":
            sys.excepthook = self._excepthook
        collect()
        self._aborting = False
        self.quiet.clear()
        self.discard(remains)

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

    def _patch(
        self, stack: contextlib.ExitStack, owner: Any, name: str, hook: Callable[..., Any]
    ) -> None:
        def wrapper(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
            if _current is not self or os.getpid() != self._pid:
                return wrapped(*args, **kwargs)
            return hook(wrapped, instance, args, kwargs)

        original = vars(owner)[name]
        stack.callback(setattr, owner, name, original)
        setattr(owner, name, wrapt.FunctionWrapper(original, wrapper))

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

    def _shut_down_workers(self, wrapped: Any, loader: Any, args: Any, kwargs: Any) -> None:
        """Torch waits 5 s for each busy worker, in `__del__`. An abort ends them instead."""
        workers = self._closing_workers[id(loader)] = getattr(loader, "_workers", [])
        try:
            for worker in workers if self._aborting else ():
                worker.terminate()
            wrapped()
        finally:
            del self._closing_workers[id(loader)]

    def _check_workers(self, wrapped: Any, instance: Any, args: Any, kwargs: Any) -> None:
        """Torch's SIGCHLD handler raises wherever the main thread is, the wrapper included."""
        if self._user_thread:
            wrapped()
