"""Where `RankShouldRestart` lands, and where it must not."""

import contextlib
import faulthandler
import functools
import gc
import importlib
import multiprocessing
import multiprocessing.util
import os
import queue
import signal
import socket
import sys
import threading
import time
import weakref

import pytest
import torch
import torch.distributed as dist

from inprocess._watchdog.interrupt import Interrupter
from inprocess.monitor_thread import RankShouldRestart
from tests.harness import SHORT, die, throw, until, wrapped

NEVER_KILL = {"soft_timeout": None, "hard_timeout": None}


def test_code_that_is_entered_after_a_pause_waits_for_the_news():
    order = []
    interrupter = Interrupter(lambda: order.append("caught up"), lambda: not order)
    with interrupter.installed(-1):
        interrupter.call(lambda: order.append("entered"))
    assert order == ["caught up", "entered"]


@pytest.mark.parametrize("signum", [signal.SIGURG, signal.SIGCONT, signal.SIGTSTP])
def test_handler_of_native_code_is_left_alone(tmp_path, signum):
    with (tmp_path / "stacks").open("w") as file:
        faulthandler.register(signum, file, all_threads=False)
        try:
            with Interrupter(lambda: None, lambda: False).installed(-1):
                assert signal.getsignal(signum) is signal.SIG_DFL
                signal.raise_signal(signum)
        finally:
            faulthandler.unregister(signum)
    assert "test_handler_of_native_code" in (tmp_path / "stacks").read_text()


def while_rank_0(does):
    """Rank 1 fails while rank 0 is in `does(me, call)`."""

    def train(me, call):
        me.up(call)
        if me.rank == 1:
            me.strike(call, throw)
        elif call.iteration == 0:
            does(me, call)

    return train


def blocking(me):
    me.log("blocking", iteration=0)


def aborted(me, call):
    """Returns once the fault is known here, and an interrupt has had time to land."""
    blocking(me)
    until(lambda: call._context.gate.stopping)
    time.sleep(0.2)


def logs_abort(me):
    return {"abort": lambda state: me.log("aborting")}


def wait_on_a_socket():
    ends = socket.socketpair()
    ends[0].recv(1)


@pytest.mark.parametrize("wait", [queue.Queue().get, threading.Event().wait, wait_on_a_socket])
def test_python_waits_are_broken(run, wait):
    assert run(while_rank_0(lambda me, call: blocking(me) or wait()), size=2).completed([0, 1])


def test_finally_block_finishes_even_with_collectives_in_it(run):
    def does(me, call):
        try:
            blocking(me)
            time.sleep(3600)
        finally:
            for wait in (dist.barrier, dist.new_group, lambda: call.store.get("never")):
                with contextlib.suppress(RuntimeError):
                    wait()
            time.sleep(0.3)
            me.log("cleaned up")

    job = run(while_rank_0(does), size=2)
    assert job.completed([0, 1])
    assert job.events("cleaned up")


def test_finally_block_that_never_ends_is_cut_before_the_kill(run):
    def does(me, call):
        try:
            blocking(me)
            time.sleep(3600)
        finally:
            time.sleep(3600)

    assert run(while_rank_0(does), size=2, soft_timeout=2, hard_timeout=3).completed([0, 1])


@pytest.mark.parametrize("caught", [Exception, BaseException])
@pytest.mark.parametrize("body", ["collective", "sleep"])
@pytest.mark.parametrize("pause", [0, 0.2])
def test_loop_that_swallows_everything_is_left(run, caught, body, pause):
    def does(me, call):
        blocking(me)
        while True:
            try:
                dist.barrier() if body == "collective" else time.sleep(1)
            except caught:
                if pause:
                    time.sleep(pause)

    assert run(while_rank_0(does), size=2, **NEVER_KILL).completed([0, 1])


def test_returning_after_swallowing_it_is_not_completing(run):
    def does(me, call):
        with contextlib.suppress(RankShouldRestart):
            blocking(me)
            time.sleep(3600)

    assert run(while_rank_0(does), size=2).completed([0, 1])


@pytest.mark.parametrize("kind", ["weakref", "multiprocessing"])
def test_finalizer_is_not_interrupted(run, kind):
    def does(me, call):
        register = {"weakref": weakref.finalize, "multiprocessing": finalize_process}[kind]
        register(thing := set(), time.sleep, 1)
        blocking(me)
        del thing
        time.sleep(3600)

    def finalize_process(thing, callback, *args):
        multiprocessing.util.Finalize(thing, callback, args)

    job = run(while_rank_0(does), size=2)
    assert job.completed([0, 1])
    assert "Exception ignored" not in job.output()


def test_callback_of_the_garbage_collector_is_not_interrupted(run):
    def does(me, call):
        def callback(phase, info):
            if waits:
                waits.pop()(me, call)

        waits = [aborted]
        gc.callbacks.append(callback)
        gc.collect(0)
        time.sleep(3600)

    job = run(while_rank_0(does), size=2)
    assert job.completed([0, 1])
    assert "Exception ignored" not in job.output()


def test_import_is_not_interrupted(run, tmp_path):
    (tmp_path / "slow_module.py").write_text("import builtins\nbuiltins.midway()\nWHOLE = True\n")

    def does(me, call):
        sys.path.append(str(tmp_path))
        sys.modules["builtins"].midway = lambda: aborted(me, call)
        try:
            importlib.import_module("slow_module")
            time.sleep(3600)
        finally:
            me.log("imported", whole=hasattr(sys.modules.get("slow_module"), "WHOLE"))

    job = run(while_rank_0(does), size=2, hooks=logs_abort)
    assert job.completed([0, 1])
    assert job.by_rank("imported", "whole") == {0: True}


@pytest.mark.parametrize("thread", ["function's", "another"])
def test_atomic_block_finishes_before_the_abort_and_the_next_is_refused(run, thread):
    def write(me, call):
        try:
            with call.atomic():
                aborted(me, call)
                with call.atomic():
                    me.log("written")
            with call.atomic():
                me.log("entered again")
        except RankShouldRestart:
            return

    def does(me, call):
        if thread == "function's":
            write(me, call)
        else:
            threading.Thread(target=write, args=(me, call)).start()
        time.sleep(3600)

    job = run(while_rank_0(does), size=2, hooks=logs_abort)
    assert job.completed([0, 1])
    assert job.events("written")[0]["t"] < job.events("aborting", 0)[0]["t"]
    assert not job.events("entered again")


def test_collective_that_hangs_in_an_atomic_block_fails_instead_of_killing(run):
    def train(me, call):
        me.up(call)
        if call.iteration == 0:
            with call.atomic():
                dist.recv(torch.zeros(1), 1 - me.rank)

    assert run(train, size=2, soft_timeout=1, hard_timeout=30).completed([0, 1])


@pytest.mark.parametrize("store", ["ours", "theirs"])
def test_excused_atomic_block_that_waits_for_a_dead_rank_is_freed(run, store):
    def train(me, call):
        me.up(call)
        me.strike(call, die)
        if call.iteration == 0:
            with call.disable_hang_protection(), call.atomic():
                (call.store if store == "ours" else dist.HashStore()).get("never")

    assert run(train, size=2, **SHORT).completed([0])


def test_generator_suspended_in_an_atomic_block_holds_nothing_up(run):
    def train(me, call):
        def batches():
            with call.atomic():
                yield

        if call.iteration == 0:
            next(suspended := batches())
            raise ValueError(suspended)

    assert run(train, size=1, **SHORT).returned == {0: None}


def test_import_that_makes_progress_may_outlast_hard_timeout(run, tmp_path):
    (tmp_path / "long_module.py").write_text("import time\nfor _ in range(50): time.sleep(0.1)\n")

    def does(me, call):
        sys.path.append(str(tmp_path))
        blocking(me)
        importlib.import_module("long_module")

    assert run(while_rank_0(does), size=2, **SHORT).completed([0, 1])


def test_sigint_for_a_forked_child_is_not_ctrl_c(run):
    def child(me):
        with contextlib.suppress(KeyboardInterrupt):
            me.log("forked")
            time.sleep(3600)
        time.sleep(2.5)

    def train(me, call):
        process = multiprocessing.get_context("fork").Process(target=child, args=[me])
        process.start()
        threading.Timer(
            0.1, lambda: os.kill(me.await_event("forked")["pid"], signal.SIGINT)
        ).start()
        process.join()
        return call.iteration

    assert run(train, size=1).returned == {0: 0}


def test_stacks_before_a_kill_are_printed_with_the_gil_while_other_threads_run(run):
    """Without it, a frame can go as it is read, and the process then crashes."""

    def train(me, call):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        with call.atomic():
            time.sleep(3600)

    job = run(train, size=1, rank_termination_signal="SIGTERM", **SHORT)
    assert job.codes[0] == -signal.SIGKILL
    (stacks,) = job.output().split("Current thread")[1:]
    assert stacks.splitlines()[1].endswith(" in _check")
    assert " in train" in stacks


def test_rank_that_hangs_in_an_atomic_block_is_killed_though_it_was_covered(run):
    def train(me, call):
        me.up(call)
        if (me.rank, call.iteration) == (0, 0):
            with call.atomic():
                blocking(me)
                time.sleep(3600)
        with call.disable_hang_protection():
            me.strike(call, throw)

    job = run(train, size=2, **SHORT)
    assert job.completed([1])
    assert job.codes[0] == -signal.SIGKILL


@pytest.mark.parametrize("module", [threading, multiprocessing])
def test_interrupt_leaves_no_lock_of_a_condition_taken(jobs, module):
    """A DataLoader's queues have these, and its shutdown would wait for them for ever."""

    def train(condition, me, call):
        me.log("free", value=(is_free := condition.acquire(False)))
        if not is_free or call.iteration == 12:
            return
        condition.release()
        call.ping(100 * call.iteration), call.ping(100 * call.iteration + 99)
        if me.rank == 0:
            call.store.get("spins")
            throw()
        call.store.set("spins", "")
        while True:
            with condition:
                pass

    def main(me):
        return wrapped(me, functools.partial(train, module.Condition(module.Lock())))

    job = jobs.spawn(main, 2).wait()
    assert [event["value"] for event in job.events("free", 1)] == [True] * 13


def test_wait_for_the_lock_of_a_condition_is_interrupted(run):
    def blocks():
        with (condition := threading.Condition(threading.Lock())), condition:
            pass

    def train(me, call):
        me.up(call)
        me.strike(call, throw)
        call.iteration or blocks()

    assert run(train, 2).completed([0, 1])
