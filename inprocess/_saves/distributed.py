"""Saves of `torch.distributed.checkpoint` that are under way when an attempt ends.

A save that ran on would make its collectives on the next attempt's default group, and write to
files that the next attempt writes too.
"""

import contextlib
import sys
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from inprocess._interfaces.participant import Participant
from inprocess._torch import patch_table
from inprocess._torch.patches import Patches
from inprocess.exception import RestartError
from inprocess.state import State

_IN_PROCESS = "torch.distributed.checkpoint._async_process_executor"
_LONGEST_CUT_SAVE, _LONGEST_SAVE = 60.0, 1800.0


class DistributedSaves(Participant):
    """Lets the saves of a completed attempt finish, and cuts those of an aborted one short."""

    def __init__(self, patches: Patches, break_waits: Callable[[], object]) -> None:
        self._break_waits, self._outlived = break_waits, False
        self._pools: weakref.WeakSet[Any] = weakref.WeakSet()
        self._writers: list[Any] = []
        hooks = {"in_thread": self._submit, "in_process": self._hand_over}
        patches.add(patch_table.ASYNC_SAVES, writer=self._start_writer, plan=_plan, **hooks)

    def release(self, aborted: bool) -> None:
        deadline = time.monotonic() + (_LONGEST_CUT_SAVE if aborted else _LONGEST_SAVE)
        for pool in list(self._pools):
            pool.shutdown(wait=False)  # Torch does, unless it was interrupted on its way there.
        while (threads := self._threads()) and time.monotonic() < deadline:
            if aborted:
                self.kill_writers()
                self._break_waits()
            threads[0].join(0.01)
        self.kill_writers()
        for process in self._processes():
            process.join(5)
        self._writers = []
        if module := sys.modules.get(_IN_PROCESS):
            vars(module)["_CHECKPOINT_PROCESS"] = None
        self._outlived = bool(threads)

    def reset(self, before: State | None, after: State) -> None:
        if self._outlived:
            raise RestartError(
                f"An asynchronous checkpoint save was still running {_LONGEST_CUT_SAVE:g} s after "
                "its attempt ended, and would disturb the next one."
            )

    def kill_writers(self) -> None:
        """Ends the writer process, which has a group of its own, made for the old world."""
        for process in self._processes():
            process.kill()

    def _processes(self) -> list[Any]:
        current = getattr(sys.modules.get(_IN_PROCESS), "_CHECKPOINT_PROCESS", None)
        found = [getattr(writer, "_save_process", None) for writer in [*self._writers, current]]
        return [process for process in found if process and process.pid]

    def _threads(self) -> list[threading.Thread]:
        return [
            thread for pool in list(self._pools) for thread in pool._threads if thread.is_alive()
        ]

    def _submit(self, wrapped: Any, executor: Any, args: Any, kwargs: Any) -> Any:
        self._pools.add(executor._executor)
        return wrapped(*args, **kwargs)

    def _hand_over(self, wrapped: Any, executor: Any, args: Any, kwargs: Any) -> Any:
        """`_plan` does not reach into the writer process."""
        from torch.distributed.checkpoint._storage_utils import _storage_setup

        collective = kwargs.get("use_collectives", True)
        rank = dist.get_rank(kwargs.get("process_group")) if dist.is_initialized() else 0
        if rank == 0 or not collective:
            writer = _storage_setup(kwargs.get("storage_writer"), kwargs.get("checkpoint_id"))
            _invalidate(writer, None if collective else rank)
        return self._submit(wrapped, executor, args, kwargs)

    def _start_writer(self, wrapped: Any, writer: Any, args: Any, kwargs: Any) -> None:
        """Torch's global names it only once it has met its peers, which it may never do."""
        self._writers.append(writer)
        wrapped(*args, **kwargs)


def _plan(wrapped: Any, writer: Any, args: Any, kwargs: Any) -> Any:
    _invalidate(writer, None if writer.use_collectives else writer.rank)
    return wrapped(*args, **kwargs)


def _invalidate(writer: Any, rank: int | None) -> None:
    """Torch overwrites data under the old metadata, so a torn save would load as a mix of two."""
    if getattr(writer, "overwrite", False) and hasattr(writer, "_get_metadata_path"):
        with contextlib.suppress(FileNotFoundError):
            writer.fs.rm_file(writer._get_metadata_path(rank))
