"""Says which safeguards cannot work in this process, as found by probing its libraries."""

import functools
import logging
import os
from collections.abc import Callable

import torch
import torch.distributed as dist

from inprocess._backends import gloo_objects, nccl_revoke
from inprocess._os import linking
from inprocess._torch import cuda

_KILLED = "until hard_timeout, and then costs its process"


@functools.cache
def missing_for_gloo() -> tuple[str, ...]:
    if not gloo_objects.can_look():
        return (f"/proc hides this process's memory, so a Gloo wait may last {_KILLED}",)
    if not gloo_objects.vtables():
        return (f"this torch hides Gloo's symbols, so a transfer under way may last {_KILLED}",)
    return ()


@functools.cache
def missing_for_nccl() -> tuple[str, ...]:
    if not dist.is_nccl_available():
        return ()
    creating = f"a rank that is creating a communicator when a peer fails waits {_KILLED}"
    launching = f"a rank that holds the GIL behind a stuck collective waits {_KILLED}"
    if not torch.version.cuda:
        return (f"on ROCm, {creating}; {launching}; and the GPU's health is not checked",)
    found = []
    if not linking.can_redirect(cuda.library(), "ncclCommInitRankConfig"):
        found.append(f"this torch's calls of NCCL cannot be redirected, so {creating}; {launching}")
    elif not nccl_revoke.is_available():
        found.append(f"NCCL before 2.28 cannot revoke a communicator, so {launching}")
    visible = (os.environ.get(f"{who}_VISIBLE_DEVICES", "") for who in ("CUDA", "NVIDIA"))
    if any("MIG-" in names for names in visible):
        found.append("NVML reports neither recovery actions nor NVLinks for a MIG instance")
    return tuple(found)


@functools.cache
def warn_of(missing: Callable[[], tuple[str, ...]]) -> None:
    """Once in a process, and on the first rank of each host."""
    for text in missing() if os.environ.get("LOCAL_RANK", "").strip() in ("", "0") else ():
        logging.getLogger("inprocess").warning("inprocess: %s.", text)
