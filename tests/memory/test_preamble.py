"""Code between `remember` and the loop, which runs again after each restore."""

import functools
import inspect
import runpy
import sched
import sys

import pytest
import torch
from torch import nn

from inprocess.exception import RestartAbort
from tests.harness import throw


def training(preamble, faults=()):
    def train(me, call):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        memory = call.remember(model=model, optimizer=optimizer, scheduler=scheduler)
        if memory.step:
            me.log("resumed")
        target = preamble(model, scheduler)
        for step in range(memory.step, 5):
            loss = (model(torch.randn(4, 2)) - target).square().mean()
            for _ in range(memory.step, step + 1):  # This read does not begin the loop.
                loss.backward()
            if step in faults[call.iteration : call.iteration + 1]:
                throw()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
            memory.commit()
        return [value.tolist() for value in model.state_dict().values()]

    return train


PREAMBLES = {
    "draws": lambda model, scheduler: torch.randn(4, 2),
    "seeds": lambda model, scheduler: torch.manual_seed(7).initial_seed(),
    "steps the scheduler": lambda model, scheduler: scheduler.step() or 1,
    "runs the model": lambda model, scheduler: model(torch.eye(2)).numel(),
}


@pytest.mark.parametrize("name", PREAMBLES)
def test_it_counts_once(run, name):
    job = run(training(PREAMBLES[name], faults=(0, 2, 2, 3)), 1)
    assert len(job.events("resumed")) == 3
    assert job.returned == run(training(PREAMBLES[name]), 1).returned != {}


@pytest.mark.parametrize("name", PREAMBLES)
def test_it_counts_once_where_the_loop_starts_from_a_variable(run, name):
    def train(faults, me, call):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        memory = call.remember(model=model, optimizer=optimizer, scheduler=scheduler)
        epoch, first = divmod(memory.step, 2)
        target = PREAMBLES[name](model, scheduler)
        if faults and call.iteration == 1:
            throw()
        while epoch < 3:
            for index in range(first, 2):
                assert sys.gettrace() is None
                (model(torch.randn(4, 2)) - target).square().mean().backward()
                if faults and (call.iteration, epoch, index) == (0, 1, 1):
                    throw()
                optimizer.step()
                optimizer.zero_grad()
                scheduler.step()
                memory.commit()
            epoch, first = epoch + 1, 0
        return call.iteration, [value.tolist() for value in model.state_dict().values()]

    faulty, clean = (run(functools.partial(train, on), 1).returned[0] for on in (True, False))
    assert (faulty[0], faulty[1]) == (2, clean[1])


def from_a_variable(memory, step):
    done = memory.step
    while done < 4:
        step()
        done += 1


def until_told(memory, step):
    while True:
        if step() == 4:
            break


def in_a_library(memory, step):
    """Its first loop of the user's is within a step, and so must not pass for the training loop."""
    clock = sched.scheduler()
    [clock.enterabs(index, 0, step) for index in range(4 - memory.step)]
    clock.run()


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.soak)])
@pytest.mark.parametrize("loop", [from_a_variable, until_told, in_a_library])
def test_it_counts_once_where_the_loop_commits_through_a_function(run, loop, compiled):
    def train(faults, me, call):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        memory, target = call.remember(model=model, optimizer=optimizer, scheduler=scheduler), 0
        forward = torch.compile(model, backend="eager", fullgraph=True) if compiled else model
        for _ in range(2 * (loop is not in_a_library)):
            target = target + torch.randn(4, 2)
            scheduler.step()

        def step():
            loss = forward(torch.randn(4, 2)).sum()
            for _ in range(2):
                (loss + (forward(torch.randn(4, 2)) - target).square().mean()).backward()
                if (call.iteration, memory.step) in faults:
                    throw()
                optimizer.step()
                optimizer.zero_grad()
                loss = 0
            scheduler.step()
            memory.commit()
            assert sys.gettrace() is None
            return memory.step

        loop(memory, step)
        return call.iteration, [value.tolist() for value in model.state_dict().values()]

    plans = [(0, 0), (1, 2), (2, 2), (3, 3)], []
    faulty, clean = (run(functools.partial(train, plan), 1).returned[0] for plan in plans)
    assert (faulty[0], faulty[1]) == (4, clean[1])


@pytest.mark.parametrize("loop", ["for _ in range(left): step()", "[*map(step, range(left))]"])
@pytest.mark.parametrize("has_source", [False, True])
def test_loop_within_a_step_is_not_taken_for_the_training_loop(run, tmp_path, loop, has_source):
    """As in DeepSpeed's engine, the update is in a loop, and the state is unreadable meanwhile."""
    (file := tmp_path / "loop.py").write_text(loop)

    class Engine:
        is_in_step = False

        def state_dict(self):
            if self.is_in_step:
                raise RestartAbort("read within a step")
            return {}

        def load_state_dict(self, state):
            pass

    def train(faults, me, call):
        torch.manual_seed(0)
        optimizer = torch.optim.SGD((model := nn.Linear(2, 1)).parameters(), lr=0.1)
        memory = call.remember(model=model, optimizer=optimizer, engine=Engine())

        def step(_=None):
            model(torch.randn(2)).sum().backward()
            Engine.is_in_step = True
            for _ in range(1):
                (call.iteration, memory.step) in faults and throw()
            Engine.is_in_step = False
            for _ in range(1):
                optimizer.step()
            optimizer.zero_grad()
            memory.commit()

        try:
            code = compile(loop, str(file) if has_source else "<string>", "exec")
            exec(code, {"step": step, "left": 4 - memory.step})
        finally:
            Engine.is_in_step = False
        return call.iteration, model.weight.tolist()

    faulty, clean = (run(functools.partial(train, plan), 1).returned[0] for plan in ([(0, 2)], []))
    assert (faulty[0], faulty[1]) == (1, clean[1])


def test_it_counts_once_in_a_script_that_is_installed(run, tmp_path):
    (file := tmp_path / "site-packages" / "script.py").parent.mkdir()
    file.write_text(inspect.getsource(training))
    installed = runpy.run_path(str(file), globals(), "script")["training"]
    faulty, clean = (run(installed(PREAMBLES["draws"], faults), 1) for faults in ((2,), ()))
    assert len(faulty.events("resumed")) == 1
    assert faulty.returned == clean.returned != {}


def test_writing_over_the_restored_weights_ends_the_job(run):
    job = run(training(lambda model, scheduler: model[0].bias.data.zero_().sum(), faults=(2,)), 1)
    assert "Move that code ahead of remember()" in job.raised[0]


def test_head_that_is_read_for_each_microbatch_begins_the_loop_once(run):
    def train(fails, me, call):
        torch.manual_seed(0)
        optimizer = torch.optim.SGD((model := nn.Linear(2, 1)).parameters(), lr=0.1)
        memory, taken = call.remember(model=model, optimizer=optimizer), 0
        while memory.step < 4:
            model(torch.randn(2)).sum().backward()
            if (taken := taken + 1) % 3 == 0:
                fails and (memory.step, call.iteration) == (2, 0) and throw()
                optimizer.step()
                optimizer.zero_grad()
                memory.commit()
        return model.weight.tolist()

    faulty, clean = (run(functools.partial(train, fails), 1).returned for fails in (True, False))
    assert faulty == clean != {}
