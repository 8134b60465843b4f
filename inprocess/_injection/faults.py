"""What each kind of fault does."""

import ctypes
import os
import resource
import signal
import sys
import time

import torch

from inprocess._text.fault_plan import Fault
from inprocess._torch import cuda

SIGNALS = {
    "kill": signal.SIGKILL,
    "term": signal.SIGTERM,
    "stop": signal.SIGSTOP,
    "abort": signal.SIGABRT,
}
_FOR_EVER = 1e8


class InjectedFault(RuntimeError):
    """What the kind `exception` raises."""


def inject(fault: Fault, attempt: int) -> None:
    if fault.kind in ("abort", "segfault"):  # A core file of a training process can fill a disk.
        resource.setrlimit(resource.RLIMIT_CORE, (0, resource.getrlimit(resource.RLIMIT_CORE)[1]))
    match fault.kind:
        case "exception":  # With the attempt, it is not taken for a bug that repeats.
            raise InjectedFault(f"rehearsed in attempt {attempt}")
        case "exit":
            sys.exit(1)
        case "segfault":
            ctypes.string_at(0)
        case "sleep" | "hang":
            time.sleep(fault.duration or _FOR_EVER)
        case "gil":
            _hold_gil(fault.duration or _FOR_EVER)
        case "gpu-error":
            device = torch.device("cuda", cuda.own_device() or torch.cuda.current_device())
            torch.zeros(1, device=device)[torch.tensor([1], device=device)].item()
        case "gpu-hang":
            with torch.cuda.device(cuda.own_device()):
                torch.cuda._sleep(1 << 62)
                torch.cuda.synchronize()
        case kind:
            os.kill(os.getpid(), SIGNALS[kind])


def _hold_gil(seconds: float) -> None:
    """In a wait that no signal ends: for a mutex that this thread has locked."""
    libc, mutex, end = ctypes.PyDLL(None), ctypes.create_string_buffer(64), time.time() + seconds
    libc.pthread_mutex_lock(mutex)
    libc.pthread_mutex_timedlock(mutex, (ctypes.c_long * 2)(int(end), int(end % 1 * 1e9)))
