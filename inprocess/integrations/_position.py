"""A place in data that keeps no state of its own, found again by repeating the pass up to it.

An order may come from the global generators, from a loader's own or from an epoch's number, and is
drawn when the iterator is made or at its first batch. So all of those are noted at both moments.
The global generators are also noted before the latest batch, since a loader that reads ahead holds
one that was made then.
"""

import os
from collections.abc import Callable, Iterator, Sequence, Sized
from typing import Any

import torch

from inprocess._torch import samplers
from inprocess.exception import RestartAbort
from inprocess.memory._capture.generators import GLOBAL

_LINKS = "base_dataloader", "batch_sampler", "sampler", "dataset"
_COUNTERS = "epoch", "iteration"
_LOADED = 2
"""How many batches a repeated pass loads, of those that it could pass over."""


class Position:
    """An iterator over the current pass of some loaders, which are read together."""

    def __init__(self, ping: Callable[[], None]) -> None:
        self._ping = ping
        self._loaders: Sequence[Any] = ()
        self._indices: list[samplers.Indices] = []
        self._batches: Iterator[Any] = iter(())
        self._pass: dict[str, Any] = {"taken": 0}
        self._noted: dict[int, Any] = {}
        """The state to put back before the batches of these numbers."""

    @property
    def taken(self) -> int:
        return int(self._pass["taken"])

    def follow(self, loaders: Sequence[Any]) -> None:
        if list(map(id, loaders)) == list(map(id, self._loaders)):
            return
        for loader in loaders:
            if getattr(loader, "use_stateful_dataloader", False):
                raise RestartAbort(
                    "remember() keeps the position itself. Turn use_stateful_dataloader off."
                )
            if getattr(loader, "num_workers", 0) and not getattr(loader, "in_order", True):
                raise RestartAbort("A loader with in_order=False has no position to remember.")
        self._loaders = list(loaders)
        sharded = [x for x in loaders if type(x).__name__ != "DataLoaderDispatcher"]
        self._indices = [
            samplers.Indices(x) for x in map(_base, sharded) if samplers.Indices.fits(x)
        ]

    def begin(self, start: Callable[[], Iterator[Any]], skip: int = 0) -> None:
        """Begins a pass with `start`, after its first `skip` batches."""
        self._noted, self._batches = {}, iter(())
        self._pass = {
            "taken": 0,
            "world_size": _world_size(),
            "lengths": list(map(_length, self._loaders)),
            "workers": [samplers.has_workers(_base(loader)) for loader in self._loaders],
            "began": self._note(),
        }
        self._advance(start, skip)

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        if noted := self._noted.pop(self.taken, None):
            self._put_back(noted)
        if "first" not in self._pass:
            self._pass["first"] = self._note()
        self._pass["latest"] = {"number": self.taken, "global": GLOBAL.state_dict()}
        batch = next(self._batches)
        self._pass["taken"] += 1
        return batch

    def resume(self, start: Callable[[], Iterator[Any]], ahead: bool = False) -> None:
        """Repeats the loaded pass. A caller that reads `ahead` takes the latest batch itself."""
        then = self._pass
        self._check_lengths()
        for loader, running in zip(self._loaders, then["workers"], strict=True):
            samplers.set_workers(_base(loader), running)
        count = then["latest"]["number"] if ahead else self.taken
        self._pass = then | {"world_size": _world_size()}
        self._noted = {then["latest"]["number"]: then["latest"]}
        self._put_back(then["began"])
        self._advance(start, count)
        if self._noted and not ahead:  # The latest call had found the end, before the commit.
            next(self, None)
        if then["world_size"] == _world_size() and not ahead and then["order"] != self._order():
            raise RestartAbort(
                "The sampler did not repeat the order of the epoch that is resumed. Draw the order "
                "from the epoch's number, or from a torch.Generator that is its `generator`."
            )

    def end(self) -> None:
        """Gives no more batches of this pass."""
        self._batches = iter(())

    def state_dict(self) -> dict[str, Any]:
        return self._pass | {"order": self._order()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._pass = dict(state)

    def _advance(self, start: Callable[[], Iterator[Any]], count: int) -> None:
        skipped = max(count - _LOADED, 0) if len(self._loaders) == len(self._indices) == 1 else 0
        for indices in self._indices:
            indices.skip = skipped
        self._batches = start()
        if "first" in self._pass:
            self._put_back(self._pass["first"])
        self._pass["taken"] = skipped
        try:
            while self.taken < count:
                next(self)
                self._ping()
        except StopIteration:
            raise RestartAbort(
                f"The data ends after {self.taken} batches, but is remembered after {count}."
            ) from None

    def _check_lengths(self) -> None:
        """With as many batches in an epoch, the global batch is the same at any world size."""
        then, size = self._pass["lengths"], self._pass["world_size"]
        now = list(map(_length, self._loaders))
        if size != _world_size() and (now != then or None in now):
            raise RestartAbort(
                f"The position in the data was kept on {size} ranks, and on {_world_size()} it "
                "would repeat or drop samples. Keep the world size with spares, or keep the global "
                "batch of a dataset with a length: divide it by WORLD_SIZE."
            )
        if now != then:
            raise RestartAbort(f"An epoch has {now} batches, but is remembered with {then}.")

    def _order(self) -> list[tuple[int, int]]:
        return [(indices.drawn, indices.checksum) for indices in self._indices]

    def _note(self) -> dict[str, Any]:
        own: dict[str, Any] = {}
        for name, (owner, key) in self._sources().items():
            value = vars(owner)[key]
            own[name] = value.get_state() if isinstance(value, torch.Generator) else value
        return {"global": GLOBAL.state_dict(), "own": own}

    def _put_back(self, noted: dict[str, Any]) -> None:
        GLOBAL.load_state_dict(noted["global"])
        for name, (owner, key) in self._sources().items():
            if (value := noted.get("own", {}).get(name)) is None:
                continue
            if isinstance(generator := vars(owner)[key], torch.Generator):
                generator.set_state(value)
            else:
                setattr(owner, key, value)

    def _sources(self) -> dict[str, tuple[Any, str]]:
        """The generators and epochs of the loaders, their samplers and their datasets."""
        found, seen = {}, set()
        owners = [(str(number), loader) for number, loader in enumerate(self._loaders)]
        for name, owner in owners:
            if id(owner) in seen:
                continue
            seen.add(id(owner))
            for key, value in getattr(owner, "__dict__", {}).items():
                counts = key in _COUNTERS and type(value) is int and hasattr(owner, "set_epoch")
                if counts or isinstance(value, torch.Generator):
                    found[f"{name}.{key}"] = owner, key
                elif key in _LINKS:
                    owners.append((f"{name}.{key}", value))
        return found


def _base(loader: Any) -> Any:
    """The `DataLoader` within one of accelerate's."""
    return getattr(loader, "base_dataloader", loader)


def _length(loader: Sized) -> int | None:
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return None


def _world_size() -> int:
    return int(os.environ.get("WORLD_SIZE") or 1)
