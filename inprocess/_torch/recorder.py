"""Saves torch's flight recorder."""

from pathlib import Path

import torch


def save(folder: Path, iteration: int, rank: int) -> None:
    c10d = torch._C._distributed_c10d
    nccl = torch.cuda.is_initialized() and hasattr(c10d, "_dump_nccl_trace")
    dump = getattr(c10d, "_dump_nccl_trace" if nccl else "_dump_fr_trace")
    path = folder / f"iteration_{iteration}" / f"rank_{rank}"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(dump())
