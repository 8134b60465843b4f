"""What the adapters for trainers share: their state in a `Memory`, and hooks on their methods."""

import copy
import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import nn

from inprocess._restart.current import current
from inprocess._torch import optimizers, tensors
from inprocess._torch.generators import GLOBAL
from inprocess.call import CallWrapper
from inprocess.exception import RestartAbort
from inprocess.memory import Memory

_OPTIONS = {
    name
    for name, parameter in inspect.signature(CallWrapper.remember).parameters.items()
    if parameter.kind is parameter.KEYWORD_ONLY
}


class _Part:
    """Some of a trainer's small state. Until it `is_live`, it holds what was loaded, or `None`."""

    keeps_position = True

    def __init__(self, read: Callable[[], Any], write: Callable[[Any], object]) -> None:
        self._read, self._write, self._loaded, self.is_live = read, write, None, False

    def state_dict(self) -> Any:
        return self._read() if self.is_live else self._loaded

    def load_state_dict(self, state: Any) -> None:
        self._loaded = state

    def apply(self) -> None:
        if self._loaded is not None:
            self._write(copy.deepcopy(self._loaded))


class TrainerState:
    """A trainer's objects, and the user's own `keywords` for `remember`.

    A run resumes inside an epoch, so the code that begins that epoch runs for a second time. It
    sees the restored state, and `resume` undoes what it does to that.
    """

    memory: Memory

    def __init__(self, keywords: Mapping[str, Any]) -> None:
        self.call, self._keywords = current(), dict(keywords)
        self._objects: dict[str, Any] = {}
        self._undo: list[Callable[[], object]] = []
        self.is_resuming = False

    def add(self, name: str, thing: Any) -> None:
        """Numbers the name if it is taken."""
        taken, unique = self._objects.keys() | self._keywords.keys(), name
        for number in range(2, len(taken) + 2):
            unique = f"{name}_{number}" if unique in taken else unique
        if not any(thing is given for given in self._keywords.values()):
            self._objects[unique] = thing

    def add_part(self, name: str, read: Callable[[], Any], write: Callable[[Any], object]) -> None:
        self.add(name, _Part(read, write))

    def add_modules_of(self, callback: object, model: nn.Module) -> None:
        """A callback may hold a model of its own, such as an average."""
        known = {id(p) for m in [model, *self._of_type(nn.Module)] for p in m.parameters()}
        for key, value in vars(callback).items():
            if isinstance(value, nn.Module) and {*map(id, value.parameters())} - known:
                self.add(f"{type(callback).__name__}.{key}", value)

    def remember(self, **defaults: Any) -> None:
        for optimizer in self._objects.values():
            if type(optimizer).__module__.startswith("deepspeed."):
                raise RestartAbort(
                    "A trainer on DeepSpeed cannot be remembered. Use its checkpoints."
                )
        self.memory = self.call.remember(**defaults | self._keywords, **self._objects)
        self.is_resuming = self.memory.step > 0
        if self.is_resuming:
            self._prepare_undo()
        for part in self._of_type(_Part):
            part.apply()
            part.is_live = not self.is_resuming

    def resume(self) -> None:
        """Puts the state back as it was restored. Call it once the data is in place."""
        for undo in self._undo:
            undo()
        for part in self._of_type(_Part):
            part.apply()
            part.is_live = True
        self._undo, self.is_resuming = [], False

    def _of_type(self, kind: Any) -> list[Any]:
        given = [value for name, value in self._keywords.items() if name not in _OPTIONS]
        return [thing for thing in [*self._objects.values(), *given] if isinstance(thing, kind)]

    def _prepare_undo(self) -> None:
        modules, every = self._of_type(nn.Module), self._of_type(torch.optim.Optimizer)
        weights = [parameter for module in modules for parameter in module.parameters()]
        self._undo = [functools.partial(_check_unwritten, weights, _versions(weights))]
        for buffer in (buffer for module in modules for buffer in module.buffers()):
            self._undo.append(functools.partial(_refill, buffer, buffer.to("cpu", copy=True)))
        for group in (g for o in filter(optimizers.is_optimizer, every) for g in o.param_groups):
            settings = {key: value for key, value in group.items() if key != "params"}
            self._undo.append(functools.partial(group.update, settings))
        for scheduler in self._of_type(torch.optim.lr_scheduler.LRScheduler):
            state = copy.deepcopy(scheduler.state_dict())
            self._undo.append(functools.partial(scheduler.load_state_dict, state))
        self._undo.append(functools.partial(GLOBAL.load_state_dict, GLOBAL.state_dict()))


def _versions(weights: Iterable[torch.Tensor]) -> list[int]:
    return [tensors.local(weight)._version for weight in weights]


def _check_unwritten(weights: list[torch.Tensor], versions: list[int]) -> None:
    if _versions(weights) != versions:
        raise RestartAbort(
            "The code that begins an epoch changed weights, and in the epoch that is resumed it "
            "has now done so twice. Change them at the end of an epoch instead."
        )


def _refill(buffer: torch.Tensor, values: torch.Tensor) -> None:
    if buffer.shape == values.shape and not buffer.cpu().equal(values):
        buffer.detach().copy_(values)


def hook(owner: Any, name: str, replacement: Callable[..., Any]) -> None:
    """Replaces a method of one object. The replacement gets the original first."""
    if not hasattr(owner, name):
        raise TypeError(
            f"remember() needs {type(owner).__name__}.{name}, which this version lacks. Install "
            "the one that docs/frameworks.md lists."
        )
    vars(owner)[name] = functools.partial(replacement, getattr(owner, name))
