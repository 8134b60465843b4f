"""Runs each block of Python in the docs, and each cell of the table of faults."""

import math
import os
import re
import time
import types
from collections import Counter
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import inprocess
from inprocess.rank_assignment import MaxActiveWorldSize
from tests.harness import SHORT, die, freeze, throw, wrapped

ROOT = Path(__file__).parents[1]
SLOW = "integrations", "rehearse", "ZeroRedundancyOptimizer"
IN_TESTS_OF_STACKS = "torchtitan", "megatron", "deepspeed", "tensorboard", "TorchTrainer"
SCRIPT = """
import inprocess
inprocess.Wrapper()(lambda inprocess_call_wrapper: [
    (inprocess_call_wrapper.ping(step), __import__("time").sleep(0.02)) for step in range(50)
])()
"""


def blocks():
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]:
        for index, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.S)):
            marks = [pytest.mark.soak] * any(word in code for word in SLOW)
            if not any(word in code for word in IN_TESTS_OF_STACKS):
                yield pytest.param(code, id=f"{page.stem}-{index}", marks=marks)


class Model(torch.nn.Linear):
    def forward(self, x, labels=None):
        output = super().forward(x)
        return output if labels is None else {"loss": output.mean()}


def assumed_names(code):
    """What the fragments take to be there."""
    names = {
        "torch": torch,
        "inprocess": inprocess,
        "steps": 3,
        "epochs": 2,
        "out": "out",
        "shard_cache": {},
    }
    names |= {"load": lambda: 0, "save": lambda: None, "train_step": lambda: None}
    names |= {"model": Model(2, 1), "dataset": torch.ones(1024, 2)}
    names |= {"math": math, "batch": torch.ones(2)}
    names["compute_loss"] = lambda model, batch: model(batch).square().sum()
    if re.search(r"optimizer=optimizer,\s+scheduler", code):
        names["optimizer"] = torch.optim.SGD(names["model"].parameters())
        names["scheduler"] = torch.optim.lr_scheduler.StepLR(names["optimizer"], 1)
    if "saved[" in code:
        loader = inprocess.data.GlobalBatchLoader(names["dataset"], 512, rank=0, num_replicas=1)
        names["saved"] = {"loader": loader.state_dict()}
    if "transformers" in code:
        from transformers import Trainer, TrainingArguments

        os.environ["ACCELERATE_USE_CPU"] = "1"
        names |= {"Trainer": Trainer, "TrainingArguments": TrainingArguments}
        names["data"] = [{"x": torch.ones(2), "labels": 0.0}] * 512
    if "accelerator" in code:
        names["optimizer"] = torch.optim.SGD(names["model"].parameters())
        names["loader"] = torch.utils.data.DataLoader(names["dataset"], 128)
    if "lightning" in code:
        from lightning import Fabric, Trainer

        names |= {"Trainer": Trainer, "Fabric": Fabric}
    return names


def fails_once(me, call):
    call.iteration or throw()


def run_block(me, code):
    os.chdir(me.folder)
    if "accelerator" in code:
        made = "accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)"
        code = f"import accelerate\n{made}\n{code}"
    names = assumed_names(code)
    if "@inprocess.Wrapper" in code:
        exec(code + ("" if code.endswith("train()\n") else "train()"), names)
    elif "rehearse" in code:
        Path("train.py").write_text(SCRIPT)
        exec(code + "test_survives_a_kill()", names)
    elif "register_reset" in code:
        exec(code, names)
        wrapped(me, fails_once)
    elif "def count" in code:
        causes = Counter()
        metric = lambda cause: types.SimpleNamespace(inc=lambda: causes.update([cause]))  # noqa: E731
        exec(code, names := {"restarts": types.SimpleNamespace(labels=metric)})
        wrapped(me, fails_once, journal_callback=names["count"])
        assert me.rank or causes == {"exception": 1}
    else:
        wrapped(me, lambda me, call: me.up(call) or exec(code, names | {"call": call}))


@pytest.mark.parametrize("code", list(blocks()))
def test_block_runs(jobs, code):
    size = 1 if "rehearse" in code else 2
    job = jobs.spawn(lambda me: run_block(me, code), size).wait(limit=180)
    assert list(job.codes.values()) == [0] * size


FAULTS = {"Exception": throw, "Hang": lambda: time.sleep(600), "Stopped": freeze, "Death": die}
MOMENTS = "before", "initialize", "function", "finalize", "spare", "completion"


def cells():
    for line in (ROOT / "docs/wrapper.md").read_text().splitlines():
        name, *marks = [cell.strip() for cell in line.strip("|").split("|")]
        if (fault := name.partition(",")[0]) in FAULTS:
            yield from ((fault, *pair) for pair in zip(MOMENTS, marks, strict=True) if pair[1])


@pytest.mark.soak
@pytest.mark.parametrize(("fault", "moment", "mark"), list(cells()))
def test_outcome_of_each_fault_at_each_moment(jobs, fault, moment, mark):
    def main(me):
        def strike(now):
            if now == moment and me.rank == 2 and not me.events("fault"):
                me.log("fault")
                FAULTS[fault]()

        def train(me, call):
            me.up(call)
            strike("function")
            if moment == "finalize" and not call.iteration:
                throw()
            if moment == "spare":
                if me.rank == 0 and not call.iteration:
                    os.kill(me.await_event("pid", who=2)["pid"], 9 if fault == "Death" else 19)
                for _ in range(100):
                    time.sleep(0.05)
            dist.barrier()

        me.log("pid")
        strike("before")
        names = "initialize", "finalize", "completion"
        hooks = {name: lambda state, name=name: strike(name) for name in names}
        policy = MaxActiveWorldSize(2 if moment == "spare" else 3)
        patience = {"barrier_timeout": 2} if moment == "before" else {}
        wrapped(me, train, rank_assignment=policy, **hooks, **SHORT, **patience)

    job = jobs.spawn(main).wait([0, 1])
    if job.codes[0] or job.codes[1]:
        assert mark == "⛔"
    else:
        assert mark == (
            "✅" if not job.last["iteration"] else "🔁" if 2 in job.last["members"] else "🔻"
        )
