"""Aborts NCCL communicators, and keeps torch's own watchdog from ending the process."""

import os
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist


def environment() -> dict[str, str]:
    """Torchrun sets error handling to 1, which tears the process down at the first error."""
    forced = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0", "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0"}
    return forced | {"NCCL_NVLS_ENABLE": os.environ.get("NCCL_NVLS_ENABLE") or "0"}


def backend_of(group: dist.ProcessGroup) -> Any | None:
    if not dist.is_nccl_available():
        return None
    try:
        backend = group._get_backend(torch.device("cuda"))
    except RuntimeError:
        return None
    backend = getattr(backend, "wrapped_pg", backend)  # With TORCH_DISTRIBUTED_DEBUG=DETAIL.
    return None if isinstance(backend, dist.ProcessGroupGloo) else backend


def abort(backends: Iterable[Any]) -> None:
    """As one NCCL group call: aborted one by one, communicators can wait for each other."""
    if not (backends := list(backends)):
        return
    # The current device is per thread, and touching another would make a context on it.
    if (device := _device()) is not None:
        torch.cuda.set_device(device)
    backends[0]._group_start()
    try:
        for backend in backends:
            backend.abort()
    finally:
        backends[0]._group_end()


def _device() -> int | None:
    if not torch.cuda.is_initialized():
        return None
    in_use = vars(torch._C)["_cuda_hasPrimaryContext"]
    devices = [index for index in range(torch.cuda.device_count()) if in_use(index)]
    local = int(os.environ.get("LOCAL_RANK") or 0)
    return local if local in devices else next(iter(devices), None)


def synchronize() -> None:
    """Waits for queued device work, which may include a collective that is about to be aborted."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def device_is_busy() -> bool:
    """A rank that waits for NCCL sits in `.item()` or a copy, with a stream that cannot drain."""
    try:
        return (device := _device()) is not None and not torch.cuda.default_stream(device).query()
    except RuntimeError:
        return False


def occupy_device() -> None:
    """Runs a kernel that does not end, and waits for it."""
    torch.cuda._sleep(1 << 62)
    torch.cuda.synchronize()
