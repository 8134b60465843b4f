"""`call.keep`: what is built once, what is built again, and that the result is the same."""

import copy
import os
import random
import weakref

import numpy
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils import data

import inprocess.memory._commits  # noqa: F401
from tests._warm_up.test_warm_spares import WARM, note_end
from tests.harness import die, throw
from tests.memory.training import with_spares


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1)
        )
        self.calls, self.seen = 0, torch.zeros(())

    def forward(self, batch):
        self.calls += 1
        self.seen.data += 1
        return self.layers(batch) / (self.calls + self.seen)


def keeper(me, call):
    def keep(name, build):
        return call.keep(name, lambda: [me.log("built", name=name), build()][1])

    return keep


def builds(job, name, who=None):
    return sum(event["name"] == name for event in job.events("built", who))


def plain(keep):
    net = keep("net", Net)
    return DistributedDataParallel(net), keep("sgd", lambda: torch.optim.Adam(net.parameters()))


def adds_hooks_and_a_layer(keep):
    net = keep("net", Net)
    net.layers.append(nn.Linear(1, 1))
    net.register_forward_hook(lambda layer, inputs, output: 2 * output)
    net.layers[0].weight.register_hook(lambda gradient: gradient + 1)
    return DistributedDataParallel(net), keep("sgd", lambda: torch.optim.Adam(net.parameters()))


def initialises_it_afterwards(keep):
    net = keep("net", Net)
    net.layers[0].weight.data.fill_(0.5)
    return DistributedDataParallel(net), torch.optim.Adam(net.parameters())


def copies_it_for_a_teacher(keep):
    return with_teacher(net := keep("net", Net), copy.deepcopy(net))


def with_teacher(net, teacher):
    model, teacher = DistributedDataParallel(net), teacher.eval().requires_grad_(False)
    model.register_forward_hook(lambda layer, inputs, output: output - teacher.layers(*inputs))
    return model, torch.optim.Adam(net.parameters())


def loads_it_into_a_teacher(keep):
    (teacher := Net()).load_state_dict((net := keep("net", Net)).state_dict())
    return with_teacher(net, teacher)


def pulls_it_towards_a_clone(keep):
    net = keep("net", Net)
    first = {name: weight.detach().double() for name, weight in net.named_parameters()}
    optimizer = torch.optim.Adam(net.parameters())
    weight = net.layers[0].weight
    weight.register_hook(lambda gradient: gradient + (weight - first["layers.0.weight"]).float())
    model = DistributedDataParallel(net)
    model.first = first
    return model, optimizer


def keeps_a_copy_that_is_built_again(keep):
    net = keep("net", Net)
    (teacher := keep("teacher", lambda: copy.deepcopy(net))).layers[0].bias.data.add_(1)
    return with_teacher(net, teacher)


def keeps_the_wrapper(keep):
    model = keep("net", lambda: DistributedDataParallel(Net()))
    return model, keep("sgd", lambda: torch.optim.Adam(model.parameters()))


def shards_it_afterwards(keep):
    model = fully_shard(keep("net", Net))
    return model, keep("sgd", lambda: torch.optim.Adam(model.parameters()))


def keeps_the_optimizer_alone(keep):
    net = Net()
    return DistributedDataParallel(net), keep("sgd", lambda: torch.optim.Adam(net.parameters()))


def training(setup, fault=None, at=2, before=lambda me: None):
    def train(me, call):
        dist.init_process_group("gloo")
        torch.manual_seed(0)
        model, optimizer = setup(keeper(me, call))
        batches = torch.randn(5, 2, 6, 4)  # Drawn after the builds, whether or not they ran.
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        memory = call.remember(model=model, optimizer=optimizer, scheduler=scheduler)
        weight = next(model.parameters())
        me.log("resumed", address=getattr(weight, "_local_tensor", weight).data_ptr())
        for step in range(memory.step, 5):
            loss = model(batches[step, dist.get_rank()]).square().mean()
            if fault and step == at and not call.iteration and me.rank == 0:
                before(me)
                fault()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
            memory.commit()
        return [getattr(p, "full_tensor", p.detach)().tolist() for p in model.parameters()]

    return train


def weights(job):
    return list(filter(None, job.returned.values()))


@pytest.mark.parametrize(
    ("setup", "fault", "at", "nets", "optimizers"),
    [
        (plain, throw, 0, 1, 1),
        (plain, die, 2, 1, 1),
        (adds_hooks_and_a_layer, throw, 2, 1, 2),
        (initialises_it_afterwards, throw, 2, 1, 0),
        (copies_it_for_a_teacher, throw, 2, 2, 0),
        (loads_it_into_a_teacher, throw, 2, 2, 0),
        (pulls_it_towards_a_clone, throw, 2, 2, 0),
        (keeps_a_copy_that_is_built_again, throw, 2, 2, 0),
        (keeps_the_wrapper, throw, 2, 2, 2),
        (shards_it_afterwards, throw, 2, 2, 2),
        (keeps_the_optimizer_alone, throw, 2, 0, 2),
    ],
)
def test_run_ends_with_the_weights_of_a_clean_one(run, setup, fault, at, nets, optimizers):
    job = run(training(setup, fault, at), 3, **with_spares(2))
    assert weights(job) == weights(run(training(setup), 2)) != []
    assert len(job.events("resumed", 1)) == 2
    assert [builds(job, "net", 1), builds(job, "sgd", 1)] == [nets, optimizers]
    assert "still referenced" not in job.output()


def test_warm_spare_keeps_what_it_built_and_no_survivor_copies_its_weights(run):
    train = training(plain, die, before=lambda me: me.await_event("warmed"))
    job = run(train, 3, hooks=note_end, **WARM)
    assert weights(job) == weights(run(training(plain), 2)) != []
    assert [builds(job, "net", who) for who in range(3)] == [1, 1, 1]
    for who in 1, 2:
        first, second = (event["address"] for event in job.events("resumed", who))
        assert first == second


def test_weights_that_nobody_restores_are_built_again_only_if_they_changed(run):
    def train(me, call):
        keep = keeper(me, call)
        student, _ = keep("student", Net), keep("teacher", Net)
        keep("notes", list).append(call.iteration)
        if not call.iteration:
            student.layers[0].weight.data[3, 1] = 7
            throw()
        return keep("notes", list), student.layers[0].weight.max().item() < 7

    job = run(train, 1)
    assert job.returned == {0: [[0, 1], True]}
    assert [builds(job, name) for name in ("student", "teacher", "notes")] == [2, 1, 1]


def test_scalers_loaders_and_arrays_do_not_carry_the_failed_step_along(run):
    def build():
        (net := nn.Linear(1, 1)).counts = numpy.zeros(1)
        return net

    def train(me, call):
        torch.manual_seed(0)
        net, scaler = (
            call.keep("net", build),
            call.keep("scaler", lambda: torch.amp.GradScaler("cpu")),
        )
        call.keep("lazy", lambda: nn.LazyLinear(1))
        rows, sampler = torch.arange(9.0), data.DistributedSampler(range(9), 1, 0)
        own = call.keep("own", lambda: data.DataLoader(rows, 9, True, generator=torch.Generator()))
        lent = call.keep("lent", lambda: data.DataLoader(rows, 9, sampler=sampler))
        sampler.set_epoch(call.iteration)
        net.counts += 1
        scaler.scale(net(torch.ones(1))).sum().backward()
        me.kept.append(torch.optim.SGD(net.parameters()))
        scaler.unscale_(me.kept[0])  # It raises if it remembers having done so.
        me.log("saw", own=next(iter(own)).tolist(), counts=net.counts.item())
        call.iteration or throw()
        return lent.sampler is sampler

    job = run(train, 1)
    assert job.returned == {0: True}
    first, second = ((event["own"], event["counts"]) for event in job.events("saw"))
    assert first == second


RANK = None


class ReadsAGlobal:
    def __init__(self):
        self.rank = RANK


def test_what_depends_on_the_rank_is_built_again_when_that_changes(run):
    def train(me, call):
        global RANK
        me.up(call)
        rank = RANK = dist.get_rank()
        part, seeded = torch.tensor(rank), {}
        found = [
            call.keep("asks", lambda: dist.get_rank()),
            call.keep("variable", lambda: int(os.getenv("RANK"))),
            call.keep("state", lambda: call.state.rank),
            call.keep("closure", lambda: rank),
            call.keep("tensor", lambda: part.item()),
            call.keep("global", ReadsAGlobal).rank,
        ]
        for name, seed, draw in [
            ("torch", torch.manual_seed, lambda: torch.rand(()).item()),
            ("python", random.seed, random.random),
        ]:
            seed(rank)
            seeded[name] = call.keep(name, draw)
            seed(rank)
            assert seeded[name] == draw()
        me.kept.append(call.keep("alike", object))
        me.strike(call, die, victim=0)
        dist.barrier()
        return found, me.kept[0] is me.kept[1]

    assert run(train, 3).returned == {1: [[0] * 6, True], 2: [[1] * 6, True]}


def test_build_that_communicates_is_called_by_all_ranks_or_by_none(run):
    def train(me, call):
        def build():
            dist.all_reduce(total := torch.tensor(call.iteration))
            return total.item()

        me.up(call)
        me.log("kept", value=call.keep("sum", build), iteration=call.iteration)
        me.strike(call, throw, iteration=0)
        me.strike(call, die, iteration=1)
        dist.barrier()

    job = run(train, 3, **with_spares(2))
    assert [event["value"] for event in job.events("kept", 0)] == [0, 0, 4]


@pytest.mark.parametrize("seeded", [True, False])
def test_restart_broadcasts_parameters_only_if_they_differ(run, monkeypatch, seeded):
    def train(me, call):
        me.up(call)
        torch.manual_seed(0 if seeded else me.rank)
        sent.clear()
        model = DistributedDataParallel(nn.Linear(1024, 1100))
        me.strike(call, throw)
        dist.barrier()
        return sum(sent), model.module.weight.sum().item()

    def broadcast(group, tensors, *rest):
        sent.append(len(tensors))
        return torch._C._distributed_c10d._broadcast_coalesced(group, tensors, *rest)

    sent = []
    monkeypatch.setattr(dist, "_broadcast_coalesced", broadcast)
    first, second = run(train, 2).returned.values()
    assert first == second and first[0] == (0 if seeded else 2)


def test_search_for_copies_leaves_the_variables_as_they_were(run):
    def train(me, call):
        net, large = call.keep("net", Net), torch.ones(3)
        call.remember(model=net)
        alive = weakref.ref(large)
        del large
        return alive() is None, net.calls

    assert list(run(train, 1).returned[0]) == [True, 0]


def test_object_in_place_of_a_function_is_refused(run):
    job = run(lambda me, call: call.keep("net", Net()), 1, enabled=False)
    assert 'got a str and a Net. Write keep("net", lambda: Net())' in job.raised[0]
