"""Sick ranks in real jobs."""

import os
import subprocess

import pytest
import torch.distributed as dist

from inprocess.health_check._gpu import Gpu, NeedsDrain
from inprocess.rank_assignment import MaxActiveWorldSize
from tests.harness import die, throw, until, usual


def ports(folder, size):
    """Gives each rank a NIC of its own."""
    for rank in range(size):
        set_state(folder, rank, "4: ACTIVE")
    return lambda rank: {"INPROCESS_LINK_STATE_PATH_TEMPLATE": folder / f"{rank}/{{nic}}/state"}


def set_state(folder, rank, state):
    (nic := folder / f"{rank}/mlx5_0").mkdir(parents=True, exist_ok=True)
    (nic / "new").write_text(state + "\n")
    (nic / "new").replace(nic / "state")


def until_told(me, call):
    me.up(call)
    while not call.iteration:
        dist.barrier()


@pytest.mark.parametrize("victim", [0, 1])
def test_rank_whose_link_goes_down_mid_attempt_is_replaced_by_a_spare(jobs, tmp_path, victim):
    options = {"rank_assignment": MaxActiveWorldSize(3), "node_health_check_interval": 0.05}
    job = jobs.wrap(until_told, 4, ports(tmp_path, 4), **options)
    job.await_event("up", 3)
    set_state(tmp_path, victim, "1: DOWN")
    assert job.wait().completed([rank for rank in range(4) if rank != victim])
    finding = "HealthCheckError: 3 times in a row, port mlx5_0 was active and is DOWN"
    assert job.raised == {victim: finding}
    assert job.last["cause"] == ["loss", [victim]]
    assert "failed a health check: port mlx5_0" in job.last["description"]


@pytest.mark.parametrize("interval", [0.05, None])
def test_sick_spare_is_never_promoted_and_disturbs_nobody(jobs, tmp_path, interval):
    def train(me, call):
        me.up(call)
        me.await_event("go")
        me.strike(call, die)
        dist.barrier()

    options = {"rank_assignment": MaxActiveWorldSize(2), "node_health_check_interval": interval}
    job = jobs.wrap(train, 4, ports(tmp_path, 4), **options)
    job.await_event("up", 2)
    set_state(tmp_path, 2, "2: INIT")
    job.wait([2] if interval else []).log("go")
    assert job.wait().completed([0, 3])
    assert "is INIT" in job.raised[2]


def on_hosts(rank):
    return {"INPROCESS_NODE_NAME": f"node{rank // 2}", "LOCAL_RANK": rank % 2}


@pytest.mark.parametrize("host", [0, 1])
def test_host_with_a_hung_mount_is_left_out_before_the_first_attempt(run, tmp_path, host):
    os.mkfifo(tmp_path / f"node{host}")
    (tmp_path / f"node{1 - host}").mkdir()

    def env(rank):
        path = tmp_path / (f"node{rank // 2}" if rank % 2 == 0 else "read by nobody")
        return on_hosts(rank) | {"INPROCESS_STORAGE_HEALTHCHECK_PATH": f"{tmp_path}, {path}"}

    job = run(usual(throw, victim=2 - 2 * host), 4, env, health_check_timeout=1)
    assert job.completed([2 - 2 * host, 3 - 2 * host])
    assert "did not answer within 1 s" in job.raised[2 * host]
    assert "is out with its host" in job.raised[2 * host + 1]


def test_segment_file_excludes_its_task(run, tmp_path):
    (tmp_path / "segment_health_check.77.0").touch()
    (tmp_path / "segment_health_check.77.1").write_text("node2: Xid 79\n")

    def env(rank):
        task = {"SLURM_ARRAY_TASK_ID": rank // 2, "SLURM_PROCID": rank % 2, "LOCAL_RANK": 0}
        return task | {"SLURM_ARRAY_JOB_ID": 77, "INPROCESS_NODE_NAME": f"node{rank}"}

    job = run(lambda me, call: me.up(call), 4, env, segment_health_check_dir=tmp_path)
    assert job.completed([0, 1], restarts=0)
    assert "Xid 79" in job.raised[2]
    assert "is out with its task" in job.raised[3]


def test_children_left_behind_are_reported_once(run):
    def train(me, call):
        if not call.iteration:
            me.kept.append(child := subprocess.Popen(["sleep", "600"]))
            until(lambda: b"sleep" in open(f"/proc/{child.pid}/cmdline", "rb").read())  # noqa: SIM115
            throw()

    assert run(train, 1, check_remaining_processes=True).output().count("running: sleep 600") == 1
    assert "sleep 600" not in run(train, 1).output()


def test_gpu_that_asks_to_be_drained_leaves_at_a_safe_point(run, monkeypatch):
    def check(gpu):
        if os.environ["LOCAL_RANK"] == "1" and "TRAINING" in os.environ:
            raise NeedsDrain("it needs a drain and a reset")
        return "fine"

    def train(me, call):
        me.up(call)
        os.environ["TRAINING"] = "1"
        while not call.iteration:
            dist.barrier()
            call.safe_point()

    monkeypatch.setattr(Gpu, "check_recovery", check)
    job = run(train, 3, spares=1, node_health_check_interval=0.05)
    assert job.completed([0, 2])
    assert job.last["cause"] == ["planned", []]
    assert "was drained" in job.raised[1]
