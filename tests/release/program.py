"""A program written against 0.1.0. Never adapt it to a later release: that is what it tests.

It trains until the step that its argument names, in the current folder, and stores there all that
0.1.0 can store. `stored/` is what 0.1.0 left after `inprocess run --nproc 3 program.py 6`, and
`stored/result-10.json` is from `program.py 10` in a copy of that.
"""

import json
import os
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

import inprocess
from inprocess import CallWrapper, Compose, Layout, State
from inprocess.rank_assignment import (
    FillGaps,
    MaxActiveWorldSize,
    RankAssignment,
    Roster,
)

STEPS = int(sys.argv[1])
events = []


class Reversed(RankAssignment):
    def keys(self, state):
        return (str(state.initial_rank),)

    def __call__(self, roster: Roster) -> Roster:
        active = sorted(roster.active, key=lambda who: roster.keys[who], reverse=True)
        return roster.seat(active)


class Announce(inprocess.initialize.Initialize):
    def __call__(self, state: State):
        events.append(["initialize", state.iteration, state.mode.name, state.active_world_size])
        return True


def load(name):
    return json.loads(Path(name).read_text()) if Path(name).exists() else None


def loader():
    samples = torch.arange(28, dtype=torch.float64).reshape(14, 2) / 28
    return inprocess.data.GlobalBatchLoader(samples, 4, seed=7)


@inprocess.Wrapper(
    initialize=Compose(Announce(), inprocess.initialize.RetryController(3, min_world_size=2)),
    abort=[inprocess.abort.AbortTorchDistributed(), lambda state: events.append(["abort"])],
    finalize=inprocess.finalize.ThreadedFinalize(timedelta(minutes=1), events.append, (["end"],)),
    health_check=inprocess.health_check.FaultCounter(max_rank_faults=1),
    rank_assignment=[FillGaps(), MaxActiveWorldSize(2), Reversed()],
    config=inprocess.FaultToleranceConfig.from_kwargs(soft_timeout="1m", unknown=1),
    rank_section_timeouts={"step": 45},
    journal_dir="journal",
    cycle_info_dir="cycles",
    rendezvous_file="rendezvous.json",
    node_name=f"node{os.environ['RANK']}",
)
def train(steps, call: CallWrapper, resume=True):
    dist.init_process_group("gloo")
    groups = call.stateless_groups(Layout(), backend="gloo")
    torch.manual_seed(0)
    model = torch.nn.Linear(2, 1, dtype=torch.float64)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 4)
    result = {"resume": resume}
    if limits := load("timeouts.json"):
        call.timeouts.load_state_dict(limits)
        result["timeouts"] = call.timeouts.state_dict()
    if position := load("position.json"):
        (other := loader()).load_state_dict(position)
        result["batches"] = [batch.tolist() for _ in other.epochs(3) for batch in other]
    memory = call.remember(
        model=model,
        optimizer=optimizer,
        scheduler=scheduler,
        loader=(data := loader()),
        checkpoint_dir="checkpoints",
        checkpoint_every=6,
    )
    events.append(["from", memory.step])
    while memory.step < steps:
        batch = next(iter(data))
        if (call.iteration, call.state.initial_rank, memory.step) == (0, 0, steps - 2):
            raise ArithmeticError("once")
        with call.section("step"):
            optimizer.zero_grad()
            ((model(batch) - 1).square().mean() * data.weight).backward()
            for parameter in model.parameters():
                dist.all_reduce(parameter.grad, group=groups.dp)
        optimizer.step()
        scheduler.step()
        memory.commit()
    with call.disable_hang_protection():
        (timeouts := call.timeouts).learn()
        timeouts.rank_section_timeouts, timeouts.rank_out_of_section_timeout = {"step": 50}, None
        timeouts.initial_rank_heartbeat_timeout = timeouts.rank_heartbeat_timeout = 55
    restart = call.last_restart
    result["restart"] = [restart.iteration, restart.cause, restart.culprits]
    result["weights"] = torch.cat([p.flatten() for p in model.parameters()]).tolist()
    result["events"] = events
    if call.state.initial_rank == 0:
        with call.atomic():
            Path("timeouts.json").write_text(json.dumps(call.timeouts.state_dict()))
            Path("position.json").write_text(json.dumps(data.state_dict()))
            Path(f"result-{steps}.json").write_text(json.dumps(result))


inprocess.register_reset(lambda before, after: events.append(["reset"]))
train(STEPS, False)
