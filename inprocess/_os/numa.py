"""Binds this process to the NUMA node of its GPU."""

import contextlib
import ctypes
import os
from pathlib import Path
from typing import Any

import torch

_SYSFS = Path("/sys")
_MEMORY_POLICY_CALLS = {"x86_64": (239, 238), "aarch64": (236, 237)}  # get and set
_MPOL_BIND, _MOST_NODES = 2, 1024


def bind(memory_too: bool, stack: contextlib.ExitStack) -> None:
    node = int((_SYSFS / "bus/pci/devices" / _gpu_address() / "numa_node").read_text())
    if node < 0:
        raise LookupError("the GPU reports no NUMA node")
    spans = (_SYSFS / f"devices/system/node/node{node}/cpulist").read_text().strip().split(",")
    ends = [[int(cpu) for cpu in span.split("-")] for span in spans]
    before = os.sched_getaffinity(0)
    if not (cpus := before & {cpu for end in ends for cpu in range(end[0], end[-1] + 1)}):
        raise LookupError(f"this process may use no CPU of node {node}")
    stack.callback(_pin, before)
    _pin(cpus)
    if memory_too:
        _bind_memory(node, stack)


def _gpu_address() -> str:
    """Torch numbers devices as `CUDA_VISIBLE_DEVICES` does, which NVML does not."""
    index = int(os.environ.get("LOCAL_RANK") or 0)
    if not (count := torch.cuda.device_count()):
        raise LookupError("there is no GPU")
    gpu: Any = torch.cuda.get_device_properties(index if count > 1 and index < count else 0)
    return f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}.0"


def _pin(cpus: set[int]) -> None:
    for thread in os.listdir("/proc/self/task"):
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread), cpus)


def _bind_memory(node: int, stack: contextlib.ExitStack) -> None:
    """For this thread, and those that it starts."""
    get, put = _MEMORY_POLICY_CALLS[os.uname().machine]
    call, bits = ctypes.CDLL(None, use_errno=True).syscall, ctypes.c_ulong(_MOST_NODES + 1)
    mode, before, wanted = ctypes.c_int(), (ctypes.c_ulong * 17)(), (ctypes.c_ulong * 17)()
    wanted[node // 64] = 1 << node % 64
    null = ctypes.c_ulong(0)
    if call(get, ctypes.byref(mode), before, bits, null, null) or call(
        put, _MPOL_BIND, wanted, bits
    ):
        raise OSError(code := ctypes.get_errno(), f"set_mempolicy: {os.strerror(code)}")
    stack.callback(call, put, mode, before, bits)
