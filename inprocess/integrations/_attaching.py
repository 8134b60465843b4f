"""Attaches `remember` to the trainers of a script that does not know of it.

Where that is refused, the trainer resumes from the newest checkpoint that it wrote in this job. A
refusal that comes with state half loaded costs one more restart, after which the trainer is left
unattached.
"""

import functools
import inspect
import logging
import os
import traceback
from collections.abc import Callable
from typing import Any, TypeVar

from inprocess import _text
from inprocess._os import introspection
from inprocess._torch import patch_table
from inprocess._torch.patches import Patches
from inprocess.call import CallWrapper
from inprocess.exception import RestartAbort
from inprocess.integrations._state import Notes

T = TypeVar("T")

_REFUSING = "inprocess.memory", "inprocess.data", "inprocess.integrations"
_log = logging.getLogger("inprocess")


class Unattached(RuntimeError):
    """Ends an attempt, so that the next one resumes from the trainer's own checkpoint."""


class Guest:
    """One run of one trainer, which is the script's `number`th."""

    def __init__(self, call: CallWrapper, number: int, trainer: Any) -> None:
        self.call, self._kind = call, type(trainer).__name__
        self.notes = Notes(call, f"trainer{number}")
        self.is_refused = bool(self.notes.get("refused"))

    @property
    def is_free(self) -> bool:
        """Whether nothing else has used this attempt's `remember`."""
        return not self.call._context.memory.is_used

    def attached(self) -> None:
        self._say_once(
            "attached", f"remember() is attached to {self._kind}, so restarts lose no step"
        )

    def refuse(self, why: object) -> None:
        self.is_refused = True
        text = _text.one_line(str(why), 400).rstrip(".")
        self._say_once(
            "refused",
            f"{self._kind} resumes from its own checkpoints, and not from memory: {text}",
        )

    def guarded(self, train: Callable[[], T]) -> T:
        """Turns our own refusal into a restart."""
        try:
            return train()
        except RestartAbort as error:
            *_, (frame, _) = traceback.walk_tb(error.__traceback__)
            home = str(frame.f_globals["__name__"])
            del frame
            if self.is_refused or not home.startswith(_REFUSING) or "._checkpoints" in home:
                raise
            self.refuse(error)
        raise Unattached(f"{self._kind} cannot go on from memory")

    def saved(self, step: int, path: object) -> None:
        self.notes.add("saved", f"{step} {os.path.abspath(str(path))}")

    def newest(self, is_whole: Callable[[str], bool]) -> str | None:
        """Of those that this job has saved. All ranks call it, and get rank 0's answer."""
        saved = sorted(
            (int(step), path) for step, path in (n.split(" ", 1) for n in self.notes.every("saved"))
        )
        mine = next((path for _, path in reversed(saved) if is_whole(path)), "")
        return self.call._context.store.reduce(mine, lambda every: every[0]) or None

    def _say_once(self, topic: str, text: str) -> None:
        if not self.notes.get(topic):
            self.notes.add(topic, text)
            if self.call.state.rank == 0:
                _log.warning("inprocess: %s.", text)


class Attaching:
    """Hooks each framework's entry to training, for one run of a script."""

    def __init__(self, call: CallWrapper, patches: Patches) -> None:
        self._call, self._count, self._is_training = call, 0, False
        hooks = {"transformers": self._transformers, "lightning": self._lightning}
        patches.add(patch_table.TRAINERS, torchtitan=self._torchtitan, **hooks)

    def _transformers(self, train: Any, trainer: Any, args: Any, kwargs: Any) -> Any:
        if "_run_epoch" in vars(trainer) or not self._is_ours(trainer.args.world_size):
            return train(*args, **kwargs)
        from inprocess.integrations._transformers_run import train_as_guest

        return self._host(train_as_guest, trainer, train, args, kwargs)

    def _lightning(self, fit: Any, trainer: Any, args: Any, kwargs: Any) -> Any:
        if "on_run_start" in vars(trainer.fit_loop) or not self._is_ours(trainer.world_size):
            return fit(*args, **kwargs)
        from inprocess.integrations._lightning_run import fit_as_guest

        return self._host(fit_as_guest, trainer, fit, args, kwargs)

    def _torchtitan(self, load: Any, manager: Any, args: Any, kwargs: Any) -> Any:
        """Run with `-m`, its trainer's class is one of `__main__`.

        This begins its `train`.
        """
        callers = introspection.own_callers(most=5)
        owners = (introspection.variables(frame).get("self") for frame in callers)
        trainer = next((each for each in owners if hasattr(each, "batch_generator")), None)
        if trainer and not self._count and self._is_ours(int(os.environ["WORLD_SIZE"])):
            from inprocess.integrations._torchtitan_run import TorchtitanRun

            TorchtitanRun(trainer, self._guest(trainer))
        return load(*args, **kwargs)

    def _is_ours(self, world_size: int) -> bool:
        """A trainer on only some of the ranks cannot meet the others."""
        return not self._is_training and world_size == self._call.state.active_world_size

    def _guest(self, trainer: Any) -> Guest:
        self._count += 1
        return Guest(self._call, self._count, trainer)

    def _host(self, run: Callable[..., T], trainer: Any, train: Any, args: Any, kwargs: Any) -> T:
        bound, guest = inspect.signature(train).bind(*args, **kwargs), self._guest(trainer)
        if not guest.is_free and not guest.is_refused:
            guest.refuse("an earlier trainer or loop of the script's has the memory")
        self._is_training = True
        try:
            return guest.guarded(functools.partial(run, trainer, guest, train, bound))
        finally:
            self._is_training = False
