"""Slow ranks: naming them, and finding out by experiment whether to evict their processes."""

import json
import random
import subprocess
import sys
import time

import pytest
import torch
import torch.distributed as dist
from click.testing import CliRunner
from torch import nn

from inprocess._membership.protocol import messages as m
from inprocess._membership.protocol.attempts.stragglers import MOST_TRIALS, SWEEPS, Stragglers
from inprocess._membership.protocol.rank_table import RankTable
from inprocess._reporting.journal import Finding, Reader
from inprocess.cli import main
from tests.harness import until

SOAK = pytest.mark.soak


def training(steps, seconds, way="ddp"):
    """`seconds(launch rank, rank, step)` is how long a step's work takes."""

    def train(me, call):
        dist.init_process_group("gloo")
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
        if way == "fsdp":
            from torch.distributed.fsdp import fully_shard

            fully_shard(model)
        elif way == "tensor parallel":
            from torch.distributed.tensor import Replicate, parallel

            style = parallel.RowwiseParallel(input_layouts=Replicate())
            parallel.parallelize_module(model[0], dist.init_device_mesh("cpu", (2,)), style)
        elif way != "by hand":
            model = nn.parallel.DistributedDataParallel(model)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        memory = call.remember(model=model, optimizer=optimizer)

        def passes(batch):
            model(batch).square().mean().backward()

        passes = torch.compile(passes, backend="aot_eager") if way == "compiled" else passes
        for step in range(memory.step, steps):
            time.sleep(seconds(me.rank, call.state.rank, step))
            optimizer.zero_grad()
            passes(torch.randn(8, 4))
            for parameter in model.parameters() if way == "by hand" else ():
                dist.all_reduce(parameter.grad)
            optimizer.step()
            me.log("step", step=step, rank=call.state.rank)
            memory.commit()
        return call.iteration

    return train


def findings(folder):
    found = sorted((r for r in Reader(folder) if isinstance(r, Finding)), key=lambda r: r.time)
    return [(record.finding, record.rank) for record in found]


def twice_as_slow(who, rank, step):
    return 0.1 * (1 + (who == 1))


@pytest.mark.parametrize(
    ("way", "seconds"),
    [
        ("ddp", lambda who, rank, step: 0.06 * who),
        *(
            pytest.param(w, twice_as_slow, marks=SOAK)
            for w in ("ddp", "fsdp", "by hand", "compiled", "tensor parallel")
        ),
    ],
)
def test_a_slow_rank_is_named_once_within_50_steps(jobs, tmp_path, way, seconds):
    job = jobs.wrap(training(10**6, seconds, way), 2, journal_dir=tmp_path)
    until(lambda: "is slow" in job.output() or len(job.events("step", 0)) > 50)
    assert "inprocess: rank 1 (" in until(job.output, 5) and "times as long" in job.output()
    command = [sys.executable, "-m", "inprocess", "status", "--json", "--pid", str(job.pids[0])]
    rows = json.loads(subprocess.check_output(command))["ranks"]
    assert [row["health"] for row in rows] == ["HEALTHY", "SLOW"]
    assert rows[1]["slowness"]["factor"] > 1.5
    assert findings(tmp_path) == [("slow", 1)]
    assert len(job.output().splitlines()) == 1


@pytest.mark.parametrize(
    ("slow", "seconds"), [(1, (0, 0.06)), pytest.param(0, (0.1, 0.2), marks=SOAK)]
)
def test_a_process_that_is_slow_in_any_rank_is_evicted_and_no_step_is_lost(
    jobs, tmp_path, slow, seconds
):
    train = training(110, lambda who, rank, step: seconds[who == slow])
    names = lambda rank: {"INPROCESS_NODE_NAME": f"node{rank}.example.org"}  # noqa: E731
    job = jobs.wrap(train, 3, names, spares=1, evict_stragglers=True, journal_dir=tmp_path).wait()
    assert job.returned == {1 - slow: 2, 2: 2}
    assert "it is slow in any rank" in job.raised[slow]
    assert [e["step"] for e in job.events("step") if not e["rank"]] == list(range(110))
    assert findings(tmp_path) == [("slow", slow), ("convicted", slow), ("evicted", slow)]
    hosts = CliRunner().invoke(main, ["report", str(tmp_path), "--bad-hosts"]).output
    assert hosts == f"node{slow}\n"


@pytest.mark.parametrize(
    ("seconds", "verdict"),
    [
        (lambda who, rank, step: 0.06 * rank, "rank 1 is slow whichever process runs it"),
        pytest.param(
            lambda who, rank, step: 0.06 * (who == 1 and step < 36),
            "no longer slow",
            marks=SOAK,
        ),
    ],
)
def test_slowness_that_is_not_the_processs_evicts_nobody(jobs, seconds, verdict):
    job = jobs.wrap(training(120, seconds), 3, spares=1, evict_stragglers=True).wait()
    assert job.returned == {0: 1, 1: 1, 2: None}
    assert verdict in job.output()


@SOAK
def test_no_trial_where_the_job_could_not_do_without_the_process(jobs):
    job = jobs.wrap(training(60, twice_as_slow), 2, elastic=False, evict_stragglers=True).wait()
    assert job.returned == {0: 0, 1: 0}


@SOAK
@pytest.mark.parametrize("batch", range(10))
def test_no_healthy_process_is_evicted_in_100_jobs(jobs, batch):
    """Each has noise, uneven stages, evaluations on one rank, and pauses like the collector's."""

    def start(seed):
        stages = random.Random(seed).choice([(1, 1, 1), (1, 1, 2), (1, 1.4, 3), (2, 1, 1)])

        def seconds(who, rank, step):
            dice = random.Random(f"{seed} {who} {step}")
            evaluation = 0.15 * (rank == 0 and step % 25 == 24)
            pause = 0.06 * (dice.random() < 0.05)
            return 0.02 * stages[rank] * dice.lognormvariate(0, 0.2) + evaluation + pause

        return jobs.wrap(training(130, seconds), 4, spares=1, evict_stragglers=True)

    for pair in range(5):
        for job in [start(10 * batch + 2 * pair + index) for index in range(2)]:
            assert not job.wait().raised
            assert len(job.returned) == 4


def test_trials_are_bounded():
    peers = tuple(m.Peer(rank, "h", "m", "a", 1, rank) for rank in range(3))
    stragglers, trials = Stragglers(RankTable.of(m.View(peers, 3)), lambda news: None), m.Trials()
    for _ in range(3 * MOST_TRIALS):  # It is slow until each trial begins.
        stragglers.begin(trials)
        for work in [1] * 2 * SWEEPS + [3] * SWEEPS:
            for rank in range(3):
                stragglers.hear(rank, m.Pace(0, *[work if rank == 2 else 1] * 2, work))
            assert stragglers.convicted() is None
            stragglers.choose(lambda rank: True)
        trials = stragglers.next_trials(is_planned=True)
    assert trials.count == MOST_TRIALS
