"""Takes the state out of the user's objects, and puts it back."""

import collections
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from inprocess._torch import tensors
from inprocess.exception import RestartAbort
from inprocess.memory._capture import codec, generators
from inprocess.memory._capture.records import (
    Entry,
    Family,
    Generation,
    LocalState,
    Metadata,
    Path,
    Share,
    dotted,
)
from inprocess.memory._capture.snapshot import Snapshot

GLOBAL_GENERATORS = "(random)"
_BRANCHES = (dict, collections.OrderedDict)
_KEYS = frozenset({str, int})


class Leaves(NamedTuple):
    """The values in the objects' state, by path."""

    weights: dict[Path, Tensor]
    others: dict[Path, Any]


class Objects:
    """The objects that were given to `remember`, and the global generators."""

    def __init__(self, given: Mapping[str, Any], rank: int) -> None:
        self.given = given
        self._all = {name: _stateful(name, thing) for name, thing in given.items()}
        self._all[GLOBAL_GENERATORS] = generators.GLOBAL
        self.modules: dict[Any, torch.nn.Module] = self._of_type(torch.nn.Module)
        self.generators = set(self._of_type(generators.Generator))
        self.optimizers: dict[Any, Any] = self._of_type(torch.optim.Optimizer)
        self.shardings, self._rank = tensors.Shardings(), rank
        self._places: object = None
        self._listed: dict[Path, Entry] = {}
        self._blocks: dict[Path, Tensor] = {}

    def leaves(self, skip: Collection[object] = ()) -> Leaves:
        found = Leaves({}, {})
        for name, thing in self._all.items():
            if name in skip:
                continue
            if name in self.modules:
                _sort((name,), thing.state_dict(keep_vars=True), {torch.nn.Parameter}, found)
            else:
                large = tensors.PLAIN if name in self.optimizers else ()
                _sort((name,), thing.state_dict(), large, found)
        return found

    def capture(self, generation: Generation) -> Snapshot:
        """The weights are not copied, and are described anew only if they are other tensors."""
        weights, others = self.leaves()
        watched, parts = list(weights.values()), generation.parts
        try:
            places = list(weights), tensors.addresses(watched), parts
        except RuntimeError:  # `_entry` will name the key.
            places = None
        if not places or places != self._places:
            self._listed = {path: self._entry(path, t, parts) for path, t in weights.items()}
            self._blocks = {path: tensors.local(weight) for path, weight in weights.items()}
            self._places = places
        metadata = Metadata(generation, self._rank, encode(others), entries=self._listed)
        return Snapshot(metadata, dict(self._blocks), None, watched, tensors.versions(watched))

    def template(self, path: Path, fresh: Leaves) -> Tensor | None:
        """The tensor that tells how the weight at `path` is laid out now."""
        if path in fresh.weights:
            return fresh.weights[path]
        if (optimizer := self.optimizers.get(path[0])) and path[1] == "state":
            parameters = (p for group in optimizer.param_groups for p in group["params"])
            return next((p for index, p in enumerate(parameters) if index == path[2]), None)
        return None

    def check(self, metadata: Metadata, fresh: Leaves) -> None:
        """Raises unless the objects are built as the remembered ones were."""
        entries = metadata.entries or {}
        old, new = (
            {path[: 2 if path[0] in self.modules else 1] for path in [*weights, *others]}
            for weights, others in ((entries, metadata.local_state or {}), fresh)
        )
        gone, added = (sorted(map(dotted, paths)) for paths in (old - new, new - old))
        if gone:
            raise mismatch(f"{gone[0]} is remembered, but was not given")
        if added:
            raise mismatch(f"{added[0]} was given, but is not remembered")
        for path in fresh.weights.keys() & entries.keys():
            weight, entry = fresh.weights[path], entries[path]
            now = f"{codec.dtype_name(weight.dtype)}{list(weight.shape)}"
            if now != (then := f"{entry.dtype}{list(entry.shape)}"):
                raise mismatch(f"{dotted(path)} is {now}, but is remembered as {then}")

    def load(self, weights: dict[Path, Tensor], local_state: LocalState) -> None:
        states = _nest({path: codec.decode(data) for path, data in local_state.items()} | weights)
        for name, thing in self._all.items():
            state = states[name]
            if name in self.modules:  # Its own dictionary carries the versions of its layers.
                state = thing.state_dict(keep_vars=True)
                state.update(states[name])
                thing.zero_grad()  # A model that outlived the attempt has half a step's gradients.
            try:
                thing.load_state_dict(state)
            except (KeyError, ValueError) as error:
                raise mismatch(f"{name}.load_state_dict() raised {error!r}") from error

    def _of_type(self, kind: type) -> dict[str, Any]:
        return {name: thing for name, thing in self._all.items() if isinstance(thing, kind)}

    def _entry(self, path: Path, weight: Tensor, parts: int) -> Entry:
        try:
            return self._describe(weight, parts)
        except TypeError as error:
            raise _refusal(path, error) from None

    def _describe(self, weight: Tensor, parts: int) -> Entry:
        codec.check_dense(tensors.local(weight))
        shape, dtype = tuple(weight.shape), codec.dtype_name(weight.dtype)
        if not tensors.is_distributed(weight):
            return Entry(shape, dtype, Share(Family(self._rank % parts)))
        splits, coordinates, dims, ranks = self.shardings.of(weight)
        share = Share(Family(min(rank % parts for rank in ranks), splits), coordinates)
        if share.box(shape).size != tensors.local(weight).shape:
            raise TypeError("is a DTensor whose shards are not of the sizes that torch gives them")
        return Entry(shape, dtype, share, dims)


def encode(values: dict[Path, Any]) -> LocalState:
    local_state = {}
    for path, value in values.items():
        try:
            local_state[path] = codec.encode(value)
        except TypeError as error:
            raise _refusal(path, error) from None
    return local_state


def mismatch(problem: str) -> RestartAbort:
    return RestartAbort(f"The remembered state does not fit: {problem}.")


def _refusal(path: Path, error: TypeError) -> RestartAbort:
    return RestartAbort(
        f"{dotted(path)} {error}, which cannot be remembered. A state_dict may hold dense tensors, "
        "NumPy arrays, numbers, strings, bytes and the built-in containers."
    )


def _stateful(name: str, thing: Any) -> Any:
    if hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict"):
        return thing
    if generator := generators.adapt(thing):
        return generator
    raise TypeError(
        f"remember({name}=...) got a {type(thing).__name__}, which is no random generator and "
        "lacks state_dict() or load_state_dict()."
    )


def _sort(path: Path, value: Any, large: Collection[type], found: Leaves) -> None:
    """Tensors of the types in `large` are weights."""
    kind = type(value)
    if kind in _BRANCHES and value and _KEYS.issuperset(map(type, value)):
        for key, item in value.items():
            if type(item) in large:
                found.weights[*path, key] = item
            else:
                _sort((*path, key), item, large, found)
    elif kind is list and value and tensors.is_distributed(value[0]):
        for index, item in enumerate(value):
            _sort((*path, None, index), item, large, found)
    else:
        (found.weights if tensors.is_distributed(value) else found.others)[path] = value


def _nest(leaves: dict[Path, Any]) -> Any:
    if () in leaves:
        return leaves[()]
    branches: dict[Any, dict[Path, Any]] = collections.defaultdict(dict)
    for path, value in leaves.items():
        branches[path[0]][path[1:]] = value
    nested = {key: _nest(branch) for key, branch in branches.items()}
    return [item for _, item in sorted(nested[None].items())] if None in nested else nested
