"""Torch's own ways to train, each against the weights of one plain process."""

import functools
import importlib

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

from inprocess.data import GlobalBatchLoader
from tests.stacks.course import (
    BATCH,
    DATA,
    SAVE_EVERY,
    assert_same,
    batches,
    build,
    flat,
    follow,
    isolated,
    loss_of,
    optimizer_for,
    weights_in_one_process,
)

OUTSIDE = {}


def ddp(course, model=None, loader=None, wrap=lambda model: model):
    dist.init_process_group("gloo")
    model, loader = model or build(), loader or GlobalBatchLoader(DATA, BATCH)
    parts = {"model": model, "optimizer": (optimizer := optimizer_for(model)), "loader": loader}
    for name, state in (course.load() or {}).items():
        parts[name].load_state_dict(state)
    replica = wrap(DistributedDataParallel(model))
    for step, batch in batches(loader):
        course.step(step)
        (loss_of(replica(batch)) * loader.weight).backward()
        optimizer.step()
        optimizer.zero_grad()
        course.save(step, {name: part.state_dict() for name, part in parts.items()})
    return flat(model.parameters())


def ddp_with_the_model_outside(course):
    return ddp(course, model=OUTSIDE["model"])


def persistent_workers(course):
    return ddp(course, loader=OUTSIDE["loader"])


def compiled(course):
    return ddp(course, wrap=functools.partial(torch.compile, backend="aot_eager"))


def inductor(course):
    return ddp(course, wrap=torch.compile)


def resharding(course, model, loader, forward, mode=None):
    """Saves with `torch.distributed.checkpoint`, and resumes from the newest whole save."""
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint import state_dict
    from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType
    from torch.distributed.tensor import DTensor

    def state():
        weights, moments = state_dict.get_state_dict(model, optimizer, options=by_name)
        return {"model": weights, "optimizer": moments, "loader": loader.state_dict()}

    by_name = state_dict.StateDictOptions(flatten_optimizer_state_dict=True)
    optimizer, saving = optimizer_for(model), None
    if whole := sorted(course.folder.glob("step*/.metadata")):
        dcp.load(saved := state(), checkpoint_id=whole[-1].parent)
        parts = {"model_state_dict": saved["model"], "optim_state_dict": saved["optimizer"]}
        state_dict.set_state_dict(model, optimizer, **parts, options=by_name)
        loader.load_state_dict(saved["loader"])
    group = dist.new_group() if mode else None
    for step, batch in batches(loader):
        course.step(step)
        optimizer.zero_grad()
        forward(batch)
        optimizer.step()
        folder = course.folder / f"step{step:02}"
        if mode:  # Every step, so that one is in flight at each fault.
            saving and saving.result()
            options = {
                "process_group": group,
                "async_checkpointer_type": AsyncCheckpointerType(mode),
            }
            saving = dcp.async_save(state(), checkpoint_id=folder, **options)
        elif (step + 1) % SAVE_EVERY == 0:
            dcp.save(state(), checkpoint_id=folder)
    saving and saving.result()
    return flat(p.full_tensor() if isinstance(p, DTensor) else p for p in model.parameters())


def mesh():
    dist.init_process_group("gloo")
    return init_device_mesh("cpu", (dist.get_world_size(),))


def fsdp2(course, mode=None):
    from torch.distributed.fsdp import fully_shard

    model, loader, devices = build(), GlobalBatchLoader(DATA, BATCH), mesh()
    for part in (*model, model):
        fully_shard(part, mesh=devices)
    return resharding(course, model, loader, lambda batch: loss_of(model(batch)).backward(), mode)


def async_save_in_a_thread(course):
    return fsdp2(course, "thread")


def async_save_in_a_process(course):
    return fsdp2(course, "process")


def tensor_parallel(course, wrap=lambda model: model):
    from torch.distributed.tensor import parallel

    model, loader = build(), GlobalBatchLoader(DATA, BATCH, rank=0, num_replicas=1)
    plan = {"*.0": parallel.ColwiseParallel(), "*.2": parallel.RowwiseParallel()}
    forward = wrap(parallel.parallelize_module(model, mesh(), plan))
    return resharding(course, model, loader, lambda batch: loss_of(forward(batch)).backward())


def compiled_tensor_parallel(course):
    return tensor_parallel(course, functools.partial(torch.compile, backend="aot_eager"))


def pipeline(course):
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    dist.init_process_group("gloo")
    rank, size, model = dist.get_rank(), dist.get_world_size(), build()
    for index in range(len(model)):
        if min(index, size - 1) != rank:
            model[index] = torch.nn.Identity()
    stage = PipelineStage(model, rank, size, torch.device("cpu"))
    schedule = ScheduleGPipe(stage, 3, loss_fn=lambda output, _: loss_of(output))

    def forward(batch):
        schedule.step(batch) if rank == 0 else schedule.step(target=batch)

    loader, parts = GlobalBatchLoader(DATA, BATCH, rank=0, num_replicas=1), [None] * size
    dist.all_gather_object(parts, resharding(course, model, loader, forward))
    return [weight for part in parts for weight in part]


USUAL = [ddp_with_the_model_outside, compiled, tensor_parallel, pipeline, async_save_in_a_thread]
SLOW = [ddp, persistent_workers, fsdp2, async_save_in_a_process, compiled_tensor_parallel, inductor]


def cases():
    for stack in USUAL + SLOW:
        for way in ("all", "same", "spare", "smaller", "twenty"):
            usual = (stack in USUAL and way == "all") or (stack, way) == (ddp, "twenty")
            yield pytest.param(stack, way, marks=() if usual else pytest.mark.soak)


@pytest.mark.parametrize(("stack", "way"), list(cases()))
@isolated
def test_weights_are_those_of_a_run_without_faults(jobs, stack, way):
    for name in ("checkpoint.state_dict", "fsdp", "pipelining", "tensor.parallel"):
        importlib.import_module(f"torch.distributed.{name}")
    torch.set_num_threads(1)
    expected = weights_in_one_process()
    OUTSIDE["model"] = build()
    OUTSIDE["loader"] = GlobalBatchLoader(DATA, BATCH, num_workers=1, persistent_workers=True)
    assert_same(follow(jobs, stack, way, soft_timeout=200, hard_timeout=300), expected)
