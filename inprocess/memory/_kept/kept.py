"""Serves `call.keep`: holds what was built, and drops what the next attempt must build again."""

import gc
import logging
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any

import attrs
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.utils.weak import WeakIdKeyDictionary

from inprocess._backends.stores import FOR_EVER, JobStore
from inprocess._interfaces.participant import Context, Participant
from inprocess._torch import tensors
from inprocess.memory._kept.build import Build, Place, held_by, read_by
from inprocess.memory._kept.copies import Copies, find_copied
from inprocess.memory._kept.rewind import AsBuilt, has_state
from inprocess.state import ReplicaGroup

_OF_AN_ATTEMPT = dist.ProcessGroup, dist.Store, DeviceMesh
_HOLDS_GROUP = "it holds a process group"

_log = logging.getLogger("inprocess")


@attrs.define(eq=False)
class _Item:
    """One kept object."""

    value: Any
    build: Build
    as_built: AsBuilt
    own: set[int] = attrs.Factory(set)
    """The `id` of all that has state in it, and that its `build` made."""
    needs: set[str] = attrs.Factory(set)
    """The kept objects that it cannot outlive: an optimizer needs its model."""
    flaw: str = ""
    """Why the next attempt must build it again."""
    is_new: bool = True
    """It has yet to be searched for among the function's variables."""


class Kept(Participant):
    """The kept objects of one wrapped call. Unless it `restarts`, there is no next attempt."""

    def __init__(self, restarts: bool) -> None:
        self._restarts, self._group = restarts, ReplicaGroup()
        self._items: dict[str, _Item] = {}
        self._given: dict[str, Any] = {}
        """What this attempt has asked for."""
        self._builds: list[Build] = []
        self._remembered = WeakIdKeyDictionary()
        """The weights that a restore will replace, whatever they hold."""
        self._copies = Copies()
        self._held = WeakIdKeyDictionary()
        """The tensors, modules and optimizers that the objects held when the last attempt ended."""

    def begin(self, context: Context) -> None:
        before, group = self._group, context.state.replica_group
        if before.role != group.role or (before != group and self._remembered):
            self._items, self._remembered = {}, WeakIdKeyDictionary()
        self._state, self._group, self._copies = context.state, group, Copies()

    def keep(self, name: str, build: Callable[[], Any], store: JobStore | None) -> Any:
        """`store` is `None` in a spare's warm-up."""
        self.note_rank_was_read()  # By a `build` that calls this, as far as can be told.
        if name in self._given:
            return self._given[name]
        if not self._restarts:
            return self._given.setdefault(name, build())
        self._copies.watch()
        if self._may_reuse(name, build, store):
            self._items[name].build.draw_again()
            return self._given.setdefault(name, self._items[name].value)
        if name in self._items:
            self._items[name].flaw = "it may depend on the rank, or on the other ranks"
            self._drop_flawed()
            gc.collect()
        return self._given.setdefault(name, self._build(name, build, alone=store is None))

    def note_rank_was_read(self) -> None:
        for build in self._builds:
            build.reads_rank = True

    def note_restoring(self) -> None:
        """`remember` has been called."""
        self._copies.stop()

    def note_given(self, weights: Iterable[Tensor]) -> None:
        """Of that call. A copy that it is not given must get the weights as they were built."""
        remembered = {id(weight): weight for weight in weights}
        given = remembered.keys()
        known = set(given).union(*(item.own for item in self._items.values()))
        sources = self._copies.sources(known)
        new = set[int]().union(*(item.own for item in self._items.values() if item.is_new))
        sources |= find_copied([remembered[key] for key in given & new], known)
        for item in self._items.values():
            item.is_new = False
            if not item.own.isdisjoint(sources) and not item.own.isdisjoint(given):
                item.flaw = "the function makes a copy of it that is not remembered"

    def note_remembered(self, weights: Iterable[Tensor], changed: Iterable[object]) -> None:
        """Of an attempt that has ended. The `changed` objects have hidden state."""
        self._remembered.update((weight, True) for weight in weights)
        keys = {id(thing) for thing in changed if not has_state(thing)}
        for item in self._items.values() if keys else ():
            if not keys.isdisjoint(map(id, held_by(item.value, lambda each: not has_state(each)))):
                item.flaw = "it is remembered, and has changed outside any state_dict"

    def awaits_restore(self, weight: Tensor) -> bool:
        return not self._copies.is_stopped and weight in self._remembered

    def holds(self, thing: object) -> bool:
        return thing in self._held

    def tensors(self) -> list[Tensor]:
        return [thing for thing in self._held if tensors.is_dense(thing)]

    def release(self, aborted: bool) -> None:
        self._copies.stop()
        self._given, self._held, held = {}, WeakIdKeyDictionary(), dict[str, list[Any]]()
        for name, item in self._items.items() if aborted else ():
            try:
                item.flaw = item.flaw or self._rewind(item, held.setdefault(name, []))
            except RuntimeError:  # The GPU has failed, which is for the health checks to report.
                item.flaw = "it cannot be read"
        self._drop_flawed()
        for thing in (thing for name in self._items for thing in held.get(name, ())):
            if issubclass(type(thing), Tensor | nn.Module | torch.optim.Optimizer):
                self._held[thing] = True

    def close(self) -> None:
        self._copies.stop()
        self._items, self._given = {}, {}

    def _may_reuse(self, name: str, build: Callable[[], Any], store: JobStore | None) -> bool:
        """A `build` that communicates must be called by all ranks or by none."""
        item = self._items.get(name)
        fits = bool(item and item.build.still_fits(build, self._place()))
        if not store or not self._state.iteration:
            return fits
        votes = store.signed(f"kept {name!r}")
        if not fits:
            votes.set("reuse", b"")
        elif votes.view.add("count", 1) == store.world_size:
            votes.set("reuse", b"yes")
        if fits and item and item.build.groups:
            votes.view.wait(["reuse"], timedelta(seconds=FOR_EVER))  # Until a restart.
            return bool(votes.get("reuse"))
        return fits

    def _build(self, name: str, function: Callable[[], Any], alone: bool) -> Any:
        inputs, build = read_by(function), Build(self._place(), alone)
        wirings = [(other, other.as_built.wiring()) for other in self._items.values()]
        self._builds.append(build)
        try:
            with self._copies.apart() as copied:
                value = build.run(function, inputs)
        finally:
            self._builds.pop()
        item = self._describe(value, build, {*map(id, inputs)})
        if any(other.as_built.wiring() != wiring for other, wiring in wirings):
            item.flaw = "its build() changes another kept object"
        elif build.groups - {None} or (build.groups and alone):
            item.flaw = "its build() communicates, and not with all ranks"
        for other in self._items.values():
            if not other.own.isdisjoint(copied):  # Its next copy must not be of trained weights.
                other.needs.add(name)
        self._items[name] = item
        return value

    def _describe(self, value: Any, build: Build, inputs: set[int]) -> _Item:
        """`inputs` has the `id` of all that `build` could read."""
        things = held_by(value)
        if _holds_group(things):
            return _Item(None, build, AsBuilt((), ()), flaw=_HOLDS_GROUP)
        if any(map(_is_lazy, things)):
            return _Item(None, build, AsBuilt((), ()), flaw="its parameters are yet to be made")
        others = set[int]().union(*(other.own for other in self._items.values()))
        keys = {id(thing) for thing in things if has_state(thing)}
        used = keys | inputs
        needs = {name for name, other in self._items.items() if not other.own.isdisjoint(used)}
        flaw = "it holds state that is not kept" if keys & (inputs - others) else ""
        as_built = AsBuilt(things, inputs | others)
        return _Item(value, build, as_built, keys - inputs - others, needs, flaw)

    def _rewind(self, item: _Item, held: list[Any]) -> str:
        if not item.as_built.rewind(self._remembered.__contains__):
            return "its weights were replaced, or have changed and are not remembered"
        held += held_by(item.value)
        return _HOLDS_GROUP if _holds_group(held) else ""

    def _drop_flawed(self) -> None:
        while flawed := {name: item.flaw for name, item in self._items.items() if item.flaw}:
            for name, flaw in flawed.items():
                _log.info("inprocess: keep(%r) will build again: %s.", name, flaw)
                del self._items[name]
            for item in self._items.values():
                if lost := item.needs & flawed.keys():
                    item.flaw = f"it goes with {min(lost)!r}"

    def _place(self) -> Place:
        return self._state.rank, self._state.active_world_size, self._group


def _holds_group(things: list[Any]) -> bool:
    return any(issubclass(type(thing), _OF_AN_ATTEMPT) for thing in things)


def _is_lazy(thing: object) -> bool:
    return issubclass(type(thing), nn.UninitializedParameter | nn.UninitializedBuffer)
