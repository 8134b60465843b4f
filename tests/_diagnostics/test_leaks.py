"""What the wrapper says of groups and modules that outlive their attempt."""

import collections
import copyreg
import ctypes
import functools
import gc
import importlib
import linecache
import logging
import re
import threading
import types
import weakref

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import inprocess
from inprocess._diagnostics import holders
from tests.harness import throw, wrapped

HELD = {}


@pytest.fixture(autouse=True)
def dynamo():
    """DDP imports it, which would take each rank seconds."""
    importlib.import_module("torch._dynamo")


def leaking(keep):
    def train(me, call):
        me.up(call)
        replica = DistributedDataParallel(torch.nn.Linear(2, 2))
        keep(replica)
        me.strike(call, throw, iteration=min(call.iteration, 2))
        dist.barrier()

    return train


def warnings(job):
    assert job.completed([0, 1], restarts=3)
    return [line for line in job.output(0).splitlines() if "after the restart" in line]


@pytest.mark.parametrize(
    ("pick", "name"),
    [
        (lambda replica: replica, "DistributedDataParallel"),
        (lambda replica: replica.module, "Linear"),
        (lambda replica: replica.process_group, "ProcessGroup"),
    ],
)
def test_leak_is_reported_once_with_its_holder(run, pick, name):
    job = run(leaking(lambda replica: HELD.update({len(HELD): pick(replica)})), size=2)
    (line,) = warnings(job)
    assert f"a {name} is still referenced by the global `HELD` in test_leaks.py" in line
    assert line.endswith("To free it, run `HELD.clear()` when an attempt ends.")


class Slotted:
    __slots__ = "models"


class Registry:
    best = None


@functools.cache
def describe(model):
    return "a model"


def note(model, seen=collections.deque()):  # noqa: B006
    seen.append(model)


SETTINGS = types.SimpleNamespace(run=Slotted())
model = trainer = None
LINES = {
    "model = None": lambda held: globals().update(model=held),
    "trainer = None": lambda held: globals().update(trainer=types.SimpleNamespace(model=held)),
    "Registry.best = None": lambda held: setattr(Registry, "best", held),
    "SETTINGS.run.models.clear()": lambda held: setattr(SETTINGS.run, "models", [held]),
    "describe.cache_clear()": lambda held: describe(held),
    "note.__defaults__[0].clear()": lambda held: note(held),
    "linecache.cache.clear()": lambda held: linecache.cache.update(held=(held,)),
}


def test_the_line_that_a_warning_names_frees_the_leak(jobs):
    def main(me):
        ways, made = list(LINES.values()), weakref.WeakSet()

        def train(me, call):
            if call.iteration:
                output = (me.folder / "0.out").read_text()
                line = re.findall("run `(.*)` when an attempt ends", output)[-1]
                before = len(made)
                exec(line, globals())
                gc.collect()
                me.log("freed", line=line, counts=[before, len(made)])
            for keep in ways[call.iteration :]:
                made.add(held := type(f"Model{call.iteration}", (torch.nn.Linear,), {})(2, 2))
                keep(held)
                throw()

        wrapped(me, train, max_no_progress_cycles=0)

    job = jobs.spawn(main, size=1).wait()
    assert [(e["line"], e["counts"]) for e in job.events("freed")] == [(x, [1, 0]) for x in LINES]


def test_what_the_user_cannot_change_is_no_warning(run):
    ways = [
        lambda held: copyreg._extension_registry.update(held=held),
        lambda held: ctypes.pythonapi.Py_IncRef(ctypes.py_object(held)),
        lambda held: copyreg.pickle(Slotted, lambda *args: held),
        lambda held: threading.Timer(60, print, [held]).start(),
    ]

    def train(me, call):
        logging.basicConfig(format="%(levelname)s %(message)s")
        for keep in ways[call.iteration :]:
            keep(type(f"Model{call.iteration}", (torch.nn.Linear,), {})(2, 2))
            throw()

    job = run(train, size=1, max_no_progress_cycles=0, log_level="DEBUG")
    private, native, hook, thread = re.findall("^[A-Z]+ .*after the restart.*", job.output(), re.M)
    assert re.fullmatch("DEBUG .* by the global `copyreg._extension_registry`.", private)
    assert re.fullmatch(r"DEBUG .* from C or C\+\+.", native)
    assert re.match(r"WARNING .* remove the callback `<lambda>` \(test_leaks.py, line", hook)
    assert re.match("WARNING .* To free it, end the thread 'Thread-", thread)


def test_callers_variable_is_named(jobs):
    def main(me):
        models = []
        wrapped(me, leaking(models.append))

    (line,) = warnings(jobs.spawn(main, size=2).wait())
    assert "by the variable `models` of main() in test_leaks.py" in line


@pytest.mark.parametrize("case", ["tensors", "built outside", "freed by a reset"])
def test_no_search_is_made_without_a_leak(jobs, monkeypatch, case):
    monkeypatch.setattr(holders, "find", None)

    def main(me):
        HELD["outside"] = torch.nn.Linear(2, 2)
        if case == "freed by a reset":
            inprocess.register_reset(lambda before, after: HELD.clear())
        pick = {"tensors": lambda m: list(m.parameters()), "built outside": lambda m: None}
        wrapped(me, leaking(lambda replica: HELD.update(x=pick.get(case, lambda m: m)(replica))))

    assert warnings(jobs.spawn(main, size=2).wait()) == []
