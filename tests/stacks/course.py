"""One training task, and the faults that every stack is put through while it runs it."""

import functools
import os
import re
import sys
import threading
import traceback
from unittest import mock

import psutil
import torch
import torch.distributed as dist
from torch import nn

from inprocess._process import garbage
from inprocess.data import GlobalBatchLoader
from inprocess.rank_assignment import MaxActiveWorldSize
from tests.harness import die, throw, until

STEPS, BATCH, WIDTH, SAVE_EVERY = 10, 12, 6, 2
DATA = torch.randn(48, WIDTH, generator=torch.Generator().manual_seed(1), dtype=torch.float64)

# Processes; each attempt's fault and victim; the launch ranks that are active at the end.
WAYS = {
    "none": (3, [], [0, 1, 2]),
    "same": (3, [(throw, 1)], [0, 1, 2]),
    "spare": (4, [(die, 0)], [1, 2, 3]),
    "smaller": (3, [(die, 0)], [1, 2]),
    "all": (4, [(throw, 1), (die, 0), (die, 2)], [1, 3]),
    "twenty": (3, [(throw, n % 3) for n in range(20)], [0, 1, 2]),
}


def build():
    torch.manual_seed(0)
    blocks = [
        nn.Sequential(nn.Linear(WIDTH, 12), nn.Tanh(), nn.Linear(12, WIDTH)) for _ in range(3)
    ]
    return nn.Sequential(*blocks).double()


def optimizer_for(model):
    return torch.optim.AdamW(model.parameters(), lr=0.01)


def loss_of(output):
    return (output - 1).square().mean()


def flat(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors]).tolist()


def batches(loader):
    while loader.step < STEPS:
        for batch in loader:
            yield loader.step - 1, batch
            if loader.step == STEPS:
                return


def weights_in_one_process():
    model = build()
    optimizer = optimizer_for(model)
    for _, batch in batches(GlobalBatchLoader(DATA, BATCH, rank=0, num_replicas=1)):
        optimizer.zero_grad()
        loss_of(model(batch)).backward()
        optimizer.step()
    return flat(model.parameters())


class Course:
    """A rank's view of one attempt."""

    def __init__(self, me, call, way):
        self.me, self.call, self.folder, self._way = me, call, me.folder, way
        self.begun = False

    def step(self, step):
        """Call it before each step's collectives."""
        me, call, (_, faults, _) = self.me, self.call, WAYS[self._way]
        if not self.begun:
            self.begun = True
            me.up(call)
            me.log("resumed", step=step, iteration=call.iteration)
        if step == (3 if self._way == "twenty" else 3 + 2 * call.iteration):
            if self._way == "twenty":
                log_usage(me)
            if call.iteration < len(faults):
                me.strike(call, *faults[call.iteration], iteration=call.iteration)

    def save(self, step, state):
        if (step + 1) % SAVE_EVERY == 0:
            if dist.get_rank() == 0:
                torch.save(state, self.folder / "new.pt")
                os.replace(self.folder / "new.pt", self.folder / "saved.pt")
            dist.barrier()

    def load(self):
        return torch.load(path) if (path := self.folder / "saved.pt").exists() else None


def log_usage(me):
    until(lambda: not any(t.name == "inprocess-discard" for t in threading.enumerate()))
    process = psutil.Process()
    me.log(
        "usage",
        fds=process.num_fds(),
        threads=process.num_threads(),
        children=len(process.children()),
        memory=process.memory_info().rss,
    )


def follow(jobs, stack, way, **options):
    """Runs `stack(course)`, checks the job's course, and returns the final weights of each rank."""
    size, faults, members = WAYS[way]
    job = jobs.wrap(
        lambda me, call: stack(Course(me, call, way)),
        size,
        env={"OMP_NUM_THREADS": 1},
        rank_assignment=MaxActiveWorldSize(3),
        max_no_progress_cycles=0,
        **options,
    ).wait(limit=400)
    assert job.completed(members, restarts=len(faults))
    assert len(job.events("fault")) == len(faults)
    assert all(event["step"] > 0 for event in job.events("resumed") if event["iteration"])
    assert "after the restart" not in job.output()
    if way == "twenty":
        assert_flat(job)
    return [job.returned[who] for who in members]


def show_every_leak():
    """Also those that the user could not mend. Only for an `isolated` test."""
    garbage._log = mock.Mock(debug=garbage._log.warning, warning=garbage._log.warning)


def complaints(job):
    """Our lines, but for those of any restart."""
    usual = " ended| raised|from the copy|the environment|is attached"
    return [
        line for line in re.findall("inprocess: .*", job.output()) if not re.search(usual, line)
    ]


def assert_flat(job):
    for who in job.returned:
        usage = job.events("usage", who)
        early, late = usage[2:6], usage[-4:]
        for what, slack in {"fds": 0, "threads": 0, "children": 0, "memory": 8 << 20}.items():
            assert min(e[what] for e in late) <= max(e[what] for e in early) + slack, what


def assert_same(results, expected, tolerance=1e-9):
    assert expected != flat(build().parameters())
    for weights in results:
        torch.testing.assert_close(weights, expected, rtol=0, atol=tolerance)


def isolated(test):
    """Runs in a fork, since a framework in pytest's own heap would slow all later tests."""

    @functools.wraps(test)
    def run(jobs, **arguments):
        sys.stdout.flush()
        if (pid := os.fork()) == 0:
            code = 1
            try:
                try:
                    test(jobs, **arguments)
                finally:
                    jobs.close()
                code = 0
            except BaseException:
                traceback.print_exc()
            finally:
                sys.stdout.flush()
                sys.stderr.flush()
                os._exit(code)
        assert os.waitpid(pid, 0)[1] == 0, "see the captured stderr"

    return run
