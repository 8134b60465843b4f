"""Decides at which steps the shards are copied. No I/O."""

import math
from typing import Literal

_SHARE = 0.02


class Schedule:
    """Every `every` steps or, with "auto", as often as takes at most 2% of the time."""

    def __init__(self, every: int | Literal["auto"]) -> None:
        self._every, self._next = every, 0

    @property
    def adapts(self) -> bool:
        return self._every == "auto"

    def is_due(self, step: int) -> bool:
        return step >= self._next if self._every == "auto" else step % self._every == 0

    def plan(self, step: int, timings: list[tuple[float, float]]) -> None:
        """Sets the copy after that of `step`, from each rank's seconds for a copy and a step."""
        copies, steps = zip(*timings, strict=True)
        self._next = step + max(1, math.ceil(max(copies) / (_SHARE * min(steps))))
