"""What the wrapper says of groups and modules that outlive their attempt."""

import importlib

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import inprocess
from inprocess._diagnostics import holders
from tests.harness import throw, wrapped

HELD = {}


@pytest.fixture(autouse=True)
def dynamo():
    """DDP imports it, which would take each rank seconds."""
    importlib.import_module("torch._dynamo")


def leaking(keep):
    def train(me, call):
        me.up(call)
        replica = DistributedDataParallel(torch.nn.Linear(2, 2))
        keep(replica)
        me.strike(call, throw, iteration=min(call.iteration, 2))
        dist.barrier()

    return train


def warnings(job):
    assert job.completed([0, 1], restarts=3)
    return [line for line in job.output(0).splitlines() if "after the restart" in line]


@pytest.mark.parametrize(
    ("pick", "name"),
    [
        (lambda replica: replica, "DistributedDataParallel"),
        (lambda replica: replica.module, "Linear"),
        (lambda replica: replica.process_group, "ProcessGroup"),
    ],
)
def test_leak_is_reported_once_with_its_holder(run, pick, name):
    job = run(leaking(lambda replica: HELD.update({len(HELD): pick(replica)})), size=2)
    (line,) = warnings(job)
    assert f"a {name} is still referenced by the global `HELD` in test_leaks.py" in line


def test_callers_variable_is_named(jobs):
    def main(me):
        models = []
        wrapped(me, leaking(models.append))

    (line,) = warnings(jobs.spawn(main, size=2).wait())
    assert "by the variable `models` of main() in test_leaks.py" in line


@pytest.mark.parametrize("case", ["tensors", "built outside", "freed by a reset"])
def test_no_search_is_made_without_a_leak(jobs, monkeypatch, case):
    monkeypatch.setattr(holders, "find", None)

    def main(me):
        HELD["outside"] = torch.nn.Linear(2, 2)
        if case == "freed by a reset":
            inprocess.register_reset(lambda before, after: HELD.clear())
        pick = {"tensors": lambda m: list(m.parameters()), "built outside": lambda m: None}
        wrapped(me, leaking(lambda replica: HELD.update(x=pick.get(case, lambda m: m)(replica))))

    assert warnings(jobs.spawn(main, size=2).wait()) == []
