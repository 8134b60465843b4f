"""`inprocess status` and `inprocess doctor`, and what all commands share."""

import json
import os
import resource
import signal
import subprocess
import sys
import time

import pytest
import torch
import torch.distributed as dist
from click.testing import CliRunner

from inprocess import FaultToleranceConfig
from inprocess.cli import main
from inprocess.cli.doctor import descriptors, folders, launcher
from inprocess.rank_assignment import MaxActiveWorldSize


def command(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def test_status_shows_each_rank_and_disturbs_none(jobs):
    def train(me, call):
        dist.init_process_group("gloo")
        call.ping(40 + me.rank)
        me.up(call)
        while not me.events("finish"):
            time.sleep(0.01)

    def env(rank):
        return {"INPROCESS_NODE_NAME": f"[red]n{rank}\x1b"}

    job = jobs.wrap(train, 4, env, rank_assignment=MaxActiveWorldSize(2))
    job.await_event("up", 2)
    job.signal(0, signal.SIGKILL)
    job.await_event("up", 2, iteration=1)
    status = json.loads(command("status", "--json", "--pid", job.pids[3]).output)
    assert (status["attempt"], status["phase"], status["step"]) == (1, "running", 42)
    assert [(r["rank"], r["pid"], r["role"], r["health"], r["step"]) for r in status["ranks"]] == [
        (None, None, "lost", "DEAD", None),
        (0, job.pids[1], "active", "HEALTHY", 41),
        (1, job.pids[2], "active", "HEALTHY", 42),
        (None, job.pids[3], "spare", "HEALTHY", None),
    ]
    output = command("status", "--pid", job.pids[1]).output
    assert output.startswith("Attempt 1, running at step 42: 2 active, 1 lost, 1 spare.")
    assert "[red]n0\\x1b" in output
    job.log("finish")
    assert job.wait().completed([1, 2], spares=[3])


def test_drain_of_a_function_with_no_safe_point_needs_force(jobs):
    def train(me, call):
        me.up(call)
        while not dist.all_reduce(done := torch.tensor(len(me.events("finish")))) and not done:
            time.sleep(0.01)

    def findings():
        rows = json.loads(command("status", "--json", *where).output)["ranks"]
        return [(row["role"], row["finding"]) for row in rows]

    job = jobs.wrap(train, 3, lambda rank: {"INPROCESS_NODE_NAME": f"node{min(rank, 1)}"})
    job.await_event("up")
    where = "--pid", job.pids[2]
    waited = command("drain", "node0", "--timeout", 1, *where)
    assert (waited.exit_code, "add --force" in waited.stderr) == (1, True)
    assert findings() == [("active", "is to be drained"), ("active", ""), ("active", "")]
    assert command("drain", "node0", "--force", "--undo", *where).exit_code == 2
    assert command("drain", "node0", "--force", *where).stdout.endswith("is out of the job.\n")
    assert job.await_event("up", 2, iteration=1)["cause"] == ["planned", []]
    assert findings() == [("lost", "was drained"), ("active", ""), ("active", "")]
    assert "too few ranks" in command("drain", "node1", "--force", *where).stderr
    job.log("finish")
    assert job.wait().completed([1, 2], restarts=1)


def test_job_is_found_by_its_launcher_and_two_are_told_apart(jobs):
    def train(me, call):
        me.log("up")
        me.await_event("finish")

    (first := jobs.wrap(train, 1)).await_event("up")
    assert command("status", "--pid", os.getpid()).output.startswith("Attempt 0")
    (second := jobs.wrap(train, 1)).await_event("up")
    choices = command("status", "--pid", os.getpid()).stderr
    for job in first, second:
        assert f"--pid {job.pids[0]}  " in choices
        job.log("finish")
        job.wait()


def test_status_of_no_job_is_one_line(tmp_path):
    for arguments in ["--pid", os.getpid()], ["--rendezvous-file", tmp_path / "missing"]:
        result = command("status", *arguments)
        assert (result.exit_code, result.stderr.count("\n")) == (1, 1)


@pytest.mark.parametrize("name", ["", *main.commands])
def test_help_has_an_example(name):
    assert "Example" in command(*name.split(), "--help").output


def test_doctor_names_each_harm_and_restarts_two_ranks(tmp_path):
    env = {
        "TORCH_NCCL_ENABLE_MONITORING": "1",
        "SLURM_KILL_BAD_EXIT": "1",
        "INPROCESS_SOFT_TIMOUT": "3",
        "INPROCESS_BARRIER_TIMEOUT": "5m",
        "INPROCESS_STORAGE_HEALTHCHECK_PATH": str(tmp_path / "missing"),
    }
    doctor = [sys.executable, "-m", "inprocess", "doctor"]
    done = subprocess.run(doctor, env=os.environ | env, capture_output=True, text=True)
    lines = done.stdout.splitlines()
    harms = [index for index, line in enumerate(lines) if line.startswith(("warn", "FAIL"))]
    assert (done.returncode, len(harms)) == (1, 3), done.stdout
    assert "ok    safeguards" in done.stdout
    assert "TORCH_NCCL_ENABLE_MONITORING would end or stall a rank" in done.stdout
    assert all(lines[index + 1].startswith(" ") for index in harms)
    assert "barrier_timeout = 5m, from INPROCESS_BARRIER_TIMEOUT" in done.stdout
    assert lines[-1].startswith("ok    restart")


def test_doctor_finds_limits_folders_and_variables(monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (1024, 4096))
    assert [next(descriptors(size)).level for size in (800, 900)] == ["ok", "FAIL"]
    config = FaultToleranceConfig(journal_dir=f"{os.devnull}/journal")
    assert [finding.topic for finding in folders(config)] == ["journal_dir"]
    for environ in {"RANK": "0", "WORLD_SIZE": "2"}, {"GLOO_SOCKET_IFNAME": "no0"}:
        assert [finding.level for finding in launcher(environ)] == ["FAIL"]
