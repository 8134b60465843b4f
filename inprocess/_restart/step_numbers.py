"""Numbers the optimizer steps of a script that reports none."""

from typing import Any

import torch
from torch.optim import Optimizer

from inprocess._torch import optimizers
from inprocess._torch.patches import Patches

_SAMPLE = 8


class StepNumbers:
    """Gives the number from which an attempt counts its steps.

    That is 0 if the script has loaded nothing. We cannot read a step in its checkpoint, so weights
    that are new count as the job's best step, and those of the last attempt as they did then.
    """

    def __init__(self, patches: Patches) -> None:
        self.first = self._best = 0
        self._loaded = self._numbered = False
        self._weights: str | None = None
        patches.add(torch.nn.Module, "load_state_dict", self._load)
        patches.add(torch, "load", self._load)

    def begin(self, best: int | None) -> None:
        self._best, self._loaded, self._numbered = best or 0, False, False

    def before_step(self, optimizer: Optimizer) -> None:
        if self._numbered:
            return
        self._numbered, before = True, self._weights
        self._weights = _digest(optimizer) if self._loaded else None
        if self._weights is None or self._weights != before:
            self.first = self._best if self._loaded else 0

    def _load(self, wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
        self._loaded = True
        return wrapped(*args, **kwargs)


def _digest(optimizer: Optimizer) -> str:
    weights = optimizers.parameters(optimizer)
    shards = (getattr(p, "_local_tensor", p) for p in weights[:_SAMPLE] + weights[-_SAMPLE:])
    return repr(
        [shard.detach().double().sum().item() for shard in shards if not shard.is_complex()]
    )
