"""What `remember` accepts and refuses, and the parts of it that need no ranks."""

import collections
import random

import numpy
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import inprocess
from inprocess.exception import RestartAbort, RestartError
from inprocess.memory._capture import codec
from inprocess.memory._replication.replicator import backup_ranks
from tests.harness import throw
from tests.memory.training import Tally


def disabled(function):
    @inprocess.Wrapper(enabled=False)
    def train(call: inprocess.CallWrapper):
        return function(call)

    return train()


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        ({"model": None}, TypeError, r"remember\(model=...\) got a NoneType"),
        ({"every": 0}, ValueError, "every=0 is not a whole number"),
        ({"checkpoint_every": 1.5}, ValueError, "checkpoint_every=1.5 is not a whole number"),
        ({"snapshot": "yes"}, TypeError, "'snapshot' must be"),
        ({"layout": 2}, TypeError, "'layout' must be"),
        ({"checkpoint_dir": "s3://bucket"}, ValueError, "is not the path of a directory"),
        ({"checkpoint_dir": "/dev/null/x"}, RestartAbort, "every rank can write to"),
        ({"checkpoint_dir": "x", "layout": inprocess.Layout(tp=2)}, ValueError, "whole replicas"),
        (
            {"odd": Tally(a={"b": print})},
            RestartAbort,
            "odd.a.b holds a builtin_function",
        ),
        ({"model": nn.Linear(1, 1, device="meta")}, RestartAbort, "model.weight holds a sparse"),
    ],
)
def test_bad_arguments_are_named(arguments, error, text):
    with pytest.raises(error, match=text):
        disabled(lambda call: call.remember(**{"model": nn.Linear(1, 1)} | arguments))


def test_remember_needs_objects_and_is_called_once():
    with pytest.raises(TypeError, match="needs objects"):
        disabled(lambda call: call.remember())
    with pytest.raises(RestartError, match="twice in one attempt"):
        disabled(lambda call: [call.remember(tally=Tally()) for _ in range(2)])


@pytest.mark.parametrize(
    ("second", "text"),
    [
        (
            {"model": nn.Linear(2, 4)},
            r"model.(weight|bias) is float32\[4.*remembered as float32\[3",
        ),
        ({"model": nn.Linear(2, 3).double()}, r"model.\w+ is float64"),
        ({"model": nn.Linear(2, 3, bias=False)}, "model.bias is remembered, but was not given"),
        (
            {"model": nn.Linear(2, 3), "more": Tally()},
            "more was given, but is not remembered",
        ),
    ],
)
def test_objects_that_differ_from_the_remembered_are_named(tmp_path, second, text):
    disabled(lambda call: call.remember(model=nn.Linear(2, 3), checkpoint_dir=tmp_path).commit())
    with pytest.raises(RestartAbort, match=text):
        disabled(lambda call: call.remember(**second, checkpoint_dir=tmp_path))


def test_model_that_changes_between_attempts_ends_the_job(run):
    def train(me, call):
        call.remember(model=nn.Linear(2 + call.iteration, 3)).commit()
        throw()

    assert "model.weight is float32[3, 3], but is remembered as" in run(train, 1).raised[0]


def test_every_kind_of_generator_goes_on_where_it_was(run):
    def train(me, call):
        torch.manual_seed(call.iteration), random.seed(call.iteration)
        numpy.random.seed(call.iteration)
        a, b = torch.Generator().manual_seed(call.iteration), random.Random(call.iteration)
        c, d = numpy.random.default_rng(call.iteration), numpy.random.RandomState(call.iteration)
        memory = call.remember(a=a, b=b, c=c, d=d)
        for _ in range(2 - memory.step):
            drawn = [source.random() for source in (random, numpy.random, b, c, d)]
            drawn += [torch.rand(1, generator=generator).item() for generator in (a, None)]
            memory.step or memory.commit()
        me.log("drawn", values=drawn)
        call.iteration or throw()

    first, second = run(train, 1).events("drawn")
    assert first["values"] == second["values"]


def test_step_that_the_scaler_skips_is_committed_like_any_other(run):
    def train(me, call):
        model, scaler = nn.Linear(1, 1), torch.amp.GradScaler("cpu", init_scale=8)
        optimizer = torch.optim.SGD(model.parameters(), lr=1)
        memory = call.remember(model=model, optimizer=optimizer, scaler=scaler)
        if not memory.step:
            scaler.scale(model(torch.tensor([torch.inf]))).backward()
            scaler.step(optimizer)
            scaler.update()
            memory.commit()
            throw()
        return memory.step, scaler.get_scale()

    assert run(train, 1).returned == {0: [1, 4]}


@pytest.mark.parametrize(
    "value",
    [
        [None, True, 1, -(1 << 90), 0.5, float("inf"), "a", b"a", (1, [2]), {3}, frozenset()],
        {(1, 2): collections.Counter({5: 2}), 1: collections.OrderedDict(b=1, a=2)},
        collections.deque([1, 2], maxlen=2),
        (torch.Size([1, 2]), torch.bfloat16, numpy.float32(1.5), numpy.arange(6).reshape(2, 3).T),
        [torch.arange(6).reshape(2, 3).T, torch.tensor(True), torch.ones(0, 2, dtype=torch.half)],
        torch.tensor([1.5], dtype=torch.bfloat16),
    ],
)
def test_values_come_back_with_their_types(value):
    assert repr(codec.decode(codec.encode(value))) == repr(value)


@given(st.lists(st.sampled_from("abcd"), min_size=2, max_size=20))
def test_keeper_is_another_rank_and_on_another_host_where_there_is_one(hosts):
    chosen, counts = backup_ranks(hosts), collections.Counter(hosts)
    for rank, backup in enumerate(chosen):
        assert backup != rank
        assert hosts[backup] != hosts[rank] or len(counts) == 1
    if max(counts.values()) <= len(hosts) / 2:
        assert sorted(chosen) == list(range(len(hosts)))
