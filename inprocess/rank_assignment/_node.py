"""What a rank can find out about its node: its place with the scheduler, and its GPU fabric."""

import contextlib
import ctypes
import re
import subprocess
import uuid
from collections.abc import Mapping

from inprocess._text.values import whole_number

_SMI_TIMEOUT = 20


def scheduler_rank(environ: Mapping[str, str]) -> tuple[str, int]:
    """The variable that orders the nodes, and its value here. `name` if there is none."""
    for variable in ("SLURM_PROCID", "GROUP_RANK"):
        if (value := whole_number(environ, variable)) is not None:
            return variable, value
    if environ.get("SLURM_JOB_ID"):
        raise ValueError(
            "SLURM_JOB_ID is set, but neither SLURM_PROCID nor GROUP_RANK. Start ranks with srun"
        )
    return "name", 0


def cluster_uuid() -> str | None:
    """Names the NVLink domain. A GPU that is in none reports all zeros."""
    found = _from_nvml() or _from_nvidia_smi()
    return str(found) if found and found.int else None


def _from_nvml() -> uuid.UUID | None:
    import pynvml

    with contextlib.suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        try:
            info, device = pynvml.c_nvmlGpuFabricInfoV_t(), pynvml.nvmlDeviceGetHandleByIndex(0)
            pynvml.nvmlDeviceGetGpuFabricInfoV(device, ctypes.byref(info))
            return uuid.UUID(bytes=bytes(info.clusterUuid))
        finally:
            pynvml.nvmlShutdown()
    return None


def _from_nvidia_smi() -> uuid.UUID | None:
    try:
        done = subprocess.run(["nvidia-smi", "-q"], capture_output=True, timeout=_SMI_TIMEOUT)
    except (OSError, subprocess.TimeoutExpired):
        return None
    match = re.search(rb"Cluster ?UUID\s*:\s*([0-9a-f]{8}(-?[0-9a-f]{4}){6})\b", done.stdout, re.I)
    return uuid.UUID(match[1].decode()) if match else None
