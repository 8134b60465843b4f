"""Serves requests with a tensor-parallel model, and answers all of them while ranks fail.

    inprocess run --nproc 4 examples/serve_tp.py --faults

Two replicas of two ranks each take half of the requests. With --faults, both ranks of replica 1
fail at once, and later one of them is killed. A folder stands in for a message queue: a request
is pending until its answer is in there.
"""

import argparse
import functools
import os
import shutil
import signal
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist

import inprocess

LAYOUT = inprocess.Layout(tp=2)
WIDTH, HIDDEN, REQUESTS = 16, 64, 24


def random_matrix(seed: int, *shape: int) -> torch.Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def full_weights() -> tuple[torch.Tensor, torch.Tensor]:
    return random_matrix(1000, WIDTH, HIDDEN), random_matrix(1001, HIDDEN, WIDTH)


@functools.lru_cache(maxsize=1)
def shard(place: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Outlives a restart, and is loaded again only if this process gets another place."""
    os.write(1, f"pid {os.getpid()} loads shard {place}\n".encode())
    up, down = full_weights()
    return up.chunk(LAYOUT.tp, dim=1)[place].clone(), down.chunk(LAYOUT.tp)[place].clone()


@inprocess.Wrapper(rank_assignment=LAYOUT)
def serve(call: inprocess.CallWrapper, answers: Path, faults: bool) -> bool:
    """Returns whether this is rank 0."""
    groups = call.stateless_groups(LAYOUT, backend="gloo")
    up, down = shard(groups.coordinates.tp)
    dp, leader = groups.dp.size(), groups.coordinates.tp == 0

    # Rank 0 reads the queue, so that all ranks agree on what is pending.
    pending = torch.tensor([not (answers / f"{n}.pt").exists() for n in range(REQUESTS)])
    inprocess.groups.broadcast(pending, 0, groups.dp)
    inprocess.groups.broadcast(pending, 0, groups.tp)

    for served, number in enumerate(pending.nonzero().flatten().tolist()[groups.dp.rank() :: dp]):
        request = random_matrix(number, WIDTH) if leader else torch.empty(WIDTH).double()
        inprocess.groups.broadcast(request, 0, groups.tp)
        answer = (request @ up).relu() @ down
        if faults and groups.coordinates.dp == 1 and served == 2:
            misbehave(call.iteration, leader)
        dist.all_reduce(answer, group=groups.tp)
        if leader:
            with call.atomic():
                torch.save(answer, answers / f"{number}.new")
                os.replace(answers / f"{number}.new", answers / f"{number}.pt")
        call.ping()
    return call.state.rank == 0


def misbehave(attempt: int, leader: bool) -> None:
    if attempt == 0:
        raise RuntimeError("replica 1 fails")
    if attempt == 1 and leader:
        os.kill(os.getpid(), signal.SIGKILL)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--faults", action="store_true", help="make replica 1 fail twice")
    faults = parser.parse_args().faults
    answers = Path(tempfile.gettempdir(), f"serve_tp-{os.getppid()}")
    answers.mkdir(exist_ok=True)
    if serve(answers, faults):
        up, down = full_weights()
        for number in range(REQUESTS):
            expected = (random_matrix(number, WIDTH) @ up).relu() @ down
            torch.testing.assert_close(torch.load(answers / f"{number}.pt"), expected)
        print(f"all {REQUESTS} answers match the unsharded model")
        shutil.rmtree(answers)


if __name__ == "__main__":
    main()
