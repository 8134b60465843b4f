"""Saves torch's flight recorder."""

import json
from pathlib import Path

import torch


def as_text() -> str:
    """One line an operation, the newest first. Empty if the recorder is off."""
    c10d = torch._C._distributed_c10d
    nccl = torch.cuda.is_initialized() and hasattr(c10d, "_dump_nccl_trace_json")
    trace = getattr(c10d, "_dump_nccl_trace_json" if nccl else "_dump_fr_trace_json")()
    entries = json.loads(trace).get("entries", [])
    return "\n".join(json.dumps(entry) for entry in reversed(entries))


def save(folder: Path, iteration: int, rank: int) -> None:
    c10d = torch._C._distributed_c10d
    nccl = torch.cuda.is_initialized() and hasattr(c10d, "_dump_nccl_trace")
    dump = getattr(c10d, "_dump_nccl_trace" if nccl else "_dump_fr_trace")
    path = folder / f"iteration_{iteration}" / f"rank_{rank}"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(dump(includeStackTraces=False) if nccl else dump())  # Stacks take the GIL.
