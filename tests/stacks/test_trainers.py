"""`remember` on each trainer, against a run that has neither it nor a fault."""

import importlib
import math
import re
import signal

import pytest
import torch

import inprocess
from inprocess.rank_assignment import MaxActiveWorldSize
from tests.harness import die, throw, until
from tests.stacks import trainers
from tests.stacks.course import complaints, isolated, show_every_leak
from tests.stacks.trainers import accelerate, exact, lightning, transformers

IMPORTS = {transformers: "transformers.trainer", lightning: "lightning", accelerate: "accelerate"}

# One fault for each attempt: its moment, the step, the launch rank that it strikes, and the fault.
FAULTS = [
    ("forward", 0, 1, throw),
    ("forward", 2, 1, throw),
    ("evaluation", 4, 1, throw),
    ("forward", 4, 0, throw),
    ("update", 5, 1, throw),
    ("forward", 7, 0, die),
    ("evaluation", 8, 2, throw),
]
LAST_STEP = [*FAULTS, ("evaluation", 12, 2, throw)]
ENDS = [("end", 4, 1, throw), ("update", 5, 0, die), ("end", 8, 2, throw)]

VARIANTS = {
    transformers: {
        "usual": (LAST_STEP, {}),
        "ends": (ENDS, {"logging_strategy": "epoch", "eval_on_start": True}),
        "stopped early": (FAULTS, {"patience": 1}),
        "saved": (
            LAST_STEP,
            {"eval_strategy": "steps", "eval_steps": 2, "save_strategy": "steps", "save_steps": 2},
        ),
        "stream": (LAST_STEP, {"dataset": trainers.Stream, "max_steps": 12}),
        "workers": (
            FAULTS,
            {
                "dataset": exact,
                "dropout": 0,
                "dataloader_num_workers": 1,
                "dataloader_persistent_workers": True,
            },
        ),
    },
    lightning: {
        "usual": (LAST_STEP, {}),
        "ends": (ENDS, {}),
        "by steps": (LAST_STEP, {"max_steps": 12, "val_check_interval": 1}),
        "reloaded": (LAST_STEP, {"reload_dataloaders_every_n_epochs": 1}),
        **{kind: (FAULTS, {"kind": kind}) for kind in ("manual", "averaged", "saved", "stopped")},
        **{name: (LAST_STEP, {"loader": name}) for name in list(trainers.LOADERS)[1:]},
    },
    accelerate: {
        "usual": (LAST_STEP, {}),
        "scaled": (FAULTS, {"scaled": True}),
        "workers": (FAULTS, {"loader": "workers"}),
        "stream": (FAULTS, {"loader": "stream"}),
    },
}


def launch(jobs, stack, faults=(), keeps=True, size=None, active=2, wrapper=None, **options):
    importlib.import_module("torch._dynamo")
    importlib.import_module(IMPORTS[stack])
    show_every_leak()

    def train(me, call):
        def at(moment, step):
            if moment == "forward":
                me.log("forward", step=step, iteration=call.iteration)
            for planned in faults[call.iteration :][:1]:
                if planned[:3] == (moment, step, me.rank):
                    if moment == "forward" and planned[3] is die:  # Once the step before is safe.
                        me.await_event("forward", active, step=step, iteration=call.iteration)
                    me.log("fault", step=step)
                    planned[3]()

        return call.state.rank, stack(at, me.folder, keeps, **options)

    size = size or active + sum(fault is die for *_, fault in faults)
    settings = {"rank_assignment": MaxActiveWorldSize(active), "max_no_progress_cycles": 0}
    return jobs.wrap(train, size, env={"OMP_NUM_THREADS": 1}, **settings | (wrapper or {})).wait(
        limit=300
    )


def results(job):
    assert not job.raised
    return dict(filter(None, job.returned.values()))


def cases():
    for stack, variants in VARIANTS.items():
        for name in variants:
            marks = () if (stack, name) == (accelerate, "usual") else pytest.mark.soak
            yield pytest.param(stack, name, marks=marks)


@pytest.mark.parametrize(("stack", "variant"), list(cases()))
@isolated
def test_no_step_is_lost_and_the_results_are_those_of_a_clean_run(jobs, stack, variant):
    faults, options = VARIANTS[stack][variant]
    expected = results(launch(jobs, stack, keeps=False, **options))
    job = launch(jobs, stack, faults, **options)
    torch.testing.assert_close(results(job), expected, rtol=0, atol=0)
    struck = [event["step"] for event in job.events("fault")]
    assert len(struck) == len(faults)
    in_flight = variant in ("manual", "averaged")  # With copies, a commit needs every rank's.
    for event in job.events("forward"):
        assert not event["iteration"] or event["step"] >= struck[event["iteration"] - 1] - in_flight
    assert len(re.findall(r"inprocess: attempt \d+ ended", job.output())) == len(faults)
    assert complaints(job) == []
    assert variant == "saved" or not [*job.folder.glob("checkpoint*"), *job.folder.glob("*.ckpt")]


@pytest.mark.soak
@pytest.mark.parametrize("stack", [transformers, lightning])
@isolated
def test_commit_is_a_safe_point_at_which_a_preempted_trainer_stops(jobs, stack):
    def preempt():
        signal.raise_signal(signal.SIGUSR1)
        until(lambda: inprocess.current()._counter.halt_at < math.inf)

    wrapper = {"preemption_signal": "SIGUSR1"}
    job = launch(jobs, stack, [("forward", 5, 1, preempt)], wrapper=wrapper)
    assert [result["counters"][0] for result in results(job).values()] == [6, 6]


@pytest.mark.soak
@isolated
def test_smaller_world_keeps_the_position_only_with_the_same_global_batch(jobs):
    options = {"dataset": exact, "dropout": 0, "active": 3, "size": 3}
    faults = [("forward", 6, 0, die)]
    expected = results(launch(jobs, transformers, keeps=False, **options))[0]["weights"]
    for result in results(launch(jobs, transformers, faults, **options)).values():
        torch.testing.assert_close(result["weights"], expected, rtol=0, atol=1e-9)
    job = launch(jobs, transformers, faults, per_device_train_batch_size=2, **options)
    assert ["repeat or drop samples" in error for error in job.raised.values()] == [True, True]


@pytest.mark.soak
@isolated
def test_misuse_is_named(jobs):
    def main(me):
        import lightning as pl
        from accelerate import Accelerator

        from inprocess.integrations import accelerate, lightning, transformers

        for module in lightning, transformers:
            with pytest.raises(TypeError, match=r"takes a .*Trainer"):
                module.remember("a model")
        lightning.remember(trainer := pl.Trainer(logger=False))
        with pytest.raises(inprocess.exception.RestartError, match="twice for one Trainer"):
            lightning.remember(trainer)
        accelerator, loader = Accelerator(cpu=True), trainers.shuffled()
        with pytest.raises(TypeError, match=r"accelerator.prepare\(\) has returned"):
            accelerate.remember(accelerator, loader)
        memory, loader = accelerate.remember(accelerator, accelerator.prepare(loader))
        with pytest.raises(inprocess.exception.RestartAbort, match=r"loader\.epochs"):
            iter(loader)
        with pytest.raises(inprocess.exception.RestartAbort, match="from the loader that"):
            memory.commit()

    assert jobs.spawn(main, 1).wait(limit=300).codes == {0: 0}
