"""This rank's GPU. A thread's current device is GPU 0 until it is set, so every call names one.

Torch holds the GIL in many of its calls into CUDA, and one that blocked would stop the watchdog and
the protocol with it. So what runs on our own threads goes through ctypes, which lets the GIL go.
"""

import ctypes
import functools
import os
from pathlib import Path

import torch
import torch.distributed as dist


@functools.cache
def library() -> ctypes.CDLL:
    """Torch's CUDA library, through which the runtime and NCCL that it uses are found too."""
    return ctypes.CDLL(str(Path(torch.__file__).parent / "lib/libtorch_cuda.so"), os.RTLD_NOLOAD)


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def devices() -> list[int]:
    """The GPUs on which this process has a context. Touching another would make one there."""
    if not torch.cuda.is_initialized():
        return []
    return [index for index in range(torch.cuda.device_count()) if _has_context(index)]


def count() -> int:
    """How many GPUs are visible. Torch asks NVML, which leaves CUDA alone."""
    return torch.cuda.device_count() if torch.version.cuda or torch.version.hip else 0


def has_read_devices() -> bool:
    """Whether `CUDA_VISIBLE_DEVICES` has been read for good, as by `torch.cuda.is_available()`."""
    if torch.cuda.is_initialized() or not torch.version.cuda:
        return torch.cuda.is_initialized() or bool(torch.version.hip)
    try:
        return bool(_driver().cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0)
    except (OSError, AttributeError):  # There is no driver.
        return False


def own_device() -> int | None:
    """The GPU that this rank works on, or `None` if it has used none. For the function's thread."""
    return _choose(torch.cuda.current_device()) if torch.cuda.is_initialized() else None


def use_own_device() -> None:
    """Makes that GPU the current one of a thread that has just started."""
    if torch.version.cuda and (index := _choose(None)) is not None:
        library().cudaSetDevice(index)


def synchronize() -> bool:
    """Waits for queued work, which an abort may turn into garbage. False if no GPU is in use."""
    for index in (used := devices()):
        torch.cuda.synchronize(index)
    return bool(used)


def _has_context(index: int) -> bool:
    if not torch.version.cuda:  # ROCm.
        return bool(vars(torch._C)["_cuda_hasPrimaryContext"](index))
    flags, active = ctypes.c_uint(), ctypes.c_int()
    _driver().cuDevicePrimaryCtxGetState(index, ctypes.byref(flags), ctypes.byref(active))
    return bool(active)


def _choose(current: int | None) -> int | None:
    used = devices()
    bound = getattr(getattr(dist.group.WORLD, "bound_device_id", None), "index", None)
    choices = bound, current, int(os.environ.get("LOCAL_RANK") or 0), *used
    return next((index for index in choices if index in used), None)
