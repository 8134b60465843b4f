"""Time from a fault to the slowest rank's first collective, beside the floor and the peers."""

import functools
import statistics
import sys
import tempfile
import time

import torch
import torch.distributed as dist

from tests.benchmarks import peers
from tests.harness import Jobs, die, throw, wrapped

RANKS, ROUNDS, PEER_ROUNDS = 4, 15, 3
CASES = {"exception": (throw, 1), "SIGKILL": (die, 1), "SIGKILL of rank 0": (die, 0)}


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


def in_process(wrap, jobs, fault, victim):
    train = functools.partial(peers.one_fault, fault, victim)
    return peers.recovery(jobs.spawn(lambda me: wrap(me, train), RANKS + (fault is die)))


def torchft(tuned, jobs, fault, victim):
    return peers.recovery(peers.torchft(jobs, tuned))


def torchrun(tuned, jobs, fault, victim):
    with peers.torchrun(jobs, fault, tuned) as job:
        return peers.recovery(job)


def contenders():
    """Each with the cases that apply to it."""
    yield "inprocess", functools.partial(in_process, wrapped), list(CASES), ROUNDS
    if "--alone" in sys.argv:
        return
    for setting in "defaults", "frames released", "tuned":
        once = functools.partial(in_process, functools.partial(peers.nvidia, setting=setting))
        yield f"NVIDIA, {setting}", once, list(CASES)[: 2 + (setting == "tuned")], PEER_ROUNDS
    for tuned, setting in enumerate(["defaults", "tuned"]):
        yield f"torchft, {setting}", functools.partial(torchft, tuned), ["SIGKILL"], PEER_ROUNDS
        yield f"torchrun, {setting}", functools.partial(torchrun, tuned), ["SIGKILL"], PEER_ROUNDS


def in_new_jobs(measure, *arguments):
    with tempfile.TemporaryDirectory() as folder:
        jobs = Jobs(folder)
        try:
            return measure(jobs, *arguments)
        finally:
            jobs.close(show=False)


def main():
    print(f"{'floor':<44} {(bare := in_new_jobs(floor)) * 1000:7.1f} ms")
    for name, once, cases, rounds in contenders():
        for case in cases:
            times = []
            while len(times) < rounds and None not in times:
                times.append(in_new_jobs(once, *CASES[case]))
            if None in times:
                print(f"{name:<25} {case:<18} not back after 20 s, in round {len(times)}")
            else:
                took = statistics.median(times)
                print(
                    f"{name:<25} {case:<18} {took * 1000:7.1f} ms  {took / bare:.2f} of the floor"
                )


if __name__ == "__main__":
    main()
