"""The table of patches, and what happens when one does not fit."""

import sys
import types

import pytest
import torch

from inprocess._torch import patch_table, patches
from inprocess._torch.patch_table import Patch
from inprocess.exception import InternalError, RestartAbort
from tests.harness import die, usual


@pytest.fixture
def library(monkeypatch):
    base = type("Base", (), {"inherited": lambda self, *args: "theirs"})
    module = types.ModuleType("library")
    module.Owner = type("Owner", (base,), {"own": lambda self: "theirs", "native": len})
    monkeypatch.setitem(sys.modules, "library", module)
    monkeypatch.setattr(patch_table, "PATCHES", [])
    monkeypatch.setattr(patches, "misfits", {})
    return module


@pytest.fixture
def applied():
    yield (made := patches.Patches())
    made in patches._open and made.undo()


def entry(target, need="nothing"):
    return Patch("does good", "harm follows", need, hook=target)


def ours(wrapped, instance, args, kwargs):
    return f"ours, {wrapped(*args, **kwargs)}"


def test_inherited_function_is_hooked_until_the_undo(library, applied):
    applied.add(entry("library:Owner.inherited"), hook=ours)
    assert library.Owner().inherited() == "ours, theirs"
    applied.undo()
    assert "inherited" not in vars(library.Owner)


def test_closure_is_hooked_for_those_who_have_imported_it(library, applied):
    imported = library.function = (lambda inner: lambda: inner())(lambda: "theirs")
    applied.add(entry("library:function.<inner>"), hook=ours)
    assert imported() == "ours, theirs" and library.function is imported
    applied.undo()
    assert type(imported.__closure__[0].cell_contents) is types.FunctionType
    assert imported() == "theirs"


def test_patch_laid_over_ours_stays_and_ours_does_nothing(library, applied):
    applied.add(entry("library:Owner.own"), hook=ours)
    below = library.Owner.own
    library.Owner.own = lambda self: f"later, {below(self)}"
    applied.undo()
    assert library.Owner().own() == "later, theirs"


@pytest.mark.parametrize("target", ["library:Owner.renamed", "torch.moved_away:function"])
def test_missing_target_is_reported_once_with_what_is_lost(library, applied, caplog, target):
    for patch in [entry(target)] * 2:
        applied.add(patch, hook=ours)
    (line,) = caplog.messages
    assert "the patch by which inprocess does good" in line and line.endswith("harm follows.")
    with pytest.raises(RestartAbort, match="does not fit"):
        applied.add(entry(target, "feature"), hook=ours)
    assert "does not fit" in patches.check(entry(target), bool)


def test_hook_that_misreads_its_arguments_does_not_pass_for_the_users_error(library, applied):
    def unpack(wrapped, instance, args, kwargs):
        _, _ = args
        return wrapped(*args)

    def refuse(wrapped, instance, args, kwargs):
        raise ValueError("on purpose")

    def hook(function):
        return types.FunctionType(function.__code__, {"__name__": "inprocess.some"})

    applied.add(entry("library:Owner.inherited"), hook=hook(unpack))
    applied.add(entry("library:Owner.own"), hook=hook(refuse))
    applied.add(entry("library:Owner.native"), hook=hook(ours))
    with pytest.raises(InternalError, match="does not fit the patch"):
        library.Owner().inherited(1)
    with pytest.raises(ValueError, match="on purpose"):
        library.Owner().own()
    with pytest.raises(TypeError, match="has no len"):
        library.Owner.native(5)


def test_every_patch_fits_the_libraries_that_are_installed(jobs):
    def main(me):
        absent = "torchtitan", "pytorch_lightning", "lightning_fabric"
        return [patches.check(p, lambda name: name not in absent) for p in patch_table.PATCHES]

    assert jobs.spawn(main, 1).wait().returned == {0: [""] * len(patch_table.PATCHES)}


def test_process_that_lacks_a_vital_patch_takes_no_other_rank(run, monkeypatch):
    monkeypatch.delattr(torch.cuda.CUDAGraph, "capture_begin")
    monkeypatch.delattr(torch._C._CUDAGraph, "capture_begin", raising=False)
    job = run(usual(die, victim=1))
    assert job.output(1).count("frees the CUDA graphs") == 1
    assert "would give wrong results as rank" in job.raised[2]
