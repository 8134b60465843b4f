"""`remember` for a training loop on accelerate."""

import itertools
from collections.abc import Iterator
from typing import Any

from accelerate import Accelerator

from inprocess.data._position import Position
from inprocess.exception import RestartAbort
from inprocess.integrations._state import Hooks, TrainerState
from inprocess.memory import Memory

__all__ = ["Loader", "remember"]


def remember(accelerator: Accelerator, loader: Any, **keywords: Any) -> tuple[Memory, "Loader"]:
    """Remembers all that `accelerator` has prepared or registered, and the position in `loader`.

    Returns the memory, whose `commit()` does nothing while gradients accumulate, and the loader to
    read instead. The keywords go to `call.remember`.
    """
    if not isinstance(accelerator, Accelerator):
        raise TypeError(f"remember() takes an Accelerator, not {accelerator!r}.")
    if not any(loader is prepared for prepared in accelerator._dataloaders):
        raise TypeError("remember() takes a loader that accelerator.prepare() has returned.")
    if any(type(model).__module__.startswith("deepspeed.") for model in accelerator._models):
        raise RestartAbort("With DeepSpeed, pass the engine to call.remember() instead.")
    state = TrainerState(keywords, Hooks())
    resumable = Loader(loader, state)
    for model in accelerator._models:
        state.add("model", model)
    for optimizer in accelerator._optimizers:
        state.add("optimizer", optimizer.optimizer)
    for scheduler in accelerator._schedulers:
        state.add("scheduler", scheduler.scheduler)
    for thing in accelerator._custom_objects:
        state.add(type(thing).__name__, thing)
    if accelerator.scaler is not None:
        state.add("scaler", accelerator.scaler)
    state.add_part(
        "accelerator", lambda: accelerator.step, lambda n: setattr(accelerator, "step", n)
    )
    state.remember()
    return Memory(_WholeSteps(state.memory, accelerator, resumable)), resumable


class Loader:
    """A prepared loader that resumes at the remembered batch. Read it once for each epoch."""

    def __init__(self, loader: Any, state: TrainerState) -> None:
        self._loader, self._state, self._position = loader, state, Position(state.call.ping)
        self._position.follow([loader])
        state.add_part(
            "position", self._position.state_dict, self._position.load_state_dict, varies=True
        )
        self._epoch: int | None = None
        self._may_read = False
        state.add_part("epoch", lambda: self._epoch, lambda epoch: setattr(self, "_epoch", epoch))

    def epochs(self, count: int | None = None) -> Iterator[int]:
        """The numbers of the epochs that are left of `count`, or without end.

        The first may have no batch left, so that what follows the inner loop is not left out.
        """
        first = 0 if self._epoch is None else self._epoch + (not self._state.is_resuming)
        for self._epoch in itertools.count(first) if count is None else range(first, count):
            self._may_read = True
            yield self._epoch

    def __iter__(self) -> Iterator[Any]:
        if not self._may_read:
            raise RestartAbort(
                "Read the loader once in each `for epoch in loader.epochs(count)`. Another loop "
                "would not know which epoch to resume."
            )
        self._may_read = False
        if self._state.is_resuming:
            self._position.resume(self._loader.__iter__)
            self._state.resume()
        else:
            self._position.begin(self._loader.__iter__)
        return self._position

    def __len__(self) -> int:
        return len(self._loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)


class _WholeSteps:
    """Commits only after an update, since gradients are not kept."""

    def __init__(self, memory: Memory, accelerator: Accelerator, loader: Loader) -> None:
        self._memory, self._accelerator, self._loader = memory, accelerator, loader
        self.step, self.values, self.reject = memory.step, memory.values, memory.reject

    def commit(self) -> None:
        if self._loader._state.is_resuming or not self._loader._position.taken:
            raise RestartAbort("Take the batches from the loader that remember() returned.")
        if self._accelerator.sync_gradients:
            self._memory.commit()
            self.step = self._memory.step
        else:
            self._loader._state.call.ping()
