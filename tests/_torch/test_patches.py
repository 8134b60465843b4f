"""Hooks on other libraries' functions."""

import pytest

from inprocess._torch.patches import Patches


@pytest.fixture
def owner():
    base = type("Base", (), {"inherited": lambda self: "theirs"})
    return type("Owner", (base,), {"own": lambda self: "theirs"})


def ours(wrapped, instance, args, kwargs):
    return f"ours, {wrapped(*args, **kwargs)}"


def test_inherited_function_is_hooked_and_a_missing_one_reported(owner):
    patches = Patches(lambda module, error: failed.append(str(error)))
    failed = []
    patches.add(owner, "inherited", ours)
    patches.add(owner, "renamed", ours)
    assert (owner().inherited(), failed) == ("ours, theirs", ["renamed"])
    patches.undo()
    assert "inherited" not in vars(owner)


def test_patch_laid_over_ours_stays_and_ours_does_nothing(owner):
    (patches := Patches(pytest.fail)).add(owner, "own", ours)
    below = owner.own
    owner.own = lambda self: f"later, {below(self)}"
    patches.undo()
    assert owner().own() == "later, theirs"
