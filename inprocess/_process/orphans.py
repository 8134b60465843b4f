"""Keeps the threads and children of a failed attempt from holding up the exit of the process.

One that waits for its consumer, as a thread that reads ahead does, would wait for ever. But a later
attempt may have used it, so it is left alone until the exit, and then for as long as it works.
"""

import contextlib
import multiprocessing
import os
import threading
import time
import weakref
from multiprocessing.process import BaseProcess
from typing import Any

from inprocess._interfaces.participant import Endpoint, Participant
from inprocess._os import introspection
from inprocess._os.activity import Activity
from inprocess.state import State

_IDLE, _LONGEST_WORK = 2.0, 15.0
_THREADING = vars(threading)

_orphans: weakref.WeakKeyDictionary[threading.Thread | BaseProcess, Any] = (
    weakref.WeakKeyDictionary()
)
"""Each with the future that it was working on, if it is a pool's thread."""


class Orphans(Participant):
    """Notes those that each aborted attempt has started and left running."""

    def __init__(self) -> None:
        self._before = weakref.WeakSet(_running())

    def begin(self, state: State, store: Endpoint) -> None:
        self._before = weakref.WeakSet(_running())

    def release(self, aborted: bool) -> None:
        for worker in [worker for worker in _running() if aborted and worker not in self._before]:
            is_pooled, future = _task_of(worker)
            if future or not is_pooled:
                _orphans[worker] = future

    def close(self) -> None:
        """Comes last, since the exit hooks of `threading` run last in, first out."""
        if _orphans:
            _THREADING["_register_atexit"](_abandon, os.getpid())


def _running() -> list[threading.Thread | BaseProcess]:
    """Those that Python joins at its exit. That includes the daemon which feeds a queue."""
    threads = [t for t in threading.enumerate() if not t.daemon or t.name == "QueueFeederThread"]
    return [*threads, *(child for child in multiprocessing.active_children() if not child.daemon)]


def _task_of(worker: threading.Thread | BaseProcess) -> tuple[bool, Any]:
    """Whether it is a thread of a `ThreadPoolExecutor`, and the future of its task."""
    innermost = introspection.innermost_frames().get(worker.ident or 0)
    for frame in introspection.callers(innermost):
        if (frame.f_globals.get("__name__"), frame.f_code.co_name) == (
            "concurrent.futures.thread",
            "_worker",
        ):
            return True, getattr(introspection.variables(frame).get("work_item"), "future", None)
    return False, None


def _left() -> list[threading.Thread | BaseProcess]:
    return [
        w for w, future in list(_orphans.items()) if w.is_alive() and not (future and future.done())
    ]


def _abandon(pid: int) -> None:
    if os.getpid() != pid:
        return
    deadline, activity = time.monotonic() + _LONGEST_WORK, Activity()
    looked_at = time.monotonic()
    while _left() and (now := time.monotonic()) < deadline:
        time.sleep(0.02)
        if now > looked_at + _IDLE:
            if not activity.has_worked():
                break
            looked_at = now
    for worker in _left():
        if isinstance(worker, BaseProcess):
            worker.kill()
            continue
        vars(worker).update(join=lambda timeout=None: None, _daemonic=True)
        with contextlib.suppress(KeyError):  # Up to Python 3.12, the exit waits for these locks.
            _THREADING["_shutdown_locks"].remove(vars(worker)["_tstate_lock"])
    _orphans.clear()
    if "_thread_shutdown" in _THREADING:
        _THREADING["_thread_shutdown"] = _join_the_rest


def _join_the_rest() -> None:
    me = threading.current_thread()
    while rest := [
        t for t in threading.enumerate() if not t.daemon and t is not me and t.is_alive()
    ]:
        rest[0].join()
