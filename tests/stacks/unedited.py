"""A script for each trainer, which knows nothing of this package. Its arguments choose habits."""

import gc
import json
import os
import sys
import time
from pathlib import Path

import torch
from torch import nn

from tests.stacks import on_cpus

STEPS = 12
HABITS, RANK = set(sys.argv[1:]), int(os.environ["RANK"])
DATA = torch.randn(16, 4, generator=torch.Generator().manual_seed(1))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), nn.Linear(8, 1))

    def forward(self, x, labels):
        if self.training and "sparse" in HABITS:
            self.graph = x.to_sparse()
        return {
            "loss": (self.layers(x.to(self.layers[0].weight.dtype)).squeeze(1) - labels)
            .square()
            .mean()
        }


def report(step):
    with open(f"steps-{RANK}", "a") as file:
        print(step, file=file)


def finish(model, **more):
    own = [getattr(p, "ds_tensor", p) for p in model.parameters()]
    weights = [getattr(p, "full_tensor", p.detach)().tolist() for p in own]
    if not RANK:
        Path("result.json").write_text(json.dumps({"weights": weights, **more}))


def transformers():
    import transformers as hf

    class Decaying(hf.TrainerCallback):
        """Its state is in no checkpoint."""

        scale = 1.0

        def on_step_begin(self, args, state, control, **kwargs):
            report(state.global_step)

        def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
            self.scale *= 0.7 if "hidden" in HABITS else 1
            for weight in model.parameters() if "hidden" in HABITS else ():
                weight.grad *= self.scale

    class Trainer(hf.Trainer):
        def log(self, logs, *args):
            super().log(logs | {"step_time": time.time()}, *args)

    options = {}
    for stage in (int(habit[-1]) for habit in HABITS if habit.startswith("zero")):
        on_cpus.accelerate_with_deepspeed()
        auto = dict.fromkeys(["train_batch_size", "train_micro_batch_size_per_gpu"], "auto")
        options["deepspeed"] = auto | {"zero_optimization": {"stage": stage}}
    for version in (int(habit[-1]) for habit in HABITS if habit.startswith("fsdp")):
        on_cpus.accelerate_with_fsdp()
        config = dict.fromkeys(["sync_module_states", "cpu_ram_efficient_loading"], False)
        options |= {
            "fsdp": True,
            "fsdp_config": config | {"version": version},
            "save_strategy": "no",
        }
    if "best" in HABITS:
        options |= {"load_best_model_at_end": True, "eval_strategy": "steps", "eval_steps": 4}
    args = hf.TrainingArguments(
        f"out-{time.time_ns()}" if "dated" in HABITS else "out",
        max_steps=STEPS,
        per_device_train_batch_size=2,
        learning_rate=0.05,
        logging_steps=1,
        save_steps=4,
        optim="adamw_torch",
        use_cpu="deepspeed" not in options,
        ddp_backend="gloo",
        disable_tqdm=True,
        **options,
    )
    for _ in range(1 + ("twice" in HABITS)):
        rows = [[{"x": x, "labels": sign * x.sum()} for x in DATA] for sign in (1, -1)]
        trainer = Trainer(
            Net(), args, train_dataset=rows[0], eval_dataset=rows[1], callbacks=[Decaying()]
        )
        trainer.train()
    if "best" in HABITS and "faulty" in HABITS and RANK and not Path("struck").exists():
        Path("struck").touch()
        raise OSError("the test set could not be read")
    loss = trainer.evaluate()["eval_loss"]
    finish(trainer.model, loss=loss)


def lightning():
    import lightning as pl

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net()

        def training_step(self, x):
            report(self.global_step)
            loss = self.net(x, x.sum(1))["loss"]
            self.log("loss", loss)
            return loss

        def validation_step(self, x):
            self.log("validation", self.net(x, -x.sum(1))["loss"], sync_dist=True)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 0.05)

    best = pl.pytorch.callbacks.ModelCheckpoint(monitor="validation" if "best" in HABITS else None)
    logger = pl.pytorch.loggers.CSVLogger("logs", flush_logs_every_n_steps=1)
    trainer = pl.Trainer(
        accelerator="cpu",
        devices=int(os.environ["WORLD_SIZE"]),
        strategy="ddp",
        max_epochs=3,
        callbacks=[best],
        logger=logger,
        log_every_n_steps=1,
        enable_progress_bar=False,
    )
    loaders = [torch.utils.data.DataLoader(DATA, 2) for _ in range(2)]
    trainer.fit(module := Module(), *loaders)
    finish(module, best=os.path.relpath(best.best_model_path))


if __name__ == "__main__":
    lightning() if "lightning" in HABITS else transformers()
    gc.collect()  # A group that is left until the exit may abort it.
    torch.distributed.is_initialized() and torch.distributed.destroy_process_group()
    if "inprocess" not in sys.modules:  # Gloo's threads can abort an interpreter that exits.
        sys.stdout.flush()
        os._exit(0)
