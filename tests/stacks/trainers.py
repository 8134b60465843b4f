"""One task on each trainer, with all that makes a position hard to resume: dropout, shuffling,
random augmentation, accumulation that does not divide the epoch, and a scheduler on metrics.

Each takes `at(moment, step)`, which it calls wherever a fault may strike, and returns its results.
"""

import os
import random

import torch
from torch import nn
from torch.utils import data

from inprocess.data import GlobalBatchLoader
from tests.stacks.course import DATA, WIDTH, flat, loss_of

EPOCHS, STEPS_IN_EPOCH, SAMPLES = 3, 4, 42  # Seven batches of six, two to a step.


def network(dropout=0.2):
    torch.manual_seed(0)
    random.seed(0)
    layers = nn.Linear(WIDTH, 12), nn.Tanh(), nn.Dropout(dropout), nn.Linear(12, WIDTH)
    return nn.Sequential(*layers).double()


class Samples(data.Dataset):
    def __init__(self, noise=0.1):
        self.noise, self.loaded = noise, 0

    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        self.loaded += 1
        return {"x": DATA[index] + self.noise * (torch.rand(()) + random.random())}


class Stream(data.IterableDataset):
    def __iter__(self):
        for index in torch.randperm(SAMPLES, generator=torch.Generator().manual_seed(2)):
            yield {"x": DATA[index] + 0.1 * torch.rand(())}


class Counted(data.IterableDataset):
    """A stream with a position of its own."""

    taken = 0

    def __iter__(self):
        while self.taken < SAMPLES // 2:
            self.taken += 1
            yield {"x": DATA[2 * self.taken + int(os.environ["RANK"])]}
        self.taken = 0

    def state_dict(self):
        return {"taken": self.taken}

    def load_state_dict(self, state):
        self.taken = state["taken"]


def share():
    return 6 // int(os.environ["WORLD_SIZE"])


def transformers(
    at, folder, keeps, dataset=Samples, dropout=0.2, patience=99, ckpt=None, **options
):
    import transformers as hf

    from inprocess.integrations.transformers import remember

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = network(dropout)

        def forward(self, x, return_loss=True):
            at("forward" if self.training else "evaluation", trainer.state.global_step)
            return {"loss": loss_of(self.net(x))}

    class Counter(hf.TrainerCallback, hf.trainer_callback.ExportableState):
        def on_train_begin(self, *args, **kwargs):
            self.seen = 0

        def on_epoch_begin(self, args, state, control, optimizer, **kwargs):
            self.seen += 100
            optimizer.param_groups[0]["lr"] *= 0.9

        def on_optimizer_step(self, args, state, control, **kwargs):
            at("update", state.global_step)

        def on_step_end(self, args, state, control, **kwargs):
            self.seen += 1
            at("end", state.global_step)

        def state(self):
            return {"args": {}, "attributes": {"seen": getattr(self, "seen", None)}}

    settings = {
        "use_cpu": True,
        "num_train_epochs": EPOCHS,
        "per_device_train_batch_size": share(),
        "gradient_accumulation_steps": 2,
        "learning_rate": 0.05,
        "lr_scheduler_type": "reduce_lr_on_plateau",
        "lr_scheduler_kwargs": {"patience": 0, "threshold": 0.4, "factor": 0.7},
        "metric_for_best_model": "loss",
        "eval_strategy": "epoch",
        "save_strategy": "no",
        "logging_steps": 3,
        "ddp_find_unused_parameters": False,
        "disable_tqdm": True,
    }
    counter = Counter()
    trainer = hf.Trainer(
        Model(),
        hf.TrainingArguments(folder, **settings | options),
        train_dataset=dataset(),
        eval_dataset=[{"x": row} for row in DATA[:12]],
        callbacks=[counter, hf.EarlyStoppingCallback(patience, early_stopping_threshold=9)],
    )
    if keeps:
        remember(trainer)
    output = trainer.train(resume_from_checkpoint=ckpt)
    keys = "step", "epoch", "loss", "eval_loss", "grad_norm", "learning_rate"
    return {
        "weights": flat(trainer.model.parameters()),
        "counters": [output.global_step, counter.seen, output.training_loss],
        "history": [[e[key] for key in keys if key in e] for e in trainer.state.log_history],
    }


def shuffled(dataset=Samples, **options):
    return data.DataLoader(dataset(), share(), shuffle=True, **options)


def stateful():
    from torchdata.stateful_dataloader import StatefulDataLoader

    samples = Samples()
    return StatefulDataLoader(samples, share(), sampler=data.DistributedSampler(samples))


def stateful_stream():
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(Counted(), share())


def exact():
    return Samples(noise=0)


LOADERS = {
    "shuffled": shuffled,
    "workers": lambda: shuffled(exact, num_workers=1, persistent_workers=True),
    "stream": lambda: data.DataLoader(Stream(), 6),
    "global": lambda: GlobalBatchLoader(exact(), 6),
    "stateful": stateful,
    "stateful stream": stateful_stream,
    "two": lambda: {"x": shuffled(), "short": data.DataLoader(DATA[:18], share(), shuffle=True)},
}


def lightning(
    at, folder, keeps, loader="shuffled", dropout=0.2, kind="plain", ckpt=None, **options
):
    import lightning as pl
    import torchmetrics
    from lightning.pytorch import callbacks

    from inprocess.integrations.lightning import DDPStrategy, remember

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.mean = network(dropout), torchmetrics.MeanMetric()

        def train_dataloader(self):
            self.scale = 1 + self.current_epoch / 10
            return LOADERS[loader]()

        def training_step(self, batch, index):
            at("forward", self.global_step)
            x = batch["x"]["x"] + batch["short"].mean() if loader == "two" else batch["x"]
            loss = loss_of(self.net(x * self.scale))
            self.log("loss", loss, on_epoch=True, sync_dist=True, batch_size=len(x))
            self.mean.update(loss.float())  # Given doubles, it rounds its first two otherwise.
            self.log("mean", self.mean, on_step=False, on_epoch=True)
            return loss

        def validation_step(self, batch):
            at("evaluation", self.global_step)
            self.log("validation", loss_of(self.net(batch)), sync_dist=True)

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), lr=0.05)
            optimizer.register_step_post_hook(lambda *_: at("update", self.global_step))
            schedulers = torch.optim.lr_scheduler
            if "max_steps" in options:
                steps = self.trainer.estimated_stepping_batches
                cycle = schedulers.OneCycleLR(optimizer, 0.05, total_steps=steps)
                return [optimizer], [{"scheduler": cycle, "interval": "step"}]
            plateau = schedulers.ReduceLROnPlateau(optimizer, factor=0.7, patience=0, threshold=0.4)
            watching = {"scheduler": plateau, "monitor": "loss_epoch"}
            return [optimizer], [watching, schedulers.StepLR(optimizer, 1, 0.9)]

    class Manual(Module):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def training_step(self, batch, index):
            self.manual_backward(super().training_step(batch, index))
            if index % 2 or self.trainer.is_last_batch:
                self.optimizers().step()
                self.optimizers().zero_grad()

        def configure_optimizers(self):
            return super().configure_optimizers()[0]

    class History(pl.Callback):
        def __init__(self):
            self.rows = []

        def on_train_epoch_start(self, trainer, module):
            self.rows.append([trainer.current_epoch])

        def on_train_epoch_end(self, trainer, module):
            at("end", trainer.global_step)
            names = "loss_epoch", "mean", "validation"
            self.rows.append([trainer.callback_metrics[name].item() for name in names])

        def state_dict(self):
            return {"rows": self.rows}

        def load_state_dict(self, state):
            self.rows = state["rows"]

    history = History()
    more = {
        "averaged": lambda: [callbacks.WeightAveraging()],
        "saved": lambda: [callbacks.ModelCheckpoint(folder, every_n_train_steps=2, save_top_k=-1)],
        "stopped": lambda: [callbacks.EarlyStopping("validation", min_delta=9, patience=1)],
    }
    settings = {
        "accelerator": "cpu",
        "devices": 2,
        "strategy": DDPStrategy(),
        "precision": "64-true",
        "max_epochs": EPOCHS,
        "accumulate_grad_batches": 1 if kind == "manual" else 2,
        "callbacks": [history, *more.get(kind, list)()],
        "logger": False,
        "enable_checkpointing": kind == "saved",
        "enable_model_summary": False,
    }
    trainer, module = pl.Trainer(**settings | options), Manual() if kind == "manual" else Module()
    if keeps:
        remember(trainer)
    trainer.fit(module, val_dataloaders=data.DataLoader(DATA[:12], share()), ckpt_path=ckpt)
    return {
        "weights": flat(module.parameters()),
        "counters": [trainer.global_step, trainer.current_epoch],
        "history": history.rows,
    }


def accelerate(at, folder, keeps, loader="shuffled", dropout=0.2, scaled=False):
    from accelerate import Accelerator

    from inprocess.integrations.accelerate import remember

    accelerator, model = Accelerator(cpu=True, gradient_accumulation_steps=2), network(dropout)
    if scaled:  # Accelerate makes one only on a GPU.
        accelerator.scaler = torch.amp.GradScaler("cpu", growth_interval=3)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.9)
    batches = data.DataLoader(Stream(), share()) if loader == "stream" else LOADERS[loader]()
    prepared = accelerator.prepare(model, optimizer, scheduler, batches)
    model, optimizer, scheduler, batches = prepared
    epochs, values = range(EPOCHS), {}
    if keeps:
        memory, batches = remember(accelerator, batches)
        epochs, values = batches.epochs(EPOCHS), memory.values
    for epoch in epochs:
        for batch in batches:
            with accelerator.accumulate(model):
                at("forward", step := values.get("step", 0))
                accelerator.backward(loss_of(model(batch["x"])))
                optimizer.step()
                if accelerator.sync_gradients:
                    at("update", step)
                scheduler.step()
                optimizer.zero_grad()
            values["step"] = step + accelerator.sync_gradients
            if keeps:
                memory.commit()
        at("evaluation", values["step"])
        values["epochs"] = [*values.get("epochs", []), epoch]
    return {
        "weights": flat(model.parameters()),
        "counters": [values["step"], accelerator.scaler.get_scale() if scaled else 0],
        "history": [values["epochs"]],
    }
