"""The six hooks, and who is blamed."""

import sys
import threading
import time
import types

import pytest
import torch
import torch.distributed as dist

from inprocess import Compose, Mode, State, abort
from inprocess.exception import RestartAbort, TimeoutError
from inprocess.finalize import ThreadedFinalize
from inprocess.health_check import CudaHealthCheck, FaultCounter
from inprocess.initialize import RetryController
from inprocess.rank_assignment import MaxActiveWorldSize
from tests.harness import SHORT, die, throw, usual

HOOKS = "initialize", "health_check", "abort", "finalize", "completion", "terminate"
STATE = State(rank=0, world_size=4, initial_rank=0, initial_world_size=4, active_world_size=3)


def recording(me):
    def hook(name):
        return lambda state: me.log(
            "hook", name=name, mode=state.mode.name, error=repr(state.fn_exception)
        )

    return {name: hook(name) for name in HOOKS}


def names(job, rank):
    return [event["name"] for event in job.events("hook", rank)]


def test_order_of_hooks_on_active_ranks_and_spares(run):
    def train(me, call):
        # Nobody waits for a spare, which skips the hooks of an attempt that has ended.
        me.await_event("hook", 2 + 2 * call.iteration, who=2, name="health_check")
        usual(throw)(me, call)

    job = run(train, hooks=recording, rank_assignment=MaxActiveWorldSize(2))
    start = ["initialize", "health_check"]
    for rank in range(3):
        assert names(job, rank) == [
            "health_check",
            *start,
            "abort",
            "finalize",
            "health_check",
            *start,
            "completion",
        ]
    assert job.by_rank("hook", "mode") == {0: "ACTIVE", 1: "ACTIVE", 2: "INACTIVE"}


def test_terminate_runs_on_the_rank_that_leaves(run):
    job = run(usual(lambda: sys.exit(3)), hooks=recording)
    assert job.codes == {0: 0, 1: 3, 2: 0}
    assert names(job, 1)[3:] == ["abort", "terminate"]
    assert job.by_rank("hook", "mode")[1] == Mode.TERMINATED.name
    assert "left after SystemExit: 3" in job.last["description"]


def faults_seen(job):
    events = job.events("hook")
    return {
        e["who"]: e["error"] for e in events if e["name"] == "finalize" and e["error"] != "None"
    }


@pytest.mark.parametrize("fault", [throw, die])
@pytest.mark.parametrize("reaction", ["none", "converts", "exits", "swallows", "base exception"])
def test_bystander_is_not_blamed_whatever_it_makes_of_the_error(run, fault, reaction):
    def train(me, call):
        me.up(call)
        me.strike(call, fault)
        try:
            dist.barrier()
        except RuntimeError:
            if reaction == "converts":
                raise ValueError("training failed") from None
            if reaction == "exits":
                sys.exit(1)
            if reaction == "base exception":
                raise BaseException("as dcp.save does") from None
            if reaction == "none":
                raise

    job = run(train, hooks=recording)
    assert job.completed([0, 1, 2] if fault is throw else [0, 2])
    assert list(faults_seen(job)) == ([1] if fault is throw else [])
    assert job.last["cause"][1] == [1]
    assert "Traceback" not in job.output(0) + job.output(2)


def test_culprit_is_found_behind_a_finally_block_that_hangs(run):
    def train(me, call):
        me.up(call)
        try:
            me.strike(call, throw)
            dist.all_reduce(torch.ones(1))
        finally:
            dist.barrier()

    job = run(train, **SHORT)
    assert job.completed([0, 1, 2])
    assert job.last["cause"] == ["exception", [1]]
    assert "injected" in job.output(1)


def test_fault_counter_removes_the_culprit_alone(run):
    def train(me, call):
        me.up(call)
        me.strike(call, throw, iteration=call.iteration if call.iteration < 2 else -1)
        dist.barrier()

    job = run(train, health_check=FaultCounter(1))
    assert job.completed([0, 2], restarts=2)
    assert job.raised[1].startswith("FaultCounterExceeded")
    assert job.last["cause"] == ["exception", [1]]


@pytest.mark.parametrize("name", ["finalize", "health_check"])
@pytest.mark.parametrize("victim", [0, 2])
def test_rank_whose_hook_raises_leaves(run, name, victim):
    def hooks(me):
        return {name: lambda state: throw() if me.rank == victim and me.events("fault") else None}

    job = run(usual(throw), hooks=hooks)
    assert job.completed([rank for rank in range(3) if rank != victim])
    assert job.raised[victim].startswith(
        "RuntimeError" if name == "finalize" else "HealthCheckError"
    )
    assert job.last["cause"] == ["exception", [1]]


def test_nobody_enters_the_function_with_a_rank_that_is_unhealthy_from_the_start(run):
    def hooks(me):
        return {"health_check": lambda state: throw() if me.rank == 1 else None}

    job = run(lambda me, call: me.log("entered") or me.up(call), hooks=hooks)
    assert job.completed([0, 2], restarts=0)
    assert len(job.events("entered")) == 2


def test_exception_from_initialize_restarts(run):
    def initialize(state):
        if (state.rank, state.iteration) == (1, 0):
            throw()

    job = run(lambda me, call: me.up(call), initialize=initialize)
    assert job.completed([0, 1, 2])


def test_failing_abort_hook_does_not_stop_the_restart(run):
    job = run(usual(throw), abort=lambda state: 1 / 0)
    assert job.completed([0, 1, 2])
    assert "ZeroDivisionError" in job.output(2)


@pytest.mark.parametrize("name", ["initialize", "abort", "finalize", "health_check"])
def test_hooks_are_under_the_watchdog(run, name):
    def hooks(me):
        def hang(state):
            if me.rank == 2 and me.events("fault") and not me.events("hung"):
                me.log("hung")
                time.sleep(3600)

        return {name: hang}

    job = run(usual(throw), hooks=hooks, **SHORT)
    if name == "initialize":
        assert job.completed([0, 1, 2], restarts=2)
        assert job.last["cause"] == ["hang", [2]]
    else:
        assert job.completed([0, 1])
        assert job.codes[2] == -9 if name == "abort" else "soft_timeout" in job.raised[2]


def test_flight_recorder_is_saved(run, tmp_path):
    job = run(usual(throw), abort=abort.AbortTorchDistributed(tmp_path / "trace"))
    assert job.completed([0, 1, 2])
    assert b"all_reduce" in (tmp_path / "trace/iteration_0/rank_2").read_bytes()


@pytest.mark.soak
def test_checkpoint_process_is_ended_and_made_anew(run):
    def train(me, call):
        import torch.distributed.checkpoint as dcp
        from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType

        me.up(call)
        state, folder = {"w": torch.full([2], call.iteration)}, me.folder / f"{call.iteration}"
        process = AsyncCheckpointerType.PROCESS
        dcp.async_save(state, checkpoint_id=folder, async_checkpointer_type=process).result()
        me.strike(call, die)
        dist.barrier()
        dcp.load(loaded := {"w": torch.zeros(2, dtype=torch.int64)}, checkpoint_id=folder)
        return loaded["w"].tolist()

    job = run(train, size=2, abort=abort.AbortPersistentCheckpointProcesses())
    assert job.returned == {0: [1, 1]}


def test_transformer_engine_is_reset_only_if_imported(monkeypatch):
    assert abort.AbortTransformerEngine()(STATE) is STATE
    calls = []
    manager = types.SimpleNamespace(reset=lambda: calls.append("fp8"))
    base = types.SimpleNamespace(
        destroy_ub=lambda: calls.append("ub"), FP8GlobalStateManager=manager
    )
    monkeypatch.setitem(sys.modules, "transformer_engine.pytorch.module.base", base)
    abort.AbortTransformerEngine()(STATE)
    assert calls == ["ub", "fp8"]


def test_cuda_check_passes_where_cuda_is_unused():
    assert CudaHealthCheck()(STATE) is STATE


@pytest.mark.parametrize("limits", [{"min_world_size": 5}, {"min_active_world_size": 4}])
def test_retry_controller_names_the_limit(limits):
    assert RetryController(1, 4, 3)(STATE) is STATE
    with pytest.raises(RestartAbort, match=next(iter(limits))):
        RetryController(**limits)(STATE)


def test_threaded_finalize():
    seen, release = [], threading.Event()
    ThreadedFinalize(60, lambda *a, **k: seen.append((a, k)), (1,), {"b": 2})(STATE)
    assert seen == [((1,), {"b": 2})]
    with pytest.raises(RuntimeError, match="injected"):
        ThreadedFinalize(60, throw)(STATE)
    with pytest.raises(TimeoutError, match=r"Event\.wait"):
        ThreadedFinalize(0.01, release.wait)(STATE)
    release.set()


def test_compose_runs_right_to_left_and_lists_left_to_right():
    assert Compose(lambda x: x + "a", lambda x: x + "b")("") == "ba"
    assert (
        Compose([lambda x: x + "a", lambda x: None], None, Compose(lambda x: x + "b"))("") == "ba"
    )
    with pytest.raises(TypeError, match="Pass an instance"):
        Compose(RetryController)
