"""Replacements, growth, draining and preemption, on real ranks."""

import os
import signal
import subprocess
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist

from inprocess._membership.transport.admin_client import is_running
from inprocess._membership.transport.job_address import read_address
from inprocess.initialize import RetryController
from inprocess.rank_assignment import MaxActiveWorldSize
from tests.harness import throw, until, wrapped


def steps(me, call):
    """Steps until the test says `finish`. No rank may be cut short in a planned restart."""
    me.up(call)
    step = 0
    try:
        while True:
            dist.all_reduce(done := torch.tensor(len(me.events("finish"))))
            time.sleep(0.002 * me.rank)
            step += 1
            call.safe_point()
            if done or call.should_stop:
                return step
    finally:
        me.log("left", iteration=call.iteration, step=step)


class Cluster:
    def __init__(self, jobs, size, main=None, env=lambda rank: {}, **options):
        self.job, self._env = jobs.new(size), env
        self.file = self.job.folder / "shared" / "job.json"
        options["rendezvous_file"] = self.file
        self._main = lambda me: (main or wrapped)(me, steps, **options)
        for rank in range(size):
            self.job.start(rank, self._main, env(rank))
        self.job.await_event("up")
        until(self.file.exists)

    def kill(self, rank):
        self.job.signal(rank, signal.SIGKILL)
        self.job.wait([rank])

    def replace(self, rank, **env):
        del self.job.codes[rank]
        self.job.start(rank, self._main, self._env(rank) | {"MASTER_ADDR": "gone.invalid"} | env)

    def await_attempt(self, iteration, size):
        return self.job.await_event("up", size, iteration=iteration)

    def drain(self, *arguments):
        command = [sys.executable, "-m", "inprocess", "drain", *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=60)
        return done.returncode, done.stdout + done.stderr

    def finish(self):
        self.job.log("finish")
        return self.job.wait()


def test_each_rank_is_replaced_and_growth_counts_against_no_limit(jobs):
    cluster = Cluster(jobs, 3, grow=True, initialize=RetryController(max_iterations=4))
    for rank in range(3):
        cluster.await_attempt(2 * rank, 3)
        cluster.kill(rank)
        cluster.await_attempt(2 * rank + 1, 2)
        cluster.replace(rank)
    assert cluster.await_attempt(6, 3)["cause"] == ["planned", []]
    job = cluster.finish()
    assert job.completed([0, 1, 2], restarts=6)
    for planned in 1, 3, 5:
        assert len({e["step"] for e in job.events("left") if e["iteration"] == planned}) == 1
    assert "ended: taking in rank 2. Attempt 6 runs on 3 ranks, spare 2 as rank 2" in job.output()


def test_replacement_waits_as_a_spare_until_it_is_needed(jobs):
    cluster = Cluster(jobs, 3, rank_assignment=MaxActiveWorldSize(2), grow=True)
    cluster.await_attempt(0, 2)
    cluster.kill(1)
    cluster.await_attempt(1, 2)
    cluster.replace(1)
    until(lambda: "has joined as a spare" in cluster.job.output(0))
    cluster.kill(0)
    assert cluster.await_attempt(2, 2)["cause"] == ["loss", [0]]
    assert cluster.finish().completed([2, 1], restarts=2)


@pytest.mark.parametrize("why", ["sick", "retired", "other options"])
def test_unfit_replacement_is_turned_away(jobs, why):
    def check(state):
        assert not os.environ.get("SICK")

    limit = 0 if why == "retired" else 5
    cluster = Cluster(jobs, 2, grow=True, health_check=check, max_replacements=limit)
    cluster.await_attempt(0, 2)
    cluster.kill(1)
    env = {"sick": {"SICK": 1}, "other options": {"INPROCESS_HEARTBEAT_TIMEOUT": 7}}
    cluster.replace(1, **env.get(why, {}))
    cluster.job.wait([1])
    cluster.await_attempt(1, 1)
    assert cluster.finish().completed([0])
    said = {
        "sick": "HealthCheckError",
        "retired": "retired",
        "other options": "heartbeat_timeout=7",
    }
    assert said[why] in cluster.job.raised[1]


@pytest.mark.parametrize("comes", [True, False])
def test_job_with_too_few_ranks_waits_for_a_replacement(jobs, comes):
    options = {"replacement_timeout": 60 if comes else 0.3}
    cluster = Cluster(jobs, 2, initialize=RetryController(min_world_size=2), **options)
    cluster.await_attempt(0, 2)
    cluster.kill(0)
    until(lambda: "for replacements" in cluster.job.output(1))
    if comes:
        cluster.replace(0)
        assert cluster.finish().completed([0, 1])
    else:
        assert "min_world_size is 2" in cluster.job.wait().raised[1]


def test_replacement_passes_over_the_calls_that_the_job_has_finished(jobs):
    def main(me, train, **options):
        return wrapped(me, lambda me, call: "first", **options), wrapped(me, train, **options)

    cluster = Cluster(jobs, 2, main, grow=True)
    cluster.await_attempt(0, 2)
    cluster.kill(0)
    cluster.await_attempt(1, 1)
    cluster.replace(0)
    cluster.await_attempt(2, 2)
    job = cluster.finish()
    assert job.completed([1, 0], restarts=2)
    assert (job.returned[0][0], job.returned[1][0]) == (None, "first")


def test_job_whose_coordinator_is_slow_is_not_taken_for_an_earlier_one(jobs):
    cluster = Cluster(jobs, 2)
    cluster.await_attempt(0, 2)
    cluster.job.signal(0, signal.SIGSTOP)
    threading.Timer(0.5, cluster.job.signal, (0, signal.SIGCONT)).start()
    assert is_running(read_address(cluster.file), patience=0.05)
    assert cluster.finish().completed([0, 1], restarts=0)


def test_file_of_an_earlier_job_is_replaced_and_any_other_is_left_alone(run, tmp_path):
    file = tmp_path / "job.json"
    for _ in range(2):
        job = run(lambda me, call: me.up(call), 2, rendezvous_file=file)
        assert job.completed([0, 1], restarts=0)
    file.write_text("my notes")
    assert "is not a rendezvous file" in run(throw, 2, rendezvous_file=file).raised[1]
    assert file.read_text() == "my notes"


def test_drain_takes_a_host_out_at_a_safe_point_and_keeps_it_out(jobs):
    cluster = Cluster(jobs, 4, env=lambda r: {"INPROCESS_NODE_NAME": f"node{r // 2}"}, grow=True)
    job, by_file = cluster.job, ("--rendezvous-file", cluster.file)
    cluster.await_attempt(0, 4)
    assert cluster.drain("node7", *by_file) == (
        1,
        "Error: node7 is not a host of this job, which has node0, node1.\n",
    )
    code, output = cluster.drain("node0", "--pid", job.pids[3])
    assert (code, output.splitlines()[-1]) == (0, "node0 is out of the job.")
    assert cluster.await_attempt(1, 2)["cause"] == ["planned", []]
    assert len({event["step"] for event in job.events("left")}) == 1
    assert "was drained" in job.wait([0, 1]).raised[0]
    assert "too few ranks would be left" in cluster.drain("node1", "--pid", job.pids[3])[1]
    cluster.replace(1)
    assert "its host is drained" in job.wait([1]).raised[1]
    assert cluster.drain("node0", "--undo", *by_file)[0] == 0
    cluster.replace(1)
    cluster.await_attempt(2, 3)
    assert cluster.finish().completed([2, 3, 1], restarts=2)
    assert "does not answer" in cluster.drain("node0", *by_file)[1]


@pytest.mark.parametrize("signalled", [[1], [3], [0, 1, 2, 3]], ids=["one", "spare", "all"])
def test_preemption_stops_all_ranks_at_the_same_safe_point(jobs, signalled):
    cluster = Cluster(jobs, 4, rank_assignment=MaxActiveWorldSize(3), preemption_signal="TERM")
    cluster.await_attempt(0, 3)
    for signum in (signal.SIGSTOP, signal.SIGTERM, signal.SIGCONT):  # One alone can end the job.
        for rank in signalled:
            cluster.job.signal(rank, signum)
    job = cluster.job.wait()
    assert job.completed([0, 1, 2], restarts=0, spares=[3])
    assert job.returned[0] == job.returned[1] == job.returned[2]


def test_preemption_outlives_a_fault_and_the_rank_that_was_told(run):
    def train(me, call):
        if not call.iteration:
            if me.rank == 0:
                os.kill(os.getpid(), signal.SIGUSR1)
            until(lambda: call.safe_point() or call.should_stop)
            me.log("stopping")
            me.await_event("stopping", 3)
            os._exit(1) if me.rank == 0 else time.sleep(600)
        return steps(me, call)

    assert run(train, preemption_signal="SIGUSR1").completed([1, 2])


def test_preemption_handler_is_for_this_process_and_this_call_only(jobs):
    def train(me, call):
        if not (child := os.fork()):
            os._exit(signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL)
        return os.waitpid(child, 0)[1]

    def main(me):
        status = wrapped(me, train, preemption_signal=15)
        threading.excepthook = lambda hook: me.log("refused", text=str(hook.exc_value))
        options = {"preemption_signal": 15}
        (thread := threading.Thread(target=wrapped, args=(me, train), kwargs=options)).start()
        thread.join()
        return status, signal.getsignal(signal.SIGTERM) is signal.SIG_DFL

    job = jobs.spawn(main, 1).wait()
    assert job.returned == {0: [0, True]}
    assert "main thread" in job.events("refused")[0]["text"]
