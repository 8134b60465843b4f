"""`remember` together with the loader, objects built outside, and saves of the user's own."""

import time

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn

from inprocess.data import GlobalBatchLoader
from tests.harness import die, throw, wrapped

DATA = torch.arange(48.0).reshape(24, 2) / 48


def build():
    torch.manual_seed(0)
    optimizer = torch.optim.SGD((model := nn.Linear(2, 1)).parameters(), lr=0.1)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


def update(model, optimizer, batch):
    optimizer.zero_grad()
    model(batch).square().mean().backward()
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad)
    optimizer.step()


def test_work_at_the_end_of_an_epoch_is_done_once(run):
    def train(me, call):
        me.up(call)
        parts, loader = build(), GlobalBatchLoader(DATA, 12)
        memory = call.remember(loader=loader, **parts)
        for _ in loader.epochs(3):
            for batch in loader:
                if (call.iteration, me.rank, memory.step) == (0, 1, 2):
                    throw()
                update(parts["model"], parts["optimizer"], batch)
                memory.commit()
            parts["scheduler"].step()
        return memory.step, parts["scheduler"].last_epoch

    assert run(train, 2).returned == {0: [6, 3], 1: [6, 3]}


def test_replacement_catches_up_with_objects_that_were_built_outside(jobs):
    def main(me):
        parts = build() | {"loader": GlobalBatchLoader(DATA, 12)}

        def train(me, call):
            me.up(call)
            memory = call.remember(**parts)
            while call.iteration < 2:
                for batch in parts["loader"]:
                    if (call.iteration, me.rank, memory.step) == (0, 2, 3):
                        die()
                    update(parts["model"], parts["optimizer"], batch)
                    parts["scheduler"].step()
                    memory.commit()
            return [memory.step, parts["loader"].step, parts["scheduler"].last_epoch]

        return wrapped(me, train, grow=True, rendezvous_file=me.folder / "job.json")

    job = jobs.spawn(main).wait([2])
    job.await_event("up", 2, iteration=1)
    del job.codes[2]
    job.start(2, main)
    step = job.wait().returned[0][0]
    assert job.returned == dict.fromkeys(range(3), [step] * 3)


def test_users_last_asynchronous_save_is_waited_for(run):
    class Slow(dcp.FileSystemWriter):
        def write_data(self, *arguments):
            time.sleep(0.3)
            return super().write_data(*arguments)

    def train(me, call):
        me.up(call)
        call.remember(**(parts := build()))
        dcp.async_save(parts["model"].state_dict(), storage_writer=Slow(me.folder / "saved"))

    assert (run(train, 2).folder / "saved/.metadata").exists()


def test_checkpoint_that_a_fault_cut_short_is_made_up_for(run, tmp_path):
    def train(me, call):
        me.up(call)
        memory = call.remember(checkpoint_dir=tmp_path / "c", checkpoint_every=3, **(p := build()))
        for step in range(memory.step, 5):
            update(p["model"], p["optimizer"], DATA)
            if (call.iteration, me.rank, step) == (0, 1, 2):
                throw()
            memory.commit()

    assert run(train, 2).completed([0, 1])
    assert {"step-3", "step-4"} & {path.name for path in (tmp_path / "c").iterdir()}


def test_stateful_loader_is_not_resumed_at_another_size(run, tmp_path):
    stateful = pytest.importorskip("torchdata.stateful_dataloader")

    def train(me, call):
        me.up(call)
        loader = stateful.StatefulDataLoader(DATA)
        call.remember(loader=loader, checkpoint_dir=tmp_path / "c", **build()).commit()

    assert run(train, 2).completed([0, 1], restarts=0)
    assert "would repeat or drop samples" in run(train, 1).raised[0]
