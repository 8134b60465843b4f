"""This rank's GPU. A thread's current device is GPU 0 until it is set, so every call names one."""

import os

import torch
import torch.distributed as dist


def devices() -> list[int]:
    """The GPUs on which this process has a context. Touching another would make one there."""
    if not torch.cuda.is_initialized():
        return []
    in_use = vars(torch._C)["_cuda_hasPrimaryContext"]
    return [index for index in range(torch.cuda.device_count()) if in_use(index)]


def own_device() -> int | None:
    """The GPU that this rank works on, or `None` if it has used none. For the function's thread."""
    if not (used := devices()):
        return None
    bound = getattr(getattr(dist.group.WORLD, "bound_device_id", None), "index", None)
    choices = bound, torch.cuda.current_device(), int(os.environ.get("LOCAL_RANK") or 0)
    return next((index for index in choices if index in used), used[0])


def synchronize() -> None:
    """Waits for queued device work, which may include a collective that is about to be aborted."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def is_busy() -> bool:
    """Whether work is pending. A rank that waits for NCCL sits in `.item()` or a copy."""
    try:
        return any(not torch.cuda.default_stream(index).query() for index in devices())
    except RuntimeError:
        return False


def occupy() -> None:
    """Runs a kernel that does not end, and waits for it."""
    torch.cuda._sleep(1 << 62)
    torch.cuda.synchronize()
