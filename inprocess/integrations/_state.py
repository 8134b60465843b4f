"""What the adapters for trainers share: their state in a `Memory`, and hooks on their methods."""

import copy
import functools
import inspect
import json
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from inprocess._os import host
from inprocess._restart.registry import current
from inprocess._torch import optimizers, tensors
from inprocess._torch.generators import GLOBAL
from inprocess.call import CallWrapper
from inprocess.exception import RestartAbort
from inprocess.memory import Memory
from inprocess.memory._capture.modules import has_flat_shards

_MOST = 16


class Notes:
    """Texts by topic, which last as long as any process of the job does.

    Every active rank must make it, since that merges what they know.
    """

    def __init__(self, call: CallWrapper, name: str) -> None:
        self._store, self._own = call._context.store, call._context.memory.notes(name)
        if call.iteration:
            self._own.update(json.loads(self._store.reduce(json.dumps(self._own), _merge)))

    def get(self, topic: str) -> str | None:
        return next(iter(self.every(topic)), None)

    def every(self, topic: str) -> list[str]:
        return self._own.get(topic, [])

    def add(self, topic: str, text: str) -> None:
        self._own[topic] = [*self.every(topic), text][-_MOST:]

    def pin(self, topic: str, value: Any) -> Any:
        """The `value` that rank 0 had when the ranks first came here. All must call it."""
        if (text := self.get(topic)) is None:
            self.add(topic, text := self._store.reduce(json.dumps(value), lambda every: every[0]))
        return json.loads(text)


def _merge(texts: list[str]) -> str:
    merged: dict[str, dict[str, None]] = {}
    for notes in map(json.loads, texts):
        for topic, entries in notes.items():
            merged.setdefault(topic, {}).update(dict.fromkeys(entries))
    return json.dumps({topic: list(entries) for topic, entries in merged.items()})


if TYPE_CHECKING:
    from inprocess.integrations._attaching import Guest

_OPTIONS = {
    name
    for name, parameter in inspect.signature(CallWrapper.remember).parameters.items()
    if parameter.kind is parameter.KEYWORD_ONLY
}


class _Part:
    """Some of a trainer's small state. Until it `is_live`, it holds what was loaded, or `None`."""

    keeps_position = True

    def __init__(
        self, read: Callable[[], Any], write: Callable[[Any], object], varies: bool
    ) -> None:
        """One that `varies` holds clocks, paths or unused generators, which no two runs share."""
        self.varies = varies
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

    def __init__(
        self, keywords: Mapping[str, Any], hooks: "Hooks", guest: "Guest | None" = None
    ) -> None:
        self._hooks, self._guest, self._has_others = hooks, guest, False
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

    def add_part(
        self,
        name: str,
        read: Callable[[], Any],
        write: Callable[[Any], object],
        varies: bool = False,
    ) -> None:
        self.add(name, _Part(read, write, varies))

    def add_modules_of(self, callback: object, model: nn.Module) -> None:
        """A callback may hold a model of its own, such as an average."""
        known = {id(p) for m in [model, *self._of_type(nn.Module)] for p in m.parameters()}
        for key, value in vars(callback).items():
            if isinstance(value, nn.Module) and {*map(id, value.parameters())} - known:
                self.add(f"{type(callback).__name__}.{key}", value)
                self._has_others = True  # It may write them at any time.

    def remember(self, snapshot: bool = False, undoes: bool = True) -> bool:
        """Returns false if a guest is refused, and has removed its hooks."""
        keywords: dict[str, Any] = {"snapshot": snapshot or self._has_others}
        keywords |= self._keywords | self._objects
        if not self._guest:
            self.memory = self.call.remember(**keywords)
        elif not self._attach(self._guest, keywords):
            self._hooks.remove()
            return False
        self.is_resuming = self.memory.step > 0 and undoes
        if self.is_resuming:
            self._prepare_undo()
        for part in self._of_type(_Part):
            part.apply()
            part.is_live = not self.is_resuming
        return True

    def ping(self) -> None:
        """After one ping only pings count as progress, of which a guest's script knows nothing."""
        if not self._guest:
            self.call.ping()

    def retire(self) -> None:
        """Comes when training has ended, and before the framework writes to the weights."""
        if hasattr(self, "memory") and not self.is_resuming:
            self.call._context.memory.retire()

    def _attach(self, guest: "Guest", keywords: dict[str, Any]) -> bool:
        """If nothing can have been loaded, a trainer that is refused goes on as it is."""
        keeper, store = self.call._context.memory, self.call._context.store
        if not guest.is_free:
            return False
        if not guest.notes.get("attached"):
            size = _size_of_copies(self._of_type(nn.Module), keywords["snapshot"])
            if store.reduce("" if host.has_memory_for(size) else "full", max):
                guest.refuse(f"the host's memory would not hold {size >> 20} MiB for each rank")
                return False
        keeper.on_refusal = guest.refuse
        try:
            self.memory = self.call.remember(**keywords)
        except (RestartAbort, TypeError, ValueError) as error:
            keeper.on_refusal = None
            if not self.call.iteration and not self.call._context.config.checkpoint_dir:
                guest.refuse(error)
                return False
            if isinstance(error, RestartAbort):
                raise
            raise RestartAbort(str(error)) from None
        guest.attached()
        return True

    def resume(self) -> None:
        """Puts the state back as it was restored. Call it once the data is in place."""
        for undo in self._undo:
            undo()
        for part in self._of_type(_Part):
            part.apply()
            part.is_live = True
        self.call._context.memory.objects().load_hidden()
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


def _size_of_copies(modules: list[nn.Module], snapshot: bool) -> int:
    """What a rank would keep in host memory, if each learned value has three more of 4 bytes."""
    weights = {id(p): p for module in modules for p in module.parameters()}.values()
    blocks = [(tensors.block(getattr(p, "ds_tensor", p)), p.requires_grad) for p in weights]
    size = sum(block.nbytes + 12 * block.numel() * learns for block, learns in blocks)
    has_engine = any(type(module).__module__.startswith("deepspeed.") for module in modules)
    has_shards = any(map(tensors.is_distributed, weights)) or any(map(has_flat_shards, modules))
    return size * (4 if has_engine or has_shards else 2 * snapshot)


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


class Hooks:
    """Replaces methods of single objects, until `remove`."""

    def __init__(self) -> None:
        self._undo: list[Callable[[], object]] = []

    def add(self, owner: Any, name: str, replacement: Callable[..., Any]) -> None:
        """The replacement gets the original first."""
        if not hasattr(owner, name):
            raise TypeError(
                f"remember() needs {type(owner).__name__}.{name}, which this version lacks. "
                "Install the one that docs/support.md lists."
            )
        fields = vars(owner)
        own = {name: fields[name]} if name in fields else {}
        self._undo += [
            functools.partial(fields.update, own),
            functools.partial(fields.pop, name, 0),
        ]
        fields[name] = functools.partial(replacement, getattr(owner, name))

    def nested(self) -> "Hooks":
        """Hooks that can be removed by themselves, and are with these."""
        self._undo.append((inner := Hooks()).remove)
        return inner

    def remove(self) -> None:
        while self._undo:
            self._undo.pop()()
