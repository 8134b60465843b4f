"""Aborts NCCL communicators, and keeps torch's own watchdog from ending the process."""

import os
from typing import Any

import torch
import torch.distributed as dist

from inprocess._backends.backend import Backend, Host
from inprocess._torch import cuda


class Nccl(Backend):
    """Torch's `ProcessGroupNCCL`."""

    BROKEN = r"NCCL (error|communicator was aborted)"

    def __init__(self, host: Host) -> None:
        self._natives: list[Any] = []
        # Torchrun sets error handling to 1, which tears the process down at the first error.
        forced = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0", "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0"}
        host.environment.set(forced | {"NCCL_NVLS_ENABLE": os.getenv("NCCL_NVLS_ENABLE") or "0"})

    def track(self, native: Any) -> None:
        if dist.is_nccl_available() and not isinstance(native, dist.ProcessGroupGloo):
            self._natives.append(native)

    def forget(self, native: Any) -> None:
        self._natives = [held for held in self._natives if held is not native]

    def finish(self) -> None:
        cuda.synchronize()

    def abort(self, devices: bool) -> bool:
        if devices and (natives := self._natives):
            self._natives = []
            if used := cuda.devices():
                torch.cuda.set_device(used[-1])
            for native in natives:
                native.abort()
        return False

    def is_waiting(self) -> bool:
        return cuda.is_busy()

    def release(self, aborted: bool) -> None:
        self._natives = []
