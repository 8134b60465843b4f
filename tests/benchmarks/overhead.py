"""What the wrapper costs a job that does not fail, beside NVIDIA's."""

import compileall
import functools
import os
import signal
import statistics
import subprocess
import sys
import time
import timeit
from pathlib import Path

import psutil

from inprocess import CallWrapper
from tests.benchmarks import peers
from tests.benchmarks.restart import in_new_jobs
from tests.harness import wrapped

CALL_SECONDS, IDLE_SECONDS, STEP, STEPS = 5, 10, 0.01, 600
WRAPPERS = {
    "inprocess": wrapped,
    "NVIDIA, defaults": functools.partial(peers.nvidia, setting="defaults"),
    "NVIDIA, tuned": functools.partial(peers.nvidia, setting="tuned"),
}
CALLS = {
    "ping": "call.ping()",
    "atomic": "with call.atomic(): pass",
    "section": "with call.section('step'): pass",
}


class Bare:
    """The least that Python can do: a ping reads the clock, and so does each end of a section."""

    def ping(self):
        self.at = time.monotonic()

    def __exit__(self, kind, error, frames):
        self.at = time.monotonic()

    def section(self, name):
        return self

    __enter__ = ping


def calls(me, call):
    """The best of many short runs, spread over seconds, since a shared core's speed drifts."""
    timers = {
        name: timeit.Timer(code, globals={"call": call})
        for name, code in CALLS.items()
        if hasattr(call, name)
    }
    best, end = dict.fromkeys(timers, 1.0), time.monotonic() + CALL_SECONDS
    while time.monotonic() < end:
        best = {name: min(best[name], timer.timeit(2000) / 2000) for name, timer in timers.items()}
    return best


def show_calls(name, times):
    print(f"{name}:", ", ".join(f"{call} {took * 1e6:.2f} us" for call, took in times.items()))


def cpu_seconds(process):
    """The scheduler's count, since ticks of 10 ms are too coarse."""
    tasks = [f"/proc/{process.pid}/task/{thread.id}/schedstat" for thread in process.threads()]
    return sum(int(Path(task).read_text().split()[0]) for task in tasks) / 1e9


def idles(me, call):
    time.sleep(2)
    pids = [int(file.read_text()) for file in me.folder.glob(f"monitor.{me.rank}")]
    processes = [psutil.Process(), *map(psutil.Process, pids)]
    before = sum(map(cpu_seconds, processes))
    time.sleep(IDLE_SECONDS)
    share = (sum(map(cpu_seconds, processes)) - before) / IDLE_SECONDS
    return share, sum(helper.memory_full_info().pss for helper in processes[1:])


def under(wrap, train, size):
    """The results are logged, since NVIDIA's wrapper may not return after so many calls."""

    def measure(jobs):
        job = jobs.spawn(lambda me: wrap(me, lambda *a: me.log("result", value=train(*a))), size)
        time.sleep(
            2 + (IDLE_SECONDS if train is idles else CALL_SECONDS)
        )  # Looking often would take a core.
        job.await_event("result", size)
        return job.by_rank("result", "value")

    return in_new_jobs(measure)


def slowdown(marks, me, call):
    """The share of a busy step that goes into `marks`, the signal handler and the other threads.

    Timing steps with and without the wrapper would show only the machine's own noise.
    """

    def timed(function, *arguments):
        began = time.perf_counter()
        function(*arguments)
        spent.append(time.perf_counter() - began)

    spent, probe = [], signal.SIGRTMIN + 8
    signal.signal(probe, functools.partial(timed, signal.getsignal(probe)))
    began, others = time.monotonic(), time.process_time() - time.thread_time()
    for step in range(STEPS):
        timed(marks, call, step)
        while time.monotonic() < began + (step + 1) * STEP:
            pass
    return (sum(spent) + time.process_time() - time.thread_time() - others) / (STEPS * STEP)


def all_marks(call, step):
    with call.section("step"):
        call.ping(step)
        call.safe_point()


FOOTPRINT = """
import os, psutil, torch, torch.distributed as dist

def train():
    store = dist.TCPStore("127.0.0.1", 0, is_master=True) if not WRAPPED else dist.HashStore()
    dist.init_process_group("gloo", store=store, rank=0, world_size=1)
    dist.all_reduce(torch.ones(1))
    torch.optim.SGD([torch.ones(1, requires_grad=True)]).step()
    print(psutil.Process().memory_info().rss - psutil.Process().memory_info().shared)

if WRAPPED:
    import inprocess
    train = inprocess.Wrapper()(train)
train()
"""


def footprint():
    """On fresh interpreters, so that imports count. Mapped files, which ranks share, do not."""
    compileall.compile_dir(Path(__file__).parents[2] / "inprocess", quiet=1)  # As pip does.
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    inside, outside = (
        int(subprocess.check_output([sys.executable, "-c", f"WRAPPED = {on}{FOOTPRINT}"], env=env))
        for on in (True, False)
    )
    return inside - outside


def main():
    show_calls("bare Python", calls(None, Bare()))
    for name, wrap in list(WRAPPERS.items())[: 1 if "--alone" in sys.argv else None]:
        if name != "NVIDIA, tuned":
            show_calls(name, under(wrap, calls, 1)[0])
        shares, helpers = zip(*under(wrap, idles, 4).values(), strict=True)
        share, helper = statistics.mean(shares), statistics.mean(helpers) / 2**20
        print(f"{name}: idle at {share:.3%} of a core a rank", end=" ")
        print(f"({max(shares):.3%} at most), helper process {helper:.0f} MiB")
    print(f"inprocess: {footprint() / 2**20:.1f} MiB more in a rank")
    for name, marks in {
        "a ping": CallWrapper.ping,
        "a section and a safe point too": all_marks,
    }.items():
        share = under(wrapped, functools.partial(slowdown, marks), 1)[0]
        print(f"inprocess: a {STEP * 1e3:g} ms step with {name} is {share:.2%} slower")


if __name__ == "__main__":
    main()
