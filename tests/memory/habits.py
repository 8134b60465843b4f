"""A training loop made of the habits of real ones, with faults at named points."""

import itertools
import types

import attrs
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint import state_dict as dcp
from torch.distributed.fsdp import fully_shard
from torch.nn.utils import prune
from torch.utils.data import DataLoader, Dataset, DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

from tests.harness import die, throw
from tests.memory.training import whole, with_spares

STEPS, EPOCH, CHANGE = 8, 3, 2
OPTIMIZERS = "adam", "master", "dcp", "hiding", "two", "twice"
POINTS = "fetched", "swapped", "between", "updated", "committed"


class Master(torch.optim.Optimizer):
    """Keeps an fp32 copy of each weight, and counts its steps outside its state."""

    count = 0

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01})

    @torch.no_grad()
    def step(self):
        self.count += 1
        for group in self.param_groups:
            for weight in group["params"]:
                master = self.state[weight].setdefault("master", weight.float())
                weight.copy_(master.sub_(weight.grad.float(), alpha=group["lr"] / self.count))


class Hiding:
    """Updates copies of the weights with an optimizer of its own, and saves neither."""

    def __init__(self, parameters):
        self.weights = list(parameters)
        self.parts = {"inner": torch.optim.AdamW([w.detach().clone() for w in self.weights], 0.1)}

    @torch.no_grad()
    def step(self):
        copies = self.parts["inner"].param_groups[0]["params"]
        for copy, weight in zip(copies, self.weights, strict=True):
            copy.grad = weight.grad
        self.parts["inner"].step()
        for copy, weight in zip(copies, self.weights, strict=True):
            weight.copy_(copy)

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


class Augmented(Dataset):
    def __init__(self, samples):
        self.samples = samples

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        return self.samples[index] + torch.rand(()) / 10


class ThroughDcp:
    """As torchtitan saves an optimizer."""

    def __init__(self, model, optimizer):
        self.pair = model, optimizer
        self.options = dcp.StateDictOptions(flatten_optimizer_state_dict=True, strict=False)

    def state_dict(self):
        return dcp.get_optimizer_state_dict(*self.pair, options=self.options)

    def load_state_dict(self, state):
        dcp.set_optimizer_state_dict(*self.pair, state, options=self.options)


@attrs.frozen
class Strike:
    point: str
    step: int
    kill: bool = False
    victim: int = 1


@attrs.frozen
class Loop:
    """The faults strike one in each attempt. With `remembers` off, it is the plain loop."""

    optimizer: str = "adam"
    sharded: bool = False
    grows: bool = False
    """At step `CHANGE` a layer is unfrozen into a new group, and a buffer appears."""
    clamps: bool = False
    swaps: bool = False
    """Other weights stand in the model's for a while, through `.data`."""
    hides: bool = False
    """A layer scales its input by a running mean that is in no `state_dict`."""
    prunes: bool = False
    loader_kind: str = "stateful"
    """Or a plain one: "given", "ungiven", or "skipped" by the loop."""
    sampler: str = "distributed"
    workers: int = 0
    persistent: bool = False
    snapshot: bool = False
    remembers: bool = True
    faults: tuple = ()

    def __call__(self, me, call):
        dist.init_process_group("gloo")
        torch.manual_seed(0)
        model = self.model()
        updaters, given = self.optimizers(model)
        torch.manual_seed(1 + dist.get_rank())
        loader = self.loader()
        memory = types.SimpleNamespace(step=0, values={})
        memory.commit = lambda: setattr(memory, "step", memory.step + 1)
        if self.remembers:
            given |= {"loader": loader} if self.loader_kind in ("stateful", "given") else {}
            memory = call.remember(model=model, snapshot=self.snapshot, **given)
        me.log("resumed", step=memory.step, iteration=call.iteration)

        def reach(point):
            for fault in self.faults[call.iteration :][:1]:
                if (fault.point, fault.victim) == (point, call.state.rank) and step >= fault.step:
                    me.log("fault")
                    (die if fault.kill else throw)()

        for batch in itertools.islice(self.batches(loader, memory), STEPS - memory.step):
            step = memory.step
            reach("fetched")
            memory.values.setdefault("seen", []).append(batch.flatten().tolist())
            self.change(model, updaters[0], step, reach)
            for updater in updaters:
                self.backward(model, batch)
                updater.step()
                reach("between")
            for weight in model.parameters() if self.clamps else ():
                weight.data.clamp_(-0.4, 0.4)
            if self.prunes and step in (1, 4):
                prune.l1_unstructured(model[2], "weight", 0.25)
            reach("updated")
            memory.commit()
            reach("committed")
        state = {key: whole(value).tolist() for key, value in model.state_dict().items()}
        return {"rank": call.state.rank, "state": state, "values": memory.values}

    def model(self):
        model = nn.Sequential(nn.Linear(1, 4), nn.Dropout(0.2), nn.Linear(4, 2))
        model[0].requires_grad_(not self.grows)
        model[1].meter = types.SimpleNamespace(count=0, total=torch.zeros(()))
        model.to(torch.bfloat16 if self.optimizer == "master" else torch.float32)
        return fully_shard(model) if self.sharded else model

    def optimizers(self, model):
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        if self.optimizer == "two":
            pair = torch.optim.Adam(weights[:1]), torch.optim.SGD(weights[1:], 0.01, momentum=0.9)
            return pair, {"first": pair[0], "second": pair[1]}
        optimizer = {"master": Master, "hiding": Hiding}.get(self.optimizer, torch.optim.AdamW)
        optimizer = optimizer(weights)
        given = ThroughDcp(model, optimizer) if self.optimizer == "dcp" else optimizer
        return [optimizer] * (2 if self.optimizer == "twice" else 1), {"optimizer": given}

    def loader(self):
        data = torch.linspace(0, 1, 2 * EPOCH * (2 if self.sampler == "distributed" else 1))[
            :, None
        ]
        order, is_stateful = {"shuffle": True}, self.loader_kind == "stateful"
        if self.sampler == "distributed":
            kind = StatefulDistributedSampler if is_stateful else DistributedSampler
            order = {"sampler": kind(data, shuffle=True)}
        elif self.sampler == "seeded":
            order["generator"] = torch.Generator().manual_seed(dist.get_rank())
        order |= {"num_workers": self.workers, "persistent_workers": self.persistent}
        if is_stateful:
            return StatefulDataLoader(Augmented(data), 2, **order)
        return DataLoader(Augmented(data), 2, **order)

    def batches(self, loader, memory):
        skip = memory.step % EPOCH if self.loader_kind == "skipped" else 0
        for epoch in itertools.count(memory.step // EPOCH):
            if self.sampler == "distributed":
                loader.sampler.set_epoch(epoch)
            yield from itertools.islice(loader, skip, None)
            skip = 0

    def change(self, model, optimizer, step, reach):
        if self.grows and step == CHANGE:
            model[0].requires_grad_(True)
            model[1].eval()
            model[2].register_buffer("history", torch.zeros(0))
            if self.optimizer != "hiding":
                optimizer.add_param_group({"params": model[0].parameters(), "lr": 0.02})
        if self.grows and step >= CHANGE:
            model[2].history = torch.cat([model[2].history, torch.rand(1)])
        own = [weight.data.clone() for weight in model.parameters()] if self.swaps else []
        for weight in model.parameters() if self.swaps else ():
            weight.data.mul_(0.5)
        reach("swapped")
        for weight, kept in zip(model.parameters(), own, strict=False):
            weight.data.copy_(kept)

    def backward(self, model, batch):
        model.zero_grad()
        if self.hides:
            meter = model[1].meter
            meter.count += 1
            batch = batch * meter.total.add_(batch.mean()) / meter.count
        model(batch.to(model[2].weight.dtype)).square().mean().backward()
        for weight in () if self.sharded else model.parameters():
            if weight.requires_grad:
                dist.all_reduce(weight.grad)

    def struck(self, run, *faults):
        job = run(
            attrs.evolve(self, faults=faults), 2 + sum(f.kill for f in faults), **with_spares(2)
        )
        assert job.events("fault"), (job.codes, job.raised)
        return job

    @property
    def plain(self):
        return attrs.evolve(self, remembers=False, snapshot=False)
