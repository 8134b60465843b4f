"""Compares what an object holds after a restore with what it was given."""

from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from inprocess._torch import tensors
from inprocess.memory._capture import codec


def is_same(held: Any, given: Any) -> bool:
    """To the bit, but on whichever device."""
    if isinstance(given, torch.Tensor):
        return isinstance(held, torch.Tensor) and _is_same_tensor(held, given)
    if isinstance(given, dict):
        same_keys = isinstance(held, dict) and held.keys() == given.keys()
        return same_keys and all(is_same(held[key], given[key]) for key in given)
    if isinstance(given, list | tuple):
        same_length = isinstance(held, list | tuple) and len(held) == len(given)
        return same_length and all(map(is_same, held, given))
    if isinstance(given, set | frozenset):
        return bool(held == given)
    try:
        return codec.encode(held) == codec.encode(given)
    except TypeError:
        return False


def has_floats(value: Any) -> bool:
    """Whether it holds a tensor of floating-point numbers, as learned state does."""
    return any(isinstance(v, torch.Tensor) and v.is_floating_point() for v in tree_leaves(value))


def _is_same_tensor(held: torch.Tensor, given: torch.Tensor) -> bool:
    held, given = tensors.local(held), tensors.local(given)
    if (held.shape, held.dtype) != (given.shape, given.dtype):
        return False
    if tensors.identity(held) == tensors.identity(given):
        return True
    return not tensors.words(held).ne(tensors.words(given.to(held.device))).any()
