"""Accelerate, transformers and Lightning, each against its own run without faults."""

import importlib
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

from inprocess.data import GlobalBatchLoader
from inprocess.rank_assignment import MaxActiveWorldSize
from tests.harness import die, until
from tests.stacks.course import (
    BATCH,
    DATA,
    SAVE_EVERY,
    STEPS,
    Course,
    assert_same,
    build,
    flat,
    follow,
    isolated,
    loss_of,
    optimizer_for,
)


def share():
    return BATCH // int(os.environ["WORLD_SIZE"])


def by_hand(course, model, optimizer, loader, plain, backward):
    saved = course.load() or {"step": 0}
    if saved["step"]:
        plain.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
    for step in range(saved["step"], STEPS):
        course.step(step)
        optimizer.zero_grad()
        backward(loss_of(model(list(loader)[step % len(loader)])))
        optimizer.step()
        state = {"model": plain.state_dict(), "optimizer": optimizer.state_dict()}
        course.save(step, {"step": step + 1, **state})
    return flat(plain.parameters())


def accelerate(course):
    from accelerate import Accelerator

    accelerator, model = Accelerator(cpu=True), build()
    parts = accelerator.prepare(model, optimizer_for(model), DataLoader(DATA, share()))
    return by_hand(course, *parts, model, accelerator.backward)


def fabric(course):
    from lightning import Fabric

    from inprocess.integrations.lightning import FabricDDPStrategy

    fabric, model = Fabric(accelerator="cpu", devices=3, strategy=FabricDDPStrategy()), build()
    fabric.launch()
    loader = fabric.setup_dataloaders(DataLoader(DATA, share()))
    parts = fabric.setup(model, optimizer_for(model))
    return by_hand(course, *parts, loader, model, fabric.backward)


class Regressor(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.net = build()

    def forward(self, x):
        return {"loss": loss_of(self.net(x))}


def make_trainer(course, callback=True, batch=None):
    import transformers

    from inprocess.integrations.transformers import ProgressCallback

    class Faults(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            course.step(state.global_step)

    arguments = transformers.TrainingArguments(
        course.folder,
        use_cpu=True,
        max_steps=STEPS,
        save_steps=SAVE_EVERY,
        learning_rate=0.01,
        per_device_train_batch_size=batch or share(),
        ddp_find_unused_parameters=False,
        disable_tqdm=True,
    )
    return transformers.Trainer(
        Regressor(),
        arguments,
        train_dataset=[{"x": row} for row in DATA],
        callbacks=[Faults(), *[ProgressCallback(course.call)] * callback],
    )


def trainer(course, **options):
    from inprocess.integrations.transformers import last_checkpoint

    trainer = make_trainer(course, **options)
    trainer.train(resume_from_checkpoint=last_checkpoint(course.folder))
    return flat(trainer.model.parameters())


def plain_trainer(course):
    trainer = make_trainer(course, callback=False)
    trainer.train(resume_from_checkpoint=course.call.iteration > 0)
    return flat(trainer.model.parameters())


def lightning(course, plain=False):
    import lightning as pl
    from lightning.pytorch.callbacks import ModelCheckpoint

    from inprocess.integrations.lightning import DDPStrategy, ProgressCallback

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = build()

        def training_step(self, batch):
            course.step(self.global_step)
            return loss_of(self.net(batch)) * loader.weight

        def configure_optimizers(self):
            return optimizer_for(self)

        def on_save_checkpoint(self, checkpoint):
            course.me.log("saving", sections=list(course.call._progress.sections))

    saver = ModelCheckpoint(course.folder, every_n_train_steps=SAVE_EVERY, save_last=True)
    trainer = pl.Trainer(
        accelerator="cpu",
        devices=3,
        strategy="ddp" if plain else DDPStrategy(),
        callbacks=[saver] if plain else [saver, ProgressCallback(course.call)],
        precision="64-true",
        max_steps=STEPS,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    module, loader, last = Module(), GlobalBatchLoader(DATA, BATCH), course.folder / "last.ckpt"
    trainer.fit(module, loader, ckpt_path=last if last.exists() else None)
    if not plain and course.begun:
        assert course.call._progress.step == STEPS
        assert all(event["sections"] == ["checkpoint"] for event in course.me.events("saving"))
    return flat(module.parameters())


def plain_lightning(course):
    return lightning(course, plain=True)


IMPORTS = {
    accelerate: "accelerate",
    trainer: "transformers.trainer",
    plain_trainer: "transformers.trainer",
    lightning: "lightning",
    fabric: "lightning",
    plain_lightning: "lightning",
}


def cases():
    for stack in IMPORTS:
        for way in ("all", "same", "spare", "smaller", "twenty"):
            usual = way == "all" and stack in (trainer, lightning)
            if stack is not plain_lightning or way in ("same", "spare", "twenty"):
                yield pytest.param(stack, way, marks=() if usual else pytest.mark.soak)


@pytest.mark.parametrize(("stack", "way"), list(cases()))
@isolated
def test_weights_are_those_of_a_run_without_faults(jobs, stack, way):
    importlib.import_module("torch._dynamo")
    importlib.import_module(IMPORTS[stack])
    assert_same(follow(jobs, stack, way), follow(jobs, stack, "none")[0])


@isolated
def test_trainer_never_resumes_wrongly(jobs):
    from inprocess.integrations.transformers import last_checkpoint

    def dies_while_saving(me, call):
        """Rank 0 has written all its files by then, so the checkpoint looks whole."""
        course = Course(me, call, "none")
        made, state = make_trainer(course), me.folder / "checkpoint-4/trainer_state.json"
        save = made._save_rng_state

        def save_or_die(path):
            assert list(call._progress.sections) == ["checkpoint"]
            if (me.rank, made.state.global_step) == (2, 4):
                until(lambda: state.exists() and state.read_text())
                die()
            save(path)

        made._save_rng_state = save_or_die
        made.train(resume_from_checkpoint=last_checkpoint(me.folder))
        return call._progress.step

    importlib.import_module("transformers.trainer")
    job = jobs.wrap(dies_while_saving).wait()
    assert job.returned == {0: STEPS, 1: STEPS}
    assert job.events("resumed")[-1]["step"] == 2
    assert "checkpoint-4 is half-written" in job.output()
    assert last_checkpoint(job.folder).endswith(f"checkpoint-{STEPS}")

    job = jobs.wrap(lambda me, call: trainer(Course(me, call, "smaller"), batch=4)).wait()
    assert sorted(job.raised) == [1, 2]
    assert all("Keep the global batch" in text for text in job.raised.values())


@isolated
def test_lightning_follows_the_rank_with_only_the_decorator(jobs):
    from lightning import Fabric

    def train(me, call):
        os.environ["LOCAL_RANK"] = "0"  # As on hosts with one device each.
        fabric = Fabric(accelerator="cpu", devices=1, num_nodes=2, strategy="ddp")
        fabric.launch()
        me.strike(call, die, victim=0)
        fabric.barrier()
        return fabric.global_rank

    job = jobs.wrap(train, rank_assignment=MaxActiveWorldSize(2)).wait()
    assert job.returned == {1: 0, 2: 1}


@pytest.mark.soak
def test_example_fine_tunes_through_a_killed_rank(tmp_path):
    """It downloads distilgpt2."""
    script = Path(__file__).parents[2] / "examples/finetune_gpt2.py"

    def output(name, *more):
        command = [sys.executable, "-m", "inprocess", "run", "--nproc", "3", script, *more]
        command += ["--output", tmp_path / name, "--steps", "7"]
        done = subprocess.run(command, capture_output=True, text=True, timeout=600, check=True)
        shutil.rmtree(tmp_path / name)
        return list(map(float, re.search("losses: (.*)", done.stdout)[1].split())), done.stderr

    losses, log = output("killed", "--kill-at", "6")
    assert "Attempt 1 runs on 2 ranks" in log
    assert losses == pytest.approx(output("whole")[0], abs=0.002)
