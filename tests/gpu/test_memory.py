"""`remember` on CUDA. These run on one real GPU and, but for the values, on the stand-in."""

import gc

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

from inprocess import Layout
from inprocess.rank_assignment import (
    ActiveWorldSizeDivisibleBy,
    FillGaps,
    MaxActiveWorldSize,
    ShiftRanks,
)
from tests.gpu.rig import (
    AND_IN_SOAK,
    ON_STAND_IN,
    device,
    init,
    keep_busy,
    limit_memory,
    needs_gpu,
    put,
    stand_in,
    up,
)
from tests.harness import die, throw

pytestmark = needs_gpu
WITH_A_SPARE = {"size": 3, "rank_assignment": [FillGaps(), MaxActiveWorldSize(2)]}
# The stand-in's kernels write nothing, so replicas are alike only if outputs are fresh memory.
FRESH_MEMORY = {"PYTORCH_NO_CUDA_MEMORY_CACHING": 1} if ON_STAND_IN else None


class Assign(torch.optim.Optimizer):
    """Takes the gradient for the weight, by a copy, which the stand-in carries out too."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self, closure=None):
        for parameter in self.param_groups[0]["params"]:
            parameter.copy_(parameter.grad)


@pytest.mark.parametrize("snapshot", AND_IN_SOAK)
@pytest.mark.parametrize("fault", [throw, die])
def test_update_queued_behind_an_aborted_collective_is_never_kept(on_gpu, fault, snapshot):
    """Each step doubles the weight.

    The handler keeps the interrupt off, so only `commit` can refuse.
    """

    def train(me, call):
        dist.init_process_group("nccl", device_id=device(me))
        up(me, call)
        model = torch.nn.ParameterList([put(me, 1.0, 3.0)])
        optimizer = Assign(model.parameters())
        memory = call.remember(model=model, optimizer=optimizer, snapshot=snapshot)
        me.log("resumed", step=memory.step, weight=model[0].tolist())
        for step in range(memory.step, 6):
            step == 3 and me.strike(call, fault, victim=0)
            try:
                raise KeyError
            except KeyError:
                model[0].grad = model[0].detach().clone()
                dist.all_reduce(model[0].grad)
                optimizer.step()
                memory.commit()
        return model[0].tolist()

    job = on_gpu(train, env=FRESH_MEMORY, **WITH_A_SPARE)
    assert [(e["step"], e["weight"]) for e in job.events("resumed")[2:]] == [(3, [8, 24])] * 2
    assert [weight for weight in job.returned.values() if weight] == [[64, 192]] * 2


@pytest.mark.parametrize("snapshot", AND_IN_SOAK)
@pytest.mark.parametrize("wrap", [torch.nn.parallel.DistributedDataParallel, fully_shard])
@pytest.mark.parametrize("fault", [throw, die])
@pytest.mark.soak
def test_weights_are_those_of_a_fault_free_run(on_gpu, fault, wrap, snapshot):
    def weights(fault):
        def train(me, call):
            init(me)
            torch.manual_seed(0)
            layers = torch.nn.Linear(64, 64), torch.nn.BatchNorm1d(64), torch.nn.Dropout(0.3)
            model = wrap(torch.nn.Sequential(*layers, torch.nn.Linear(64, 1)).cuda())
            optimizer = torch.optim.AdamW(model.parameters(), fused=True)
            torch.manual_seed(1 + dist.get_rank())
            memory = call.remember(model=model, optimizer=optimizer, snapshot=snapshot)
            assert (call.iteration == 0) == (memory.step == 0)
            for step in range(memory.step, 8):
                optimizer.zero_grad()
                loss = model(torch.randn(16, 64, device="cuda")).square().mean()
                fault and step == 5 and me.strike(call, fault, victim=0)
                loss.backward()
                optimizer.step()
                memory.commit()
            whole = [getattr(p, "full_tensor", p.detach)() for p in model.parameters()]
            return [weight.double().sum().item() for weight in whole]

        return list(filter(None, on_gpu(train, env=FRESH_MEMORY, **WITH_A_SPARE).returned.values()))

    assert len(found := weights(fault)) == 2
    assert ON_STAND_IN or found == weights(None)


@pytest.mark.skipif(not ON_STAND_IN, reason="needs hardware that counts its calls: the stand-in")
@pytest.mark.parametrize("snapshot", AND_IN_SOAK)
def test_step_waits_for_no_whole_device_and_pins_little_more_than_it_holds(on_gpu, snapshot):
    def train(me, call):
        dist.init_process_group("nccl", device_id=device(me))
        model = torch.nn.ParameterList([torch.empty(9 << 18, device=device(me))])
        optimizer = Assign(model.parameters())
        memory = call.remember(model=model, optimizer=optimizer, snapshot=snapshot)
        before = stand_in().standin_device_syncs()
        for _ in range(5):
            model[0].grad = torch.empty_like(model[0])
            optimizer.step()
            memory.commit()
        return stand_in().standin_device_syncs() - before, stand_in().standin_pinned_bytes() >> 20

    syncs, pinned = on_gpu(train, size=2, env=FRESH_MEMORY).returned[0]
    assert syncs == 0
    assert 18 * snapshot <= pinned <= 1.1 * 18 * snapshot


@pytest.mark.skipif(not ON_STAND_IN, reason="needs hardware that counts its calls: the stand-in")
def test_checks_of_numerics_wait_for_no_whole_device(on_gpu):
    def train(me, call):
        init(me)
        model = torch.nn.ParameterList([put(me, 1.0, 3.0)])
        optimizer = Assign(model.parameters())
        memory = call.remember(model=model, optimizer=optimizer)
        before = stand_in().standin_device_syncs()
        for _ in range(3):
            optimizer.zero_grad()
            model[0].backward(put(me, 2.0, 4.0))
            optimizer.step()
            memory.commit()
        return call.iteration, stand_in().standin_device_syncs() - before

    job = on_gpu(train, size=2, env=FRESH_MEMORY, check_numerics=True, replica_check_interval=1)
    assert job.returned == {0: [0, 0], 1: [0, 0]}


class Counted(torch.nn.ParameterList):
    def __init__(self, me):
        super().__init__([put(me, 0.0)])
        self.register_buffer("count", put(me, 0.0))


@pytest.mark.parametrize("snapshot", AND_IN_SOAK)
def test_commit_returns_ahead_of_the_gpu_and_keeps_what_that_then_holds(on_gpu, snapshot):
    def train(me, call):
        init(me)
        up(me, call)
        optimizer = Assign((model := Counted(me)).parameters())
        memory = call.remember(model=model, optimizer=optimizer, snapshot=snapshot)
        if call.iteration:
            return memory.step, model[0].item(), model.count.item()
        values = put(me, 1.0, 2.0, 3.0, -1.0).split(1)
        for step in range(3):
            model[0].grad = values[step]
            optimizer.step()
            keep_busy(0.5 * (step == 2))
            model.count.copy_(values[step])
            memory.commit()
        me.log("committed", is_ahead=not torch.cuda.current_stream().query())
        model.count.copy_(values[3])
        me.await_event("committed", 2)
        return throw()

    job = on_gpu(train, size=2, env=FRESH_MEMORY)
    assert [event["is_ahead"] for event in job.events("committed")] == [True, True]
    assert job.returned == {0: [3, 3, 3], 1: [3, 3, 3]}


def test_commit_behind_a_collective_that_is_aborted_later_is_never_kept(on_gpu):
    def train(me, call):
        init(me)
        up(me, call)
        optimizer = Assign((model := Counted(me)).parameters())
        memory = call.remember(model=model, optimizer=optimizer, snapshot=True)
        me.log("resumed", step=memory.step, count=model.count.item())
        for step in range(memory.step, 4):
            model[0].grad = put(me, 1.0)
            optimizer.step()
            model.count.copy_(put(me, 1.0 + step))
            if (step, me.rank, call.iteration) == (2, 0, 0):
                memory.commit()
                me.await_event("committed", step=2)
                throw()
            dist.all_reduce(model.count)
            memory.commit()
            me.log("committed", step=step)

    job = on_gpu(train, size=2, env=FRESH_MEMORY)
    assert [(e["step"], e["count"]) for e in job.events("resumed")[2:]] == [(2, 4)] * 2


class Moments(Assign):
    """Holds two tensors for each parameter, as Adam does, and needs no others."""

    def step(self, closure=None):
        for parameter in self.param_groups[0]["params"]:
            for name in "ab":
                if name not in self.state[parameter]:
                    self.state[parameter][name] = torch.empty_like(parameter)
                self.state[parameter][name].copy_(parameter.grad)
        super().step()


@pytest.mark.parametrize(
    "mode",
    [
        "guarded",
        "sharded",
        *(pytest.param(m, marks=pytest.mark.soak) for m in ("kept", "snapshot")),
    ],
)
def test_restart_fits_in_a_gpu_that_training_fills_to_nine_tenths(on_gpu, mode):
    """Rank 0 is lost. In the sharded mode, the others then swap their halves of the model."""
    size, parts = 3 << 20, 1 + (mode == "sharded")

    def train(me, call):
        def build():
            return torch.nn.ParameterList([torch.empty(size, device=device(me))])

        gc.disable()  # It would free by chance what a cycle holds.
        torch.cuda.set_device(device(me))
        # Weights, gradients, two moments, and torch's block for small tensors.
        limit_memory(int((16 * size + (2 << 20)) / 0.9))
        init(me)
        up(me, call)
        model = call.keep("model", build) if mode == "kept" else build()
        optimizer, mine = Moments(model.parameters()), 1.0 + dist.get_rank() % parts
        with torch.no_grad():
            model[0].copy_(torch.zeros(size))
        memory = call.remember(
            model=model, optimizer=optimizer, snapshot=mode == "snapshot", layout=Layout(tp=parts)
        )
        held = [model[0], *optimizer.state.get(model[0], {}).values()]
        me.log("resumed", right=[tensor.detach()[-1].item() == mine for tensor in held])
        communicators = stand_in().standin_communicators() if ON_STAND_IN else 1
        model[0].grad = torch.full([size], mine).to(device(me))
        for _ in range(2):
            optimizer.step()
            memory.commit()
        torch.cuda.synchronize()
        me.strike(call, die, victim=0)
        up(me, call)
        return call.iteration, communicators

    policy = [ShiftRanks(), ActiveWorldSizeDivisibleBy(2), MaxActiveWorldSize(2)]
    job = on_gpu(train, size=3, rank_assignment=policy)
    assert job.returned == {1: [1, 1], 2: [1, 1]}
    assert [event["right"] for event in job.events("resumed")[2:]] == [[True] * 3] * 2
