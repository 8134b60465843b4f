"""What stands behind the `CallWrapper` when the wrapper is disabled."""

import contextlib
import itertools
import os
from collections.abc import Callable, Iterable
from typing import Any

import torch.distributed as dist

from inprocess._backends.stateless import GroupMaker
from inprocess._launch.variables import Launch
from inprocess._membership.protocol.safe_points import SafePointCounter
from inprocess._torch import stores
from inprocess._watchdog.scope import Gate
from inprocess.call import CallWrapper
from inprocess.config import FaultToleranceConfig
from inprocess.memory._capture.cache import SnapshotCache
from inprocess.memory._replication.placement import Placement
from inprocess.state import Mode, State
from inprocess.timeouts import Timeouts

_calls = itertools.count()
_stores: dict[tuple[int, Launch], dist.Store] = {}


class _NoHalt:
    def __init__(self) -> None:
        self.counter, self.should_stop = SafePointCounter(), False

    def consider(self) -> None:
        """There is no coordinator."""


class PlainAttempt:
    def __init__(
        self, launch: Launch, config: FaultToleranceConfig, policies: Iterable[object]
    ) -> None:
        self.cache, self._policies = SnapshotCache(), policies
        self.scope, self.config, self.timeouts = Gate(), config, Timeouts(config)
        self.scope.progress.begin(self.timeouts)
        self.timeouts._ranks = self
        self._reductions, self.halt = itertools.count(), _NoHalt()
        self.state = State(
            rank=launch.rank,
            world_size=launch.world_size,
            initial_rank=launch.rank,
            initial_world_size=launch.world_size,
            active_rank=launch.rank,
            active_world_size=launch.world_size,
            mode=Mode.ACTIVE,
        )
        self._launch, self._prefix = launch, f"inprocess/plain{next(_calls)}"
        self._groups: GroupMaker | None = None

    def run(self, function: Callable[[CallWrapper], Any]) -> Any:
        pid = os.getpid()
        try:
            result = function(CallWrapper(self.state, None, self))
            self.cache.finish()
            return result
        except SystemExit as exit:
            if not exit.code and os.getpid() == pid:
                self.cache.finish()
            raise
        finally:
            if os.getpid() == pid:
                self.cache.release(lambda: None)
                self.cache.close()

    def placement(self) -> Placement:
        return Placement(
            state=self.state,
            host="",
            policies=self._policies,
            store=lambda: dist.PrefixStore(f"{self._prefix}/memory", self._connect()),
            track=lambda _: None,
            quiet=contextlib.nullcontext,
            aborted=lambda: False,
            restarts=False,
        )

    def store(self) -> dist.Store:
        return dist.PrefixStore(f"{self._prefix}/user", self._connect())

    def group(self, ranks: Iterable[int], backend: str | None) -> dist.ProcessGroup | None:
        if self._groups is None:
            store = dist.PrefixStore(f"{self._prefix}/groups", self._connect())
            self._groups = GroupMaker(store, self.state.rank, self.state.world_size, lambda _: None)
        return self._groups.make(ranks, backend)

    def reduce(self, value: str, combine: stores.Combine) -> str:
        store = dist.PrefixStore(f"{self._prefix}/reduce{next(self._reductions)}", self._connect())
        return stores.reduce(store, self.state.rank, self.state.world_size, value, combine)

    def limits_changed(self) -> None:
        """There is no watchdog."""

    def first_ping(self) -> None:
        """There is no journal."""

    def excuse(self, change: int) -> None:
        """There is no watchdog."""

    def synchronize(self) -> None:
        """There is no abort."""

    def _connect(self) -> dist.Store:
        """Shares the server of `env://`. It is kept: with no barrier, others may still need it."""
        launch = self._launch
        if launch.world_size == 1 or launch.master is None:
            return _stores.setdefault((os.getpid(), launch), dist.HashStore())
        if (key := (os.getpid(), launch)) not in _stores:
            hosts = launch.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
            _stores[key] = dist.TCPStore(
                *launch.master, is_master=hosts, wait_for_workers=False, multi_tenant=True
            )
        return _stores[key]
