"""Stops the clocks at SIGTSTP, which SLURM and a terminal send ahead of a suspension.

SIGSTOP alone gives no notice, so the kernel timer takes it for a hang.
"""

import math
import time
from collections.abc import Callable

from inprocess._os import clock

_LONGEST_NOTICE = 30.0
"""A process that runs on for this long after SIGTSTP is not being suspended."""
_STAGGER = 2.0
"""The ranks of a job are not continued at the same instant."""
_SETTLING = 0.05
"""If the GIL kept the notice from being read until after SIGCONT, that is heard within this."""
_LONGEST_TICK = 1.0


class Suspension:
    """The time from SIGTSTP until shortly after SIGCONT."""

    def __init__(self, halt: Callable[[], None]) -> None:
        self._halt = halt
        self.halt_at = math.inf
        """When this process stops itself, as it would have without a handler."""
        self._left = self._looked = 0.0

    @property
    def active(self) -> bool:
        return self._left > 0

    def begin(self, halt: bool) -> None:
        clock.stop()
        self._left, self._looked = _LONGEST_NOTICE, time.monotonic()
        self.halt_at = self._looked + _SETTLING if halt else math.inf

    def resume(self) -> None:
        if clock.stands():
            clock.start()
            self._left, self._looked, self.halt_at = _STAGGER, time.monotonic(), math.inf

    def tick(self) -> None:
        """Counts the time for which this process has run, and stops it if that is due."""
        if not self.active:
            return
        before, self._looked = self._looked, time.monotonic()
        self._left -= min(self._looked - before, _LONGEST_TICK)
        if not self.active:
            clock.start()
        elif self._looked >= self.halt_at:
            self.halt_at = math.inf
            self._halt()
