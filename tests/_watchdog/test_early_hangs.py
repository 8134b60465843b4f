"""A function that hangs at once in every attempt ends the job, as the same exception does."""

import time

import pytest
import torch
import torch.distributed as dist

from inprocess.initialize import RetryController
from inprocess.rank_assignment import MaxActiveWorldSize

QUICK = {"soft_timeout": 0.6, "hard_timeout": 10}


def test_three_in_a_row_end_the_job(run):
    def train(me, call):
        me.up(call)
        dist.barrier() if me.rank else time.sleep(3600)

    job = run(train, rank_assignment=MaxActiveWorldSize(2), soft_timeout=1.5, hard_timeout=10)
    assert job.last["iteration"] == 2
    for rank in range(3):
        assert job.raised[rank].startswith("RestartAbort")
        assert "3 attempts in a row hung at their start: rank 0" in job.raised[rank]


def work(seconds):
    for _ in range(int(seconds / 0.05)):
        time.sleep(0.05)


@pytest.mark.parametrize("sign", ["ping", "update", "time", "RetryController"])
def test_attempt_that_got_going_starts_the_count_afresh(run, sign):
    optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)], 0.1)

    def train(me, call):
        if call.iteration == 2:
            {"ping": call.ping, "update": optimizer.step, "time": lambda: work(0.9)}.get(
                sign, int
            )()
        time.sleep(3600 * (call.iteration < 4))
        return call.iteration

    limit = RetryController(10) if sign == "RetryController" else None
    assert run(train, size=1, initialize=limit, **QUICK).returned == {0: 4}
