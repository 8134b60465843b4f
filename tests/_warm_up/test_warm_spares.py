"""Spares that run the function up to its first step while they wait."""

import atexit
import contextlib
import gc
import os
import random
import shutil
import signal
import sys
import tarfile
import tempfile
import threading
import types
import weakref
from os import remove

import pytest
import torch
import torch.distributed as dist
from torch import nn

import inprocess
from inprocess._warm_up.run import WarmUp
from inprocess.rank_assignment import FillGaps, MaxActiveWorldSize
from tests._restart.test_replacement import Cluster
from tests.harness import die, throw, until, wrapped
from tests.stacks.course import isolated

WARM = {"warm_spares": True, "rank_assignment": [FillGaps(), MaxActiveWorldSize(2)]}


class Cycle:
    pass


def note_end(me):
    """Logs when a warm-up is over and cleared away."""
    run = WarmUp.run
    WarmUp.run = lambda *args: [run(*args), me.log("warmed")][0]
    return {}


def step(call):
    """What shows the spares that rank 0 is under way."""
    call.ping()
    call.ping()


@pytest.mark.parametrize("layout", ["ddp", pytest.param("fsdp2", marks=pytest.mark.soak)])
@isolated
def test_warm_spare_compiles_nothing_and_the_weights_are_those_of_a_clean_run(jobs, layout):
    from torch.distributed.fsdp import fully_shard

    graphs = []

    def backend(graph, inputs):
        graphs.append(1)
        return graph

    torch.compile(lambda x: x + 1, backend="aot_eager")(torch.ones(1))  # For its imports.

    def train(me, call, faulty):
        dist.init_process_group("gloo")
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.Linear(4, 2))
        model = torch.compile(model, backend=backend)
        model = nn.parallel.DistributedDataParallel(model) if layout == "ddp" else model
        model = fully_shard(nn.Sequential(model)) if layout == "fsdp2" else model
        optimizer = torch.optim.AdamW(model.parameters())
        folder = me.folder / "checkpoints"
        memory = call.remember(model=model, optimizer=optimizer, checkpoint_dir=folder)
        me.log("entered", warming=call.warming_up, step=memory.step, graphs=len(graphs))
        for index in range(memory.step, 6):
            optimizer.zero_grad()
            model(torch.rand(3, 4) + dist.get_rank()).square().mean().backward()
            optimizer.step()
            memory.commit()
            if faulty and index == 2 and not call.iteration:
                me.await_event("warmed")
                me.strike(call, die, victim=0)
        me.log("done", graphs=len(graphs))
        weights = [getattr(p, "full_tensor", p.detach)() for p in model.parameters()]
        return [weight.tolist() for weight in weights]

    clean = jobs.wrap(lambda me, call: train(me, call, False), 2).wait()
    job = jobs.wrap(lambda me, call: train(me, call, True), 3, hooks=note_end, **WARM).wait()
    assert job.returned[1] == job.returned[2] == clean.returned[0]
    warming, promoted = job.events("entered", 2)
    assert (warming["warming"], warming["step"], promoted["warming"]) == (True, 0, False)
    assert promoted["graphs"] == job.events("done", 2)[0]["graphs"] > 0
    assert job.output().count("inprocess:") == 1


@isolated
def test_warm_up_writes_nothing_and_leaves_nothing(jobs):
    import torch.distributed.checkpoint as dcp
    from torch import save

    model = nn.Linear(2, 1)
    optimizer, weights = torch.optim.SGD(model.parameters(), 1), model.weight.tolist()
    draws = [
        torch.rand(1, generator=torch.Generator().manual_seed(1)).item(),
        random.Random(1).random(),
    ]

    def train(me, call):
        seen = [model.weight.tolist(), model.weight.grad, [torch.rand(1).item(), random.random()]]
        if call.iteration:
            return seen
        dist.init_process_group("gloo")
        if call.warming_up:
            save(model, me.folder / "saved")
            torch.jit.save(torch.jit.script(model), me.folder / "saved")
            torch._C.PyTorchFileWriter(str(me.folder / "saved")).write_end_of_file()
            dcp.save({"model": model}, checkpoint_id=me.folder / "saved")
            dcp.async_save({"model": model}, checkpoint_id=me.folder / "saved").result()
            dist.broadcast_object_list([None])
            dist.recv_object_list([None], 0)
            dist.all_gather_object([None] * 2, "same")
            dist.barrier(dist.new_group([1]))
            dist.all_reduce(total := torch.ones(1), group=call.stateless_group([0, 1]))
            me.log("warming", rank=dist.get_rank(), total=total.item())
        model(torch.ones(2)).sum().backward()
        optimizer.step()
        me.await_event("warmed")
        me.strike(call, die, victim=0)
        return dist.barrier()

    def hooks(me):
        torch.manual_seed(1)
        random.seed(1)
        return note_end(me)

    job = jobs.wrap(train, 3, hooks=hooks, **WARM).wait()
    assert job.returned[2] == [weights, None, draws]
    assert [(event["rank"], event["total"]) for event in job.events("warming")] == [(1, 2)]
    assert not (job.folder / "saved").exists()


def test_warm_up_changes_no_file_of_the_job(run, tmp_path, monkeypatch):
    from safetensors.torch import save_file

    (out := tmp_path / "out").mkdir()
    (old := out / "checkpoint").write_text("good")
    (draft := out / "draft").write_text("half")
    monkeypatch.setenv("SOME_CACHE_DIR", str(tmp_path / "cache"))

    def in_a_thread():
        (thread := threading.Thread(target=lambda: tries(old.write_text, "bad"))).start()
        thread.join()

    def tries(act, *args):
        with contextlib.suppress(PermissionError):
            act(*args)

    def train(me, call):
        if call.warming_up:
            tries(open, old, "wb")
            tries(open, old, "r+")
            tries(os.open, old, os.O_WRONLY | os.O_TRUNC)
            tries(save_file, {"weight": torch.ones(1)}, old)
            tries(os.replace, draft, old)
            tries(os.symlink, draft, out / "latest")
            tries(os.makedirs, out / "step0")
            tries(shutil.rmtree, out)
            tries(remove, old)
            tries(tarfile.open, old, "w")
            tries(os.chmod, old, 0)
            atexit.register(old.unlink)
            cycle = Cycle()
            cycle.me = cycle
            weakref.finalize(cycle, tries, old.unlink)
            in_a_thread()
            os.makedirs(out, exist_ok=True)
            os.makedirs(tmp_path / "cache" / "kernels")
            with tempfile.TemporaryDirectory() as own, open(f"{own}/file", "w"):
                me.log("warming", own=own)
            tempfile.NamedTemporaryFile().close()
            old.unlink()
        step(call)
        me.await_event("warmed")

    def hooks(me):
        atexit._clear()
        return note_end(me) | {"completion": lambda state: atexit._run_exitfuncs()}

    job = run(train, 3, hooks=hooks, **WARM)
    assert {file.name: file.read_text() for file in out.iterdir()} == {
        "checkpoint": "good",
        "draft": "half",
    }
    assert old.stat().st_mode & 0o400
    assert (tmp_path / "cache" / "kernels").is_dir()
    assert not os.path.exists(job.events("warming")[0]["own"])
    assert "stays a cold spare: PermissionError" in job.output(2)
    assert str(old) in job.output(2)


@pytest.mark.parametrize("check", ["check_numerics", "replica_check_interval"])
def test_warm_up_gets_through_remember_beside_a_check(run, check):
    def train(me, call):
        call.remember(model=nn.ParameterList([torch.ones(1)]))
        me.log("remembered", warming=call.warming_up)
        step(call)
        me.await_event("warmed")

    job = run(train, 3, hooks=note_end, **WARM, **{check: 1})
    assert job.by_rank("remembered", "warming") == {0: False, 1: False, 2: True}


def test_warm_up_leaves_the_variables_and_the_folder(run):
    def train(me, call):
        seen = os.environ.setdefault("SHARD", os.environ["RANK"]), os.getcwd()
        if call.warming_up:
            os.chdir(me.folder)
            for _ in torch.utils.data.DataLoader(torch.ones(9), num_workers=1):
                step(call)  # The clean-up then removes its worker's folder.
        me.up(call)
        step(call)
        me.await_event("warmed")
        me.strike(call, die, victim=0)
        dist.barrier()
        return seen

    assert run(train, 3, hooks=note_end, **WARM).returned[2] == ["0", os.getcwd()]


def test_exit_from_a_signal_handler_ends_a_spare_that_warms_up(jobs):
    def train(me, call):
        if call.warming_up:
            os.kill(os.getpid(), signal.SIGTERM)
        step(call)
        me.await_event("warmed")

    def hooks(me):
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        return note_end(me)

    assert jobs.wrap(train, 3, hooks=hooks, **WARM).wait().codes == {0: 0, 1: 0, 2: 143}


@pytest.mark.parametrize("ending", ["promotion", "completion"])
def test_nothing_waits_for_the_end_of_a_warm_up(run, ending):
    """The first restart passes it by."""

    def train(me, call):
        if call.warming_up:
            me.log("warming")
            until(lambda: False)
        me.up(call)
        step(call)
        me.await_event("warming")
        me.strike(call, throw)
        if ending == "promotion":
            me.strike(call, die, victim=0, iteration=1)
        dist.barrier()

    job = run(train, 3, **WARM)
    assert job.completed([2, 1], 2) if ending == "promotion" else job.completed([0, 1], 1, [2])
    assert len(job.events("warming")) == 1
    assert "cold" not in job.output()


def test_others_wait_for_an_import_that_a_promotion_cannot_interrupt(run, tmp_path):
    (tmp_path / "slow_module.py").write_text(
        "import time\nend = time.monotonic() + 4\nwhile time.monotonic() < end: time.sleep(0.01)"
    )

    def train(me, call):
        if call.warming_up:
            sys.path.insert(0, str(tmp_path))
            me.log("warming")
            __import__("slow_module")
        me.up(call)
        step(call)
        me.await_event("warming")
        me.strike(call, die)
        dist.barrier()

    assert run(train, 3, barrier_timeout=2, **WARM).completed([0, 2])


@pytest.mark.parametrize(
    ("failure", "why"),
    [
        (lambda me: 1 / 0, "ZeroDivisionError"),
        (lambda me: sys.exit(3), "SystemExit"),
        (lambda me: dist.FileStore(str(me.folder / "store")), "could reach the job"),
        (lambda me: inprocess.current().store.get("from rank 0"), "made no progress"),
    ],
    ids=["raises", "exits", "own store", "hangs"],
)
def test_spare_whose_warm_up_fails_stays_cold(run, failure, why):
    def train(me, call):
        if call.warming_up:
            failure(me)
        me.up(call)
        step(call)
        with call.disable_hang_protection():
            me.await_event("warmed")
        me.strike(call, die)
        dist.barrier()

    job = run(train, 3, hooks=note_end, soft_timeout=1.5, hard_timeout=30, **WARM)
    assert job.completed([0, 2])
    assert job.output(2).count("stays a cold spare") == 1
    assert why in job.output(2)


def test_spare_runs_nothing_unless_asked(run):
    def train(me, call):
        me.log("entered")
        step(call)

    job = run(train, 3, rank_assignment=MaxActiveWorldSize(2))
    assert {event["who"] for event in job.events("entered")} == {0, 1}


def test_replacement_warms_up_with_no_restart(jobs):
    def main(me, steps, **options):
        def train(me, call):
            me.log("warming" if call.warming_up else "entered")
            step(call)
            return steps(me, call)

        inprocess.register_reset(lambda before, after: me.log("reset", rank=after.active_rank))
        return wrapped(me, train, **options, **note_end(me))

    cluster = Cluster(jobs, 3, main, **WARM)
    cluster.job.await_event("warmed")
    cluster.kill(1)
    cluster.await_attempt(1, 2)
    cluster.replace(1)
    cluster.job.await_event("warmed", who=1)
    cluster.kill(0)
    cluster.await_attempt(2, 2)
    assert cluster.finish().completed([1, 2], 2)
    assert [event["who"] for event in cluster.job.events("warming")] == [2, 1]
    assert cluster.job.events("reset", 1)[-1]["rank"] == 0


def test_what_a_warm_up_imports_is_frozen_before_the_spare_is_needed(run):
    def note_frozen(me):
        def is_frozen():
            return not any(thing is sys.modules["imported0"] for thing in gc.get_objects())

        warm_up = WarmUp.run
        WarmUp.run = lambda *args: [warm_up(*args), me.log("warmed", frozen=is_frozen())][0]
        return {}

    def train(me, call):
        sys.modules.update({f"imported{n}": types.ModuleType(f"imported{n}") for n in range(30)})
        step(call)
        me.await_event("warmed")

    assert run(train, 3, hooks=note_frozen, **WARM).by_rank("warmed", "frozen") == {2: True}
