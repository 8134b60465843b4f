"""Fifty faults at random instants, the restores among them, against a run with none."""

import itertools
import os
import random
import signal
import threading
import time
import traceback

import attrs
import pytest
import torch
import torch.distributed as dist

from tests.harness import throw, until
from tests.memory.training import Training, assert_close, expected, results, resumed, with_spares

FAULTS, KILLS = 50, 10


class Endless(Training):
    def __call__(self, me, call):
        def strike(number, frame):
            if any("importlib" in entry.filename for entry in traceback.extract_stack(frame)):
                # Torch imports optional modules under `except Exception`.
                threading.Timer(0.01, os.kill, (os.getpid(), number)).start()
            elif me.kept and me.kept.pop():
                me.log("struck", at=traceback.format_stack(frame, 4))  # In case it is swallowed.
                throw()

        signal.signal(signal.SIGUSR1, strike)
        try:
            me.kept[:] = [True]
            me.log("entered", iteration=call.iteration)
            return super().__call__(me, call)
        finally:
            me.kept.clear()

    def reach(self, me, call, point, step):
        if point == "committed":
            me.log("committed", step=step + 1, iteration=call.iteration)

    def is_done(self, me):
        dist.all_reduce(done := torch.tensor(int((me.folder / "finish").exists())))
        return bool(done)


def torment(job, kills, shrinks):
    """A kill waits until the copies that the last one destroyed have been made again."""
    chance, size, attempt, killed_in = random.Random(), job.size - kills * (not shrinks), 0, -1
    fatal = set(chance.sample(range(FAULTS), kills))

    def entered():
        found = [event for event in job.events("entered") if event["iteration"] >= attempt]
        assert not job.raised
        return [event for event in found if event["iteration"] == found[-1]["iteration"]]

    def is_safe():
        return any(event["iteration"] > killed_in for event in job.events("committed"))

    for fault in range(FAULTS):
        until(lambda: len(entered()) == size)  # noqa: B023
        victim = chance.choice(entered())
        if fault in fatal:
            until(is_safe)
            killed_in, size = victim["iteration"], size - shrinks
        if chance.random() < 0.7:
            job.await_event("committed", iteration=victim["iteration"])
        time.sleep(chance.uniform(0, 0.1))
        job.signal(victim["who"], signal.SIGKILL if fault in fatal else signal.SIGUSR1)
        attempt = victim["iteration"] + 1
    until(entered)
    (job.folder / "finish").touch()
    return job.wait()


@pytest.mark.soak
@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
@pytest.mark.parametrize(
    ("mode", "size"), [("snapshot", 2), ("snapshot", 4), ("default", 4), ("shrinking", 4)]
)
def test_fifty_faults(jobs, run, kind, mode, size):
    snapshot, shrinks = mode == "snapshot", mode == "shrinking"
    kills, spares = (2, {}) if shrinks else (KILLS, with_spares(size))
    training = Endless(kind, snapshot, 10**9, options={"snapshot": snapshot})
    ranks = size + kills * (not shrinks)
    job = torment(jobs.wrap(training, ranks, max_no_progress_cycles=0, **spares), kills, shrinks)
    steps = results(job)[0]["shared"][-1]
    wanted = expected(run, attrs.evolve(Training(kind, snapshot), steps=steps), size)
    if (mode, size) == ("snapshot", 2):
        assert results(job) == wanted
    else:
        assert_close(results(job), wanted, 1e-7)
    assert "not to the bit" not in job.output()
    starts, lost = {e["iteration"]: e["step"] for e in job.events("resumed")}, []
    for before, after in itertools.pairwise(sorted(starts)):
        done = [e["step"] for e in job.events("committed") if e["iteration"] == before]
        lost.append(max(done, default=starts[before]) - starts[after])
    assert max(lost) <= (0 if kind == "ddp" and not snapshot else 1)
    print(f"{steps} steps, {len(resumed(job))} restores, {sum(n > 0 for n in lost)} went back one")
