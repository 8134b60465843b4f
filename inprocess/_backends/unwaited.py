"""Functional collectives that nobody waited for, whose work pins a group's sockets and threads.

Torch's registry of them, one for each thread, cannot be listed or cleared. But it is keyed by the
output's storage, and keeps the output alive, so the garbage collector knows the keys.
"""

import contextlib
import gc
import threading
from collections.abc import Callable

import torch


def count() -> int:
    return int(torch._C._distributed_c10d._get_work_registry_size())


def release(break_waits: Callable[[], object]) -> None:
    """On the function's thread, after the abort."""
    if not count():
        return
    done = threading.Event()

    def keep_breaking() -> None:
        while not done.wait(0.01):
            break_waits()

    breaker = threading.Thread(target=keep_breaking, name="inprocess-breaker", daemon=True)
    breaker.start()
    try:
        _wait_for_all()
    finally:
        done.set()
        breaker.join()


def _wait_for_all() -> None:
    for tensor in [item for item in gc.get_objects() if type(item) is torch.Tensor]:
        if not count():
            return
        with contextlib.suppress(RuntimeError):
            torch.ops._c10d_functional.wait_tensor(tensor)
