"""What the contenders run: each workload builds a model, and gives a function for its loss."""

import itertools
import time

import torch
import torch.distributed as dist
from torch import nn

import inprocess


def readme():
    return nn.Linear(8, 1), lambda model: model(torch.randn(4, 8)).square().mean()


def compiled():
    def loss(model):
        text = torch.randint(96, (4, 32))
        return nn.functional.cross_entropy(model(text).flatten(0, 1), text.flatten())

    layer = nn.TransformerEncoderLayer(64, 2, 128, dropout=0, batch_first=True)
    return torch.compile(nn.Sequential(nn.Embedding(96, 64), layer, nn.Linear(64, 96))), loss


def train(workload, fault, me, call, faults=1, ready=lambda me: True):
    """Under DDP. Only ours restores any state: the peers begin again with new weights."""
    if not dist.is_initialized():
        dist.init_process_group("gloo")
    net, loss = workload()
    model = nn.parallel.DistributedDataParallel(net)
    optimizer = torch.optim.AdamW(model.parameters())
    ours = isinstance(call, inprocess.CallWrapper)
    memory = call.remember(model=model, optimizer=optimizer) if ours else None
    for step in itertools.count():
        optimizer.zero_grad()
        loss(model).backward()
        optimizer.step()
        if ours:
            memory.commit()
        if call.iteration == faults:
            me.log("up", iteration=faults)
            dist.barrier()
            return
        time.sleep(0.2)
        if me.rank == 1 and step > 5 and ready(me):
            if call.iteration == faults - 1:
                me.log("fault")
            fault()
