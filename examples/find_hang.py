"""Finds a hang in a data loader within seconds, and names its line.

    inprocess run --nproc 4 examples/find_hang.py

Loading a batch may take 2 s, and a checkpoint 5 minutes. No single timeout could say both.
"""

import time

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset

import inprocess


class Samples(Dataset):
    def __init__(self, stuck_at: int | None) -> None:
        self.stuck_at = stuck_at

    def __len__(self) -> int:
        return 80

    def __getitem__(self, index: int) -> torch.Tensor:
        return self.read(index)

    def read(self, index: int) -> torch.Tensor:
        if index == self.stuck_at:
            time.sleep(3600)  # A file server that never answers.
        return torch.full([8], float(index))


@inprocess.Wrapper(rank_section_timeouts={"data": 2, "step": 10, "checkpoint": "5m"})
def train(call: inprocess.CallWrapper) -> None:
    dist.init_process_group("gloo")
    unlucky = call.iteration == 0 and dist.get_rank() == dist.get_world_size() - 1
    loader = DataLoader(Samples(stuck_at=42 if unlucky else None), batch_size=4)
    batches = iter(loader)
    for step in range(len(loader)):
        with call.section("data"):
            batch = next(batches)
        with call.section("step"):
            dist.all_reduce(batch)
        call.ping(step=step)
    with call.section("checkpoint"):
        if dist.get_rank() == 0:
            print(f"finished in attempt {call.iteration}")
        dist.barrier()


if __name__ == "__main__":
    train()
