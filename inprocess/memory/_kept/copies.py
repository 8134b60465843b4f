"""Notices the copies that an attempt makes of weights, from its first `keep` to its `remember`.

In a later attempt they would be copies of trained weights, as no reference model is meant to be.
"""

import contextlib
import inspect
import sys
import weakref
from collections.abc import Callable, Collection, Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from inprocess._os import introspection
from inprocess._torch import patch_table, tensors
from inprocess._torch.patches import Patches
from inprocess.memory._kept.build import held_by

_SAMPLE = 16


class Copies:
    """One attempt's, by `deepcopy` and through a `state_dict`."""

    def __init__(self) -> None:
        self.is_stopped = False
        self._patches: Patches | None = None
        self._made: list[tuple[int, Callable[[], object] | None]] = []
        """The `id` of each source, with its copy if that is known."""

    def watch(self) -> None:
        if not self._patches and not self.is_stopped:
            self._patches = patches = Patches()
            patches.add(
                patch_table.KEPT_COPIES, deepcopy=self._deepcopy, state_dict=self._state_dict
            )

    def stop(self) -> None:
        patches, self._patches, self.is_stopped = self._patches, None, True
        if patches:
            patches.undo()

    @contextlib.contextmanager
    def apart(self) -> Iterator[set[int]]:
        """Gives the sources of the block's copies once it has ended, and forgets those."""
        first, sources = len(self._made), set[int]()
        yield sources
        sources.update(source for source, _ in self._made[first:])
        del self._made[first:]

    def sources(self, harmless: Collection[int]) -> set[int]:
        """Of the copies that may be alive, but for those whose `id` is in `harmless`."""
        dead = id(None)
        made = ((source, copy and id(copy())) for source, copy in self._made)
        return {source for source, copy in made if copy != dead and copy not in harmless}

    def _deepcopy(self, copy: Any, parameter: Any, args: Any, kwargs: Any) -> Any:
        self._made.append((id(parameter), weakref.ref(made := copy(*args, **kwargs))))
        return made

    def _state_dict(self, read: Any, module: Any, args: Any, kwargs: Any) -> Any:
        self._made.append((id(module), None))
        return read(*args, **kwargs)


def find_copied(weights: list[Tensor], harmless: Collection[int]) -> set[int]:
    """The `id` of each weight of which the callers' variables hold a copy, however it was made.

    A copy is known by its shape and its first values, in any dtype and on any device.
    """
    if not (weights := [weight for weight in weights if _is_readable(weight)]):
        return set()
    frames = introspection.own_callers()
    users = [frame for frame in frames if not introspection.is_library(frame.f_code.co_filename)]
    shapes, own = {weight.shape for weight in weights}, {*map(_storage, weights)}
    others = [
        _sample(tensor)
        for frame in users
        for tensor in _tensors_of(frame)
        if id(tensor) not in harmless and tensor.shape in shapes and _storage(tensor) not in own
    ]
    telling = {sample for sample in others if len(set(sample[1])) > 1}  # Zeros are like any zeros.
    return {id(weight) for weight in weights if telling and _sample(weight) in telling}


def _tensors_of(frame: FrameType) -> Iterator[Tensor]:
    """Before Python 3.13, a frame keeps what was read from it, also after a `del`."""
    is_snapshot = sys.version_info < (3, 13) and frame.f_code.co_flags & inspect.CO_OPTIMIZED
    variables = introspection.snapshot(frame) if is_snapshot else frame.f_locals
    for name, value in list(variables.items()):
        yield from (found := list(filter(_is_readable, held_by(value))))
        if found and is_snapshot:
            del variables[name]


def _storage(tensor: Tensor) -> object:
    return tensors.allocation(tensors.local(tensor))


def _is_readable(thing: Any) -> bool:
    return tensors.is_dense(thing) and thing.is_floating_point() and not tensors.is_freed(thing)


def _sample(tensor: Tensor) -> tuple[object, tuple[float, ...]]:
    first = tensors.local(tensor).detach().flatten()[:_SAMPLE]
    return tensor.shape, tuple(first.to(torch.bfloat16).tolist())
