"""Frameworks that have none of our callbacks, after the loss of rank 0."""

import os

import torch
import torch.distributed as dist

from tests.harness import die
from tests.stacks.course import isolated


class Net(torch.nn.Linear):
    def forward(self, x, labels):
        return {"loss": super().forward(x).square().mean()}


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(DATA)


DATA = [{"x": torch.ones(1), "labels": 0}] * 24


@isolated
def test_host_has_one_local_main_and_a_trainer_repeats_no_sample(jobs):
    import accelerate
    import lightning
    from transformers import Trainer, TrainerCallback, TrainingArguments

    def arguments(batch=1):
        options = {"use_cpu": True, "ddp_backend": "gloo", "report_to": [], "disable_tqdm": True}
        return TrainingArguments(
            "out", per_device_train_batch_size=batch, max_steps=4, save_steps=2, **options
        )

    def mains(me, call):
        me.up(call)
        me.strike(call, die, victim=0)
        dist.barrier()
        trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", barebones=True)
        found = arguments().local_process_index == 0, trainer.local_rank == 0
        return [*found, accelerate.PartialState().is_local_main_process, os.environ["LOCAL_RANK"]]

    found = jobs.wrap(mains, 3, spares=1).wait().returned
    assert found == {2: [True, True, True, "2"], 1: [False, False, False, "1"]}

    for data, keeps_batch in (DATA, False), (Stream(), False), (DATA, True):

        def train(me, call, data=data, keeps_batch=keeps_batch):
            class Fault(TrainerCallback):
                def on_step_end(self, args, state, control, **kwargs):
                    if state.global_step == 3:
                        me.strike(call, die)

            os.chdir(me.folder)
            batch = 4 // call.state.active_world_size if keeps_batch else 2
            trainer = Trainer(Net(1, 1), arguments(batch), train_dataset=data, callbacks=[Fault()])
            return trainer.train("out/checkpoint-2" if call.iteration else None).global_step

        job = jobs.wrap(train, 2).wait()
        assert job.returned == {0: 4} if keeps_batch else "Keep the global batch" in job.raised[0]
