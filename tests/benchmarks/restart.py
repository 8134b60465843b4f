"""Time from a fault to the slowest rank's first collective, beside the cost of bare new groups."""

import statistics
import tempfile
import time

import torch
import torch.distributed as dist

from tests.harness import Jobs, die, throw

RANKS, ROUNDS = 4, 15


def floor(jobs):
    """Destroying and rebuilding the default group by hand, on a store that is already up."""

    def main(me):
        store = dist.TCPStore("127.0.0.1", job.port, RANKS, me.rank == 0)
        for round_ in range(ROUNDS + 1):
            began = time.monotonic()
            if round_:
                dist.destroy_process_group()
            prefixed = dist.PrefixStore(str(round_), store)
            dist.init_process_group("gloo", store=prefixed, rank=me.rank, world_size=RANKS)
            dist.all_reduce(torch.ones(1))
            me.log("took", round=round_, seconds=time.monotonic() - began)
            dist.barrier()

    job = jobs.new(RANKS)
    for rank in range(RANKS):
        job.start(rank, main)
    events = job.wait().events("took")
    return statistics.median(
        max(e["seconds"] for e in events if e["round"] == n) for n in range(1, ROUNDS + 1)
    )


def restart(jobs, fault, victim):
    def train(me, call):
        me.up(call)
        me.strike(call, fault, victim)
        dist.barrier()

    def once():
        job = jobs.wrap(train, RANKS + (fault is die)).wait()
        assert len(job.returned) == RANKS
        return job.last["t"] - job.events("fault")[0]["t"]

    return statistics.median(once() for _ in range(ROUNDS))


def main():
    cases = {"exception": (throw, 1), "SIGKILL": (die, 1), "SIGKILL of rank 0": (die, 0)}
    with tempfile.TemporaryDirectory() as folder:
        jobs = Jobs(folder)
        print(f"{'floor':<18} {(bare := floor(jobs)) * 1000:5.1f} ms")
        for name, case in cases.items():
            took = restart(jobs, *case)
            print(f"{name:<18} {took * 1000:5.1f} ms  {took / bare:.2f} of the floor")


if __name__ == "__main__":
    main()
