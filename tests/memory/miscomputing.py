"""A training job for the checks of numerics, and what its journal says."""

from pathlib import Path

import attrs
import torch
import torch.distributed as dist

from inprocess._reporting.history import histories
from inprocess._reporting.records import Reader
from inprocess.data import GlobalBatchLoader
from tests.memory.training import BATCH, Training, whole

DATA = torch.randn(BATCH * 16, 7, generator=torch.Generator().manual_seed(0), dtype=torch.float64)


@attrs.frozen
class Course:
    """`spoil(me, call, memory, loader, loss)` returns the loss that is differentiated."""

    kind: str = "ddp"
    steps: int = 6
    spoil: object = lambda me, call, memory, loader, loss: loss
    poison: tuple = ()
    """Pairs of a batch, and a rank whose share of it holds a NaN."""
    without: tuple = ()
    together: int = 1
    skip_after: int | None = None
    options: dict = attrs.field(factory=dict, eq=False)

    def __call__(self, me, call):
        dist.init_process_group("gloo")
        data, model = DATA.clone(), Training(self.kind).build(0)
        for batch, rank in self.poison:
            data[batch * BATCH + rank] = torch.nan
        optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
        optimizer.register_step_post_hook(lambda *_: self.check_update(me, model))
        skipping = {"skip_after": self.skip_after, "call": call}
        loader = GlobalBatchLoader(data, BATCH, shuffle=False, **skipping)
        memory = call.remember(model=model, optimizer=optimizer, loader=loader, **self.options)
        me.log("resumed", step=memory.step, iteration=call.iteration, rank=call.state.rank)
        batches = (b for _ in iter(int, 1) for b in loader if loader.step - 1 not in self.without)
        while memory.step < self.steps:
            optimizer.zero_grad()
            for _ in range(self.together):
                batch = next(batches)
                loss = (model(batch) - batch[:, :1].sin()).square().mean()
                self.spoil(me, call, memory, loader, loss).backward()
            optimizer.step()
            memory.commit()
        weights = [x for p in model.parameters() for x in whole(p).flatten().tolist()]
        return {"weights": weights, "skipped": loader.skipped, "iteration": call.iteration}

    def check_update(self, me, model):
        if not all(getattr(p, "_local_tensor", p).isfinite().all() for p in model.parameters()):
            me.log("applied")


def weights(job):
    """Those that all active ranks ended with."""
    found = [result["weights"] for result in job.returned.values() if result]
    assert found, (job.codes, job.raised)
    assert all(each == found[0] for each in found)
    return found[0]


def history(folder):
    (found,) = histories(Reader(Path(folder)))
    return found


def verdicts(folder):
    return [(each.verdict, each.step, list(each.ranks)) for each in history(folder).verdicts]
