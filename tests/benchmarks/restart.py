"""Time from a fault to the slowest rank's first collective, beside the floor and the peers."""

import collections
import functools
import os
import statistics
import sys
import tempfile
import time

import torch
import torch.distributed as dist

from tests.benchmarks import peers
from tests.harness import Jobs, die, throw, wrapped

RANKS, ROUNDS, PEERS_EVERY = 4, 15, 5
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
    job = jobs.spawn(lambda me: wrap(me, train), RANKS + (fault is die))
    if fault is die:  # As a launcher would: NVIDIA's monitor takes a zombie for alive.
        job.codes[victim] = os.waitpid(job.pids[victim], 0)[1]
    return peers.recovery(job)


def torchft(tuned, jobs, fault, victim):
    return peers.recovery(peers.torchft(jobs, tuned))


def torchrun(tuned, jobs, fault, victim):
    with peers.torchrun(jobs, fault, tuned) as job:
        return peers.recovery(job)


def contenders():
    """Each with the cases that apply to it, and the rounds from one of its turns to the next."""
    yield "inprocess", functools.partial(in_process, wrapped), list(CASES), 1
    if "--alone" in sys.argv:
        return
    for setting in "defaults", "frames released", "tuned":
        once = functools.partial(in_process, functools.partial(peers.nvidia, setting=setting))
        yield f"NVIDIA, {setting}", once, list(CASES)[: 2 + (setting == "tuned")], PEERS_EVERY
    for tuned, setting in enumerate(["defaults", "tuned"]):
        yield f"torchft, {setting}", functools.partial(torchft, tuned), ["SIGKILL"], PEERS_EVERY
        yield f"torchrun, {setting}", functools.partial(torchrun, tuned), ["SIGKILL"], PEERS_EVERY


def in_new_jobs(measure, *arguments):
    with tempfile.TemporaryDirectory() as folder:
        jobs = Jobs(folder)
        try:
            return measure(jobs, *arguments)
        finally:
            jobs.close(show=False)


def main():
    """The contenders take turns, with the floor among them, since a machine's speed drifts."""
    times = collections.defaultdict(list)
    for round_ in range(ROUNDS):
        times["floor", ""].append(in_new_jobs(floor))
        for name, once, cases, every in contenders():
            for case in cases * (round_ % every == 0):
                times[name, case].append(in_new_jobs(once, *CASES[case]))
    bare = statistics.median(times["floor", ""])
    for (name, case), all_rounds in times.items():
        print(f"{name:<25} {case:<18}", end="")
        if back := [seconds for seconds in all_rounds if seconds]:
            took, spread = (
                statistics.median(back),
                f"{min(back) * 1e3:.0f} to {max(back) * 1e3:.0f}",
            )
            print(f"{took * 1e3:7.1f} ms ({spread}), {took / bare:.2f} of the floor", end=" ")
        missing = len(all_rounds) - len(back)
        print(f"not back after 20 s in {missing} of {len(all_rounds)}" if missing else "")


if __name__ == "__main__":
    main()
