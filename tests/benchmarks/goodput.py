"""The share of time that goes into steps that count, with a fault every 10 s and `remember`."""

import itertools
import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from inprocess.rank_assignment import MaxActiveWorldSize
from tests.benchmarks.restart import in_new_jobs
from tests.harness import die, throw

RANKS, PERIOD = 4, 10.0
FAULTS = [(throw, 1), (die, 0), (throw, 2), (die, 3), (throw, 4), (throw, 1)]


def train(me, call):
    dist.init_process_group("gloo")
    layers = [torch.nn.Linear(512, 512) for _ in range(4)]
    model = DistributedDataParallel(torch.nn.Sequential(*layers))
    optimizer = torch.optim.AdamW(model.parameters())
    memory = call.remember(model=model, optimizer=optimizer)
    end = time.monotonic() + PERIOD
    for _ in itertools.count() if call.iteration < len(FAULTS) else range(1):
        loss = model(torch.randn(256, 512)).square().mean()
        if time.monotonic() >= end and me.rank == FAULTS[call.iteration % len(FAULTS)][1]:
            FAULTS[call.iteration][0]()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        memory.commit()
        me.log("step", step=memory.step, iteration=call.iteration)


def measure(jobs):
    """Seen from a rank that lives throughout. Each step counts for the time of a usual one."""
    job = jobs.wrap(train, RANKS + 2, rank_assignment=MaxActiveWorldSize(RANKS))
    time.sleep(PERIOD * len(FAULTS))
    steps = job.wait().events("step", 2)
    assert [event["step"] for event in steps] == list(range(1, len(steps) + 1))
    pairs = list(itertools.pairwise(steps))
    usual = [b["t"] - a["t"] for a, b in pairs if a["iteration"] == b["iteration"]]
    step = sum(usual) / len(usual)
    return step * len(pairs) / (steps[-1]["t"] - steps[0]["t"]), step


if __name__ == "__main__":
    share, step = in_new_jobs(measure)
    print(f"useful time {share:.1%}, at {step * 1000:.0f} ms a step and {len(FAULTS)} faults")
