"""Each kind of fault, with real processes."""

import ctypes
import faulthandler
import os
import signal
import sys
import threading
import time
import types

import pytest
import torch
import torch.distributed as dist

import inprocess
from inprocess._restart import membership
from inprocess.exception import RestartAbort
from inprocess.initialize import RetryController
from inprocess.rank_assignment import FillGaps, FilterCountGroupedByKey, MaxActiveWorldSize
from tests.harness import SHORT, die, throw, until, usual, wrapped


def segfault():
    faulthandler.disable()
    ctypes.string_at(0)


def test_healthy_job_passes_results_through_and_prints_nothing(run):
    job = run(usual(lambda: None))
    assert job.completed([0, 1, 2], restarts=0)
    assert job.returned == {0: 0, 1: 1, 2: 2}
    assert job.output() == ""


@pytest.mark.parametrize("victim", [0, 1])
def test_exception_restarts_all_with_one_line_and_one_traceback(run, victim):
    job = run(usual(throw, victim))
    assert job.completed([0, 1, 2])
    assert job.last["cause"] == ["exception", [victim]]
    assert job.output().count("Traceback") == job.output(victim).count("Traceback") == 1
    assert job.output().count("attempt 0 ended") == 1
    assert f"pid {job.pids[victim]}) raised RuntimeError: injected" in job.output(0)
    assert job.output(2) == ""


@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize("fault", [die, segfault, lambda: os._exit(0), lambda: sys.exit(3)])
def test_job_goes_on_without_a_dead_rank(run, fault, victim):
    job = run(usual(fault, victim))
    survivors = [rank for rank in range(3) if rank != victim]
    assert job.completed(survivors)
    assert job.last["cause"] == ["loss", [victim]]
    assert not any("Traceback" in job.output(rank) for rank in survivors)


@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize("fault", [throw, die])
@pytest.mark.parametrize("point", ["init", "new_group", "return"])
def test_fault_while_the_others_build_groups_or_have_returned(run, point, fault, victim):
    def train(me, call):
        if point == "init":
            me.strike(call, fault, victim)
        me.up(call)
        if point == "new_group":
            me.strike(call, fault, victim)
        dist.all_reduce(torch.ones(1), group=dist.new_group())
        if point == "return":
            me.strike(call, fault, victim)

    job = run(train)
    assert job.completed([rank for rank in range(3) if fault is throw or rank != victim])
    assert job.output(2) == ""


@pytest.mark.parametrize("how", ["destroys", "keeps", "inits twice", "tcp", "file", "sets port"])
def test_init_process_group_works_again(run, how):
    def train(me, call):
        place = {"rank": int(os.environ["RANK"]), "world_size": int(os.environ["WORLD_SIZE"])}
        if how == "inits twice":
            me.up(call)
            dist.destroy_process_group()
        if how == "sets port":
            os.environ["MASTER_PORT"] = "1"
        if url := {"tcp": "tcp://127.0.0.1:1", "file": f"file://{me.folder}/store"}.get(how):
            dist.init_process_group("gloo", init_method=url, **place)
        me.up(call)
        me.kept.append(dist.group.WORLD if how == "keeps" else None)
        try:
            me.strike(call, throw)
            dist.barrier()
        finally:
            if how == "destroys":
                dist.destroy_process_group()

    job = run(train)
    assert job.completed([0, 1, 2])
    assert job.last["cause"] == ["exception", [1]]


def test_rank_read_outside_the_function_is_an_error_and_not_a_hang(run):
    def train(me, call):
        dist.init_process_group("gloo", rank=me.rank, world_size=3)
        usual(die)(me, call)

    job = run(train)
    assert not job.returned
    assert all("Read RANK and WORLD_SIZE inside" in job.raised[rank] for rank in (0, 2))


def test_spare_waits_then_fills_the_gap(run):
    job = run(usual(die), size=5, rank_assignment=[FillGaps(), MaxActiveWorldSize(3)])
    assert job.completed([0, 4, 2], spares=[3])
    assert job.returned[3] is None
    assert "Attempt 1 runs on 3 ranks, spare 4 as rank 1" in job.output(0)


def test_losing_a_spare_disturbs_nobody(jobs):
    def train(me, call):
        me.up(call)
        until((me.folder / "go").exists)
        dist.barrier()

    job = jobs.wrap(train, rank_assignment=MaxActiveWorldSize(2))
    job.await_event("up", 2)
    job.signal(2, signal.SIGKILL)
    job.wait([2])
    (job.folder / "go").touch()
    assert job.wait().completed([0, 1], restarts=0)


@pytest.mark.parametrize(("victim", "survivors"), [(1, [2, 3]), (2, [0, 1])])
def test_policy_discards_the_partner_of_a_dead_rank(run, victim, survivors):
    pairs = FilterCountGroupedByKey(lambda state: state.rank // 2, lambda count: count == 2)
    job = run(usual(die, victim), size=4, rank_assignment=pairs)
    assert job.completed(survivors)
    assert job.raised[victim ^ 1].startswith("RankDiscarded")


@pytest.mark.parametrize(
    ("policy", "error"),
    [
        (lambda roster: roster.reorder([0, 0, 1, 2]), "placed rank 0 more than once"),
        (lambda roster: 1 / 0, "raised ZeroDivisionError"),
        (lambda roster: roster.activate([]), "none of the 3 healthy ranks can be active"),
    ],
)
def test_bad_roster_ends_the_job_before_anyone_runs(run, policy, error):
    job = run(usual(throw), rank_assignment=policy)
    assert [error in job.raised[rank] for rank in range(3)] == [True] * 3
    assert not job.events("up")


def test_exit_0_counts_as_returning(run):
    def train(me, call):
        me.up(call)
        if me.rank == 0:
            me.log("blocking", iteration=call.iteration)
            sys.exit(0)
        me.strike(call, throw, bystanders=1)

    job = run(train, size=2)
    assert job.codes == {0: 0, 1: 0}
    assert job.raised == {0: "SystemExit: 0"}
    assert [event["iteration"] for event in job.events("up", 0)] == [0, 1]


def test_restart_abort_ends_the_job_everywhere(run):
    def give_up():
        raise RestartAbort("the loss is NaN")

    job = run(usual(give_up))
    assert all(text.startswith("RestartAbort") for text in job.raised.values())
    assert ["the loss is NaN" in job.raised[rank] for rank in range(3)] == [True] * 3


@pytest.mark.parametrize("where", ["python", "collective", "all in collectives"])
def test_ctrl_c_ends_the_job(jobs, where):
    def train(me, call):
        me.up(call)
        if me.rank == 1 and where != "all in collectives":
            time.sleep(3600)
        dist.recv(torch.zeros(1), (me.rank + 1) % 3)

    job = jobs.wrap(train)
    job.await_event("up", 3)
    for rank in {"python": [1], "collective": [0], "all in collectives": [0, 1, 2]}[where]:
        job.signal(rank, signal.SIGINT)
    kinds = {text.partition(":")[0] for text in job.wait().raised.values()}
    assert len(job.raised) == 3
    assert kinds - {"RestartAbort"} == {"KeyboardInterrupt"}
    assert len(job.events("up")) == 3


def test_same_exception_three_times_ends_the_job(run):
    def train(me, call):
        me.up(call)
        call.ping()
        if me.rank == 1:
            {}["a bug"]
        dist.barrier()

    job = run(train)
    assert len(job.events("up", 1)) == 3
    assert job.raised[1] == "KeyError: 'a bug'"
    assert job.output(1).rstrip().endswith("KeyError: 'a bug'")
    assert '{}["a bug"]' in job.output(1).rpartition("Traceback")[2]
    for rank in (0, 2):
        assert job.raised[rank].startswith("RestartAbort")
        assert "KeyError: 'a bug'" in job.raised[rank]


@pytest.mark.parametrize(
    ("case", "runs"),
    [("out of memory", 3), ("new message", 6), ("steps gained", 6), ("same step", 3), ("limit", 5)],
)
def test_what_counts_as_the_same_exception(run, case, runs):
    def train(me, call):
        me.log("ran")
        if "step" in case:
            call.ping(step=call.iteration if case == "steps gained" else 7)
        if call.iteration == 5:
            return
        if case == "out of memory":
            raise torch.OutOfMemoryError(f"{call.iteration} bytes are free")
        raise ValueError(call.iteration if case == "new message" else "always")

    job = run(train, size=1, initialize=RetryController(5) if case == "limit" else None)
    assert len(job.events("ran")) == runs
    assert bool(job.returned) == (runs == 6)


def test_each_attempt_gets_an_empty_shared_store(run):
    def train(me, call):
        assert not call.store.check([f"key {me.rank}"])
        call.store.set(f"key {me.rank}", f"{call.iteration}")
        me.up(call)
        me.strike(call, throw)
        call.store.wait(["never"] if call.iteration == 0 else ["key 0"])
        return call.store.get(f"key {(me.rank + 1) % 3}").decode()

    assert run(train).returned == {0: "1", 1: "1", 2: "1"}


@pytest.mark.parametrize("fault", [throw, die, lambda: threading.Event().wait(2.5)])
def test_off_the_main_thread(jobs, fault):
    def main(me):
        results = []
        thread = threading.Thread(target=lambda: results.append(wrapped(me, usual(fault), **SHORT)))
        thread.start()
        thread.join()
        return results[0]

    assert jobs.spawn(main).wait().completed([0, 2] if fault is die else [0, 1, 2])


def test_off_the_main_thread_a_busy_rank_is_interrupted(jobs):
    def train(me, call):
        me.up(call)
        me.strike(call, throw, bystanders=0)
        while call.iteration == 0:
            pass

    def main(me):
        thread = threading.Thread(target=wrapped, args=(me, train))
        thread.start()
        thread.join()

    assert jobs.spawn(main, size=2).wait().completed([0, 1])


@pytest.mark.parametrize("when", ["in the first", "between"])
@pytest.mark.parametrize("victim", [0, 2])
def test_later_call_meets_the_survivors(jobs, when, victim):
    def main(me):
        wrapped(me, usual(die if when == "in the first" else throw, victim))
        if me.rank == victim:
            die()
        return wrapped(me, lambda me, call: me.up(call) or call.state.initial_world_size)

    job = jobs.spawn(main, size=4).wait()
    assert job.completed([rank for rank in range(4) if rank != victim], restarts=0)
    assert set(job.returned.values()) == {4}


def test_later_call_names_a_live_rank_that_stays_away(jobs):
    def main(me):
        wrapped(me, usual(lambda: None), barrier_timeout=5)
        if me.rank == 2:
            return me.await_event("raised", 2)["who"]
        return wrapped(me, usual(lambda: None), barrier_timeout=1)

    raised = jobs.spawn(main).wait().raised
    assert ["rank 2 did not show up" in raised[rank] for rank in (0, 1)] == [True, True]


def test_later_call_after_the_job_gave_up(jobs):
    def main(me):
        with pytest.raises(RestartAbort):
            wrapped(me, usual(throw), initialize=RetryController(1))
        wrapped(me, usual(throw))

    job = jobs.spawn(main).wait()
    assert job.completed([0, 1, 2])


def test_nested_call_is_refused(run):
    job = run(lambda me, call: inprocess.Wrapper()(print)(), size=1)
    assert "Wrap only the outermost" in job.raised[0]


def test_spare_whose_warm_up_fails_is_still_promoted(run, monkeypatch):
    monkeypatch.setattr(membership, "_IMPORT_AFTER", 0.01)

    def hooks(me):
        def fail(name):
            me.log("warming")
            raise ImportError(name)

        monkeypatch.setattr(membership, "importlib", types.SimpleNamespace(import_module=fail))
        return {}

    def train(me, call):
        me.await_event("warming")
        return usual(die)(me, call)

    job = run(train, hooks=hooks, rank_assignment=MaxActiveWorldSize(2))
    assert job.completed([0, 2])


def test_error_in_the_drain_does_not_keep_the_function_from_unwinding(run, monkeypatch):
    def train(me, call):
        me.up(call)
        me.strike(call, throw)
        until(lambda: call.iteration)

    monkeypatch.setattr("inprocess._diagnostics.blame.Evidence.observe", lambda *given: 1 / 0)
    assert run(train, 2).completed([0, 1])


def test_loader_workers_leave_no_folder(run, tmp_path, monkeypatch):
    def train(me, call):
        me.up(call)
        for _ in torch.utils.data.DataLoader(torch.ones(9), num_workers=1):
            me.strike(call, throw)
            until(lambda: call.iteration)

    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    assert run(train, 2).completed([0, 1])
    assert not list(tmp_path.glob("pymp-*"))
