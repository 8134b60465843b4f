"""Ranks that stop making progress, and ranks that only look as if they had."""

import ctypes
import mmap
import os
import signal
import subprocess
import sys
import time
from datetime import timedelta

import psutil
import pytest
import torch.distributed as dist

from inprocess.rank_assignment import MaxActiveWorldSize
from tests.harness import SHORT, die, freeze, hold_gil, throw, until, usual


def sleep():
    time.sleep(3600)


def sleep_in_c(seconds):
    """With the GIL released, where no signal reaches it."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    ctypes.CDLL(None).sleep(seconds)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def spin(seconds=3600):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        pass


@pytest.mark.parametrize("hang", [sleep, spin])
def test_hung_rank_is_interrupted_and_named(run, hang):
    job = run(usual(hang), **SHORT)
    assert job.completed([0, 1, 2])
    assert job.last["cause"] == ["hang", [1]]
    assert f"in {hang.__name__}" in job.output(1)
    assert job.output(2) == ""


def test_rank_in_work_wait_is_no_suspect(run):
    def train(me, call):
        me.up(call)
        me.strike(call, sleep)
        dist.barrier(async_op=True).wait()

    assert run(train, **SHORT).last["cause"] == ["hang", [1]]


@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize("hang", [hold_gil, freeze])
def test_rank_that_cannot_be_interrupted_is_killed(run, hang, victim):
    job = run(usual(hang, victim), **SHORT)
    assert job.completed([rank for rank in range(3) if rank != victim])
    assert job.codes[victim] == -signal.SIGKILL
    assert job.last["cause"] == ["loss", [victim]]


@pytest.mark.parametrize(("ignored", "code"), [(False, -signal.SIGTERM), (True, -signal.SIGKILL)])
def test_termination_signal_is_followed_by_sigkill(run, ignored, code):
    def train(me, call):
        signal.signal(signal.SIGTERM, signal.SIG_IGN if ignored else signal.SIG_DFL)
        hold_gil()

    assert run(train, size=1, rank_termination_signal="term", **SHORT).codes == {0: code}


def test_hang_as_pid_1():
    script = (
        "import ctypes, os, inprocess\n"
        "hang = lambda: print(os.getpid(), flush=True) or ctypes.PyDLL(None).sleep(3600)\n"
        "inprocess.Wrapper(soft_timeout=0.5, hard_timeout=1)(hang)()"
    )
    unshare = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]
    if os.geteuid():
        unshare.append("--map-root-user")
    if subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("needs the privilege to make a pid namespace")
    done = subprocess.run([*unshare, sys.executable, "-c", script], capture_output=True, timeout=60)
    assert (done.stdout, done.returncode) == (b"1\n", signal.SIGRTMIN + 9)


@pytest.mark.parametrize("how", ["bytecode", "pings", "short sleeps"])
def test_progress_is_not_a_hang(run, how):
    def train(me, call):
        for _ in range(20):
            spin(0.1) if how == "bytecode" else time.sleep(0.1)
            if how == "pings":
                call.ping()
        return call.iteration

    assert run(train, size=1, soft_timeout=0.8, hard_timeout=1.2).returned == {0: 0}


@pytest.mark.parametrize("wait", [time.sleep, hold_gil])
@pytest.mark.parametrize("who", [0, 1])
def test_disabled_hang_protection_also_covers_those_who_wait(run, wait, who):
    def train(me, call):
        me.up(call)
        call.ping()
        if me.rank == who:
            with call.disable_hang_protection():
                wait(5)
        dist.barrier()

    job = run(train, size=2, heartbeat_timeout=1, barrier_timeout=3, **SHORT)
    assert job.completed([0, 1], restarts=0)


def test_rank_that_outlasts_hard_timeout_in_the_block_survives_another_ranks_fault(run):
    def train(me, call):
        me.up(call)
        if (me.rank, call.iteration) == (0, 0):
            with call.disable_hang_protection():
                me.strike(call, throw)
                sleep_in_c(5)
        me.strike(call, throw)
        dist.barrier()

    assert run(train, size=2, **SHORT).completed([0, 1])


def test_coordinator_dies_near_the_end_of_a_long_hold_of_the_gil(jobs):
    def train(me, call):
        me.up(call)
        if call.iteration == 0:
            with call.disable_hang_protection():
                hold_gil(12) if me.rank else (time.sleep(11.5), die())
        dist.barrier()

    job = jobs.wrap(train, heartbeat_timeout=0.5, termination_grace_time=0.5).wait()
    assert job.completed([1, 2])


def test_wait_on_the_users_store_is_no_progress(run):
    def train(me, call):
        return call.last_restart.cause if call.iteration else dist.HashStore().get("never")

    assert run(train, size=1, **SHORT).returned == {0: "hang"}


def test_hang_in_an_except_block_is_not_blamed_on_what_it_handles(run):
    def train(me, call):
        me.up(call)
        try:
            next(iter([]))
        except StopIteration:
            me.strike(call, sleep)
            dist.barrier()

    job = run(train, **SHORT)
    assert job.last["cause"] == ["hang", [1]]
    assert "StopIteration" not in job.output()


def test_collective_that_times_out_by_itself_blames_the_absent_rank(run):
    def train(me, call):
        me.up(call)
        group = dist.new_group(timeout=timedelta(seconds=1 + 60 * call.iteration))
        me.strike(call, sleep)
        dist.barrier(group)

    assert run(train).last["cause"] == ["hang", [1]]


def test_rank_that_returns_too_early_is_named(run):
    def train(me, call):
        me.up(call)
        if (me.rank, call.iteration) != (1, 0):
            dist.barrier()

    job = run(train, **SHORT)
    assert job.last["cause"] == ["hang", [1]]
    assert "returned while others were waiting" in job.last["description"]


def test_rank_that_spins_in_initialize_is_named(run):
    def initialize(state):
        spin(3600 * ((state.rank, state.iteration) == (1, 0)))

    job = run(lambda me, call: me.up(call), initialize=initialize, barrier_timeout=2)
    assert job.completed([0, 1, 2])
    assert job.last["cause"] == ["hang", [1]]


def test_protection_is_back_after_the_block(run):
    def train(me, call):
        with call.disable_hang_protection(), call.disable_hang_protection():
            pass
        time.sleep(3600 * (call.iteration == 0))
        return call.last_restart.cause

    assert run(train, size=1, **SHORT).returned == {0: "hang"}


def test_holding_the_gil_is_not_silence(run):
    job = run(usual(lambda: hold_gil(5), victim=0), heartbeat_timeout=0.5)
    assert job.completed([0, 1, 2], restarts=0)


def test_spares_and_returned_ranks_wait_past_the_timeouts(run):
    def train(me, call):
        me.up(call)
        call.ping()
        for _ in range(50 * me.rank):
            time.sleep(0.1)
            call.ping()

    job = run(train, rank_assignment=MaxActiveWorldSize(2), completion_timeout=2, **SHORT)
    assert job.completed([0, 1], restarts=0, spares=[2])


NO_WATCHDOG = {"soft_timeout": None, "hard_timeout": None, "termination_grace_time": 0.5}


@pytest.mark.parametrize("victim", [0, 1])
def test_rank_that_never_returns_is_left_out_at_completion_timeout(run, victim):
    def train(me, call):
        me.up(call)
        me.strike(call, sleep, victim)

    job = run(train, completion_timeout=1, soft_timeout=None, hard_timeout=None)
    assert job.completed([rank for rank in range(3) if rank != victim])
    assert "did not return within completion_timeout (1 s)" in job.last["description"]
    assert job.raised[victim].startswith("RankDiscarded")


@pytest.mark.parametrize("victim", [0, 2])
def test_rank_that_never_arrives_is_left_out_at_barrier_timeout(run, victim):
    def hooks(me):
        return {"finalize": lambda state: spin() if me.rank == victim else None}

    job = run(usual(throw), hooks=hooks, barrier_timeout=2, **NO_WATCHDOG)
    assert job.completed([rank for rank in range(3) if rank != victim])
    assert "within barrier_timeout (2 s)" in job.output(victim)
    assert job.codes[victim] != 0


@pytest.mark.parametrize("victim", [0, 2])
def test_frozen_rank_that_was_left_out_runs_nothing_when_it_thaws(jobs, victim):
    ran_on = mmap.mmap(-1, 1)

    def train(me, call):
        me.up(call)
        if call.iteration == 0 and me.rank == victim:
            signal.signal(signal.SIGCONT, signal.SIG_IGN)  # As if another thread took it.
            with call.atomic():
                freeze()
                ran_on[0] = 1
        me.await_event("frozen")
        me.strike(call, throw, bystanders=0)
        dist.barrier()
        me.await_event("thawed")

    job = jobs.wrap(train, barrier_timeout=2, heartbeat_timeout=0.5, **NO_WATCHDOG)
    until(lambda: psutil.Process(job.pids[victim]).status() == psutil.STATUS_STOPPED)
    job.log("frozen")
    job.await_event("up", 2, iteration=1)
    job.signal(victim, signal.SIGCONT)
    job.wait([victim]).log("thawed")
    assert job.wait().completed([rank for rank in range(3) if rank != victim])
    assert job.codes[victim] != 0
    assert not ran_on[0]


def test_rank_that_thaws_beside_a_frozen_coordinator_does_not_trust_its_old_beats(jobs):
    def train(me, call):
        me.up(call)
        try:
            if me.rank == 1:
                freeze()
                time.sleep(1)
                me.log("ran on")
            spin()
        finally:
            me.log("unwound")

    job = jobs.wrap(train, size=2, barrier_timeout=4, **NO_WATCHDOG)
    until(lambda: psutil.Process(job.pids[1]).status() == psutil.STATUS_STOPPED)
    time.sleep(1.5)  # The coordinator beats once a second.
    job.signal(0, signal.SIGSTOP)
    time.sleep(4.5)
    job.signal(1, signal.SIGCONT)
    job.await_event("unwound")
    assert not job.events("ran on")
