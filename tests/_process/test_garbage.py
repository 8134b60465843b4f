"""What the function imports is frozen, and nothing of its attempt with it."""

import gc
import importlib
import sys
import weakref

import pytest
import torch

from inprocess._os import introspection
from tests.harness import throw, wrapped


@pytest.fixture
def run_alone(jobs, tmp_path):
    """Runs `train(call, library)`, which has just imported enough modules to have them frozen."""
    for index in range(30):
        (tmp_path / f"library{index}.py").write_text("def function(): pass\nstate = None")

    def train_with_library(train, call):
        sys.path.insert(0, str(tmp_path))
        modules = [importlib.import_module(f"library{index}") for index in range(30)]
        return train(call, modules[0])

    def run(train):
        def main(me):
            gc.unfreeze()
            return wrapped(me, lambda me, call: train_with_library(train, call))

        return jobs.spawn(main, 1).wait().returned[0]

    return run


class Trainer:
    def __init__(self):
        self.model, self.cycle = torch.nn.Linear(1, 1), self


def test_imports_are_frozen_at_the_first_step_and_the_model_is_not(run_alone):
    models = []

    def train(call, library):
        if call.iteration:
            return models[0]() is None, id(library.function) in introspection.unfrozen()
        trainer = Trainer()
        models.append(weakref.ref(trainer.model))
        call.ping()
        if {id(library.function), id(trainer)} & introspection.unfrozen() != {id(trainer)}:
            return "the wrong one is frozen"
        return throw()

    assert run_alone(train) == [True, False]


def test_cycle_that_a_module_held_when_it_was_frozen_is_still_freed(run_alone):
    models = []

    def train(call, library):
        if call.iteration:
            return models[0]() is None, id(torch.nn.Linear) in introspection.unfrozen()
        library.state = Trainer()
        models.append(weakref.ref(library.state.model))
        call.ping()
        library.state = None
        return throw()

    assert run_alone(train) == [True, False]


def test_freezing_runs_no_code_of_the_objects(run_alone):
    class Touchy:
        def __getattribute__(self, name):
            raise RuntimeError(name)

    def train(call, library):
        library.state = held = [Touchy(), weakref.proxy(Touchy())]
        others = [Touchy(), weakref.proxy(Touchy())]
        call.ping()
        return [id(objects[0]) in introspection.unfrozen() for objects in (held, others)]

    assert run_alone(train) == [False, True]
