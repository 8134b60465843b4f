"""What user code says of its progress, and the limit that this puts it under."""

import math
from time import monotonic
from typing import NamedTuple

from inprocess.timeouts import HEARTBEAT, INITIAL, OUTSIDE, Timeouts


class Limit(NamedTuple):
    end: float
    start: float
    name: str
    section: str = ""

    @property
    def seconds(self) -> float:
        return self.end - self.start


class Pulse:
    """The watchdog reads this with no lock, so each writer leaves it lenient at every moment."""

    def __init__(self) -> None:
        self.timeouts: Timeouts | None = None
        """Set while the function runs. Hooks have `soft_timeout` alone."""
        self.pinged = self.resumed = 0.0
        self.first_step: int | None = None
        self.step: int | None = None
        self.sections: dict[str, float] = {}
        self.excused = 0
        """How many `disable_hang_protection()` blocks are open."""
        self.covered = False
        """It waits for others, under a bound of its own."""
        self._began = self._outside_since = 0.0
        self._pings = 0
        self._steps: int | None = None

    def begin(self, timeouts: Timeouts) -> None:
        self._began = self._outside_since = monotonic()
        self.timeouts = timeouts

    def ping(self, timeouts: Timeouts) -> None:
        before, self.pinged = self.pinged, monotonic()
        self._pings += 1
        timeouts._observe(HEARTBEAT if before else INITIAL, self.pinged - (before or self._began))

    def reach(self, step: int) -> None:
        if self.step is None:
            self.first_step = self.step = step
        elif step > self.step:
            self.step = step

    def open(self, name: str, timeouts: Timeouts) -> None:
        now = monotonic()
        if not self.sections:
            timeouts._observe(OUTSIDE, now - self._outside_since)
        if name == "step" and self._steps is None:
            self._steps = 0
        self.sections[name] = now

    def close(self, name: str, timeouts: Timeouts) -> None:
        self._outside_since = now = monotonic()
        if name in timeouts.rank_section_timeouts:
            self.resumed = now
        timeouts._observe(":" + name, now - self.sections.pop(name, now))
        if name == "step":
            self._steps = (self._steps or 0) + 1

    def limit(self, soft: float) -> Limit | None:
        """The first to run out among the most specific limits. `None` leaves `soft_timeout`."""
        if not (timeouts := self.timeouts):
            return None
        steps = self._pings if self._steps is None else self._steps
        warming, listed = steps < timeouts.num_warmup_iterations, timeouts.rank_section_timeouts
        sections, limits = dict(self.sections), []
        for name, start in sections.items():
            if name in listed:
                seconds = listed[name] or math.inf
                seconds = soft if warming and name == "step" and listed[name] else seconds
                limits.append(Limit(start + seconds, start, f"the section {name!r}", name))
        if limits:
            return min(limits)
        if not sections and (outside := timeouts.rank_out_of_section_timeout):
            start = self._outside_since
            limits.append(Limit(start + (soft if warming else outside), start, OUTSIDE))
        name, start = HEARTBEAT if self.pinged else INITIAL, self.pinged or self._began
        if heartbeat := getattr(timeouts, name):
            start = max(start, self.resumed)
            limits.append(Limit(start + heartbeat, start, name))
        return min(limits, default=None)
