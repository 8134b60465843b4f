"""Passes the function's optimizer steps and pings on to the attempt's progress and its clock."""

import time
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace
from torch.distributed import distributed_c10d as c10d

from inprocess._membership.protocol import messages as m
from inprocess._reporting.records import phases
from inprocess._restart.outage import OutageClock
from inprocess._torch.patches import Patches
from inprocess._torch.steps import OptimizerSteps
from inprocess._watchdog.progress import Progress


class StepTracker:
    """Follows one attempt at a time. A step is an optimizer's, or with none in sight, a ping."""

    def __init__(self, optimizers: OptimizerSteps, patches: Patches, counted: bool) -> None:
        self.clock: OutageClock | None = None
        self._optimizers, self._progress = optimizers, Progress()
        self._reports = False
        """Whether any attempt has shown progress."""
        self._counted = counted
        """The function is a script that reports no steps, so its optimizer's are counted."""
        self.resumed: Callable[[], int] = lambda: 0
        self.position: Callable[[], str] = str
        self.listeners: list[Callable[[], None]] = []
        """Called after each optimizer step of the attempt."""
        optimizers.made, optimizers.after = self.built, self._updated
        patches.add(c10d, "_new_process_group_helper", self._new_group)

    def follow(self, progress: Progress, clock: OutageClock | None) -> None:
        self._progress, self.clock, self.listeners = progress, clock, []
        self._optimizers.is_mid_step = False

    @property
    def has_stepped(self) -> bool:
        """Whether a whole step has run. The first ping may come ahead of it."""
        progress = self._progress
        return bool(progress.updates) or (progress.pings > 1 and not self._optimizers.expected)

    def updates(self) -> int | None:
        return self._progress.updates if self._optimizers.expected else None

    def add_to(self, report: m.Report, progress: Progress) -> m.Report:
        """Says for how long the attempt had shown no progress, if the function ever shows any."""
        last = max(progress.began, progress.pinged, progress.updated)
        idle = max(0.0, time.monotonic() - report.unwinding - last)
        known = self._reports and progress.began
        return replace(
            report,
            idle=idle if known else None,
            has_optimizer=self._optimizers.expected,
            counted=self._counted and progress.step is None and bool(progress.began),
            position=self.position(),
            trained=self.resumed() + progress.updates if progress.began else 0,
        )

    def outage(self) -> dict[str, float]:
        """The phases of the last one, as far as they have ended."""
        restart = self.clock and self.clock.restart
        return phases(restart.outage) if restart else {}

    def built(self) -> None:
        if self.clock:
            self.clock.built()

    def first_ping(self) -> None:
        self._reports = True
        self._progress.got_going = self._progress.got_going or time.monotonic()
        if self.clock and not self._optimizers.expected and not self.clock.awaits_optimizer:
            self.clock.stepped()

    def _updated(self) -> None:
        progress, self._reports = self._progress, True
        progress.updates, progress.updated = progress.updates + 1, time.monotonic()
        progress.got_going = progress.got_going or progress.updated
        if self._counted:
            progress.counts_from = self.resumed()
        for listener in self.listeners:
            listener()
        if self.clock:
            self.clock.stepped()

    def _new_group(self, wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
        made = wrapped(*args, **kwargs)
        self.built()
        return made
