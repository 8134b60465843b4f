"""What one rank says and records about attempts while it is rank 0."""

import contextlib
import logging
import os
import re
import time
from collections.abc import Callable
from pathlib import Path

from inprocess import _text
from inprocess._membership import messages as m
from inprocess._reporting.attribution import Attribution
from inprocess._reporting.cycles import Cycles
from inprocess._threads import call_within
from inprocess.config import FaultToleranceConfig
from inprocess.state import Restart

_log = logging.getLogger("inprocess")


class Reporter:
    def __init__(
        self,
        config: FaultToleranceConfig,
        token: str,
        stop: Callable[[str], None],
        stack: contextlib.ExitStack,
    ) -> None:
        self.job = _scheduler_job() or token[:8]
        self.cycles = Cycles(config.cycle_info_dir, self.job) if config.cycle_info_dir else None
        self._iteration_file = config.checkpoint_iteration_file
        self._attribution: Attribution | None = None
        self._cycle: int | None = None
        if config.attribution_endpoint:
            self._attribution = Attribution(config, self.job, stop)
            stack.callback(self._attribution.close)
        stack.callback(self.attempt_ended)

    def attempt_began(self, plan: m.Plan, stopped_at: float) -> Restart | None:
        cause, restart = plan.cause, None
        _log.debug("inprocess: attempt %d begins, as rank %d.", plan.attempt, plan.rank)
        if cause:
            restart = Restart(
                iteration=cause.attempt,
                cause=cause.kind,
                culprits=cause.culprits,
                description=cause.text,
                duration=time.monotonic() - stopped_at,
            )
        if plan.rank == 0 and cause and restart:
            self._announce(plan, cause, restart.duration)
        if self.cycles and plan.census:
            self._cycle = plan.attempt
            self.cycles.begin(plan.attempt, plan.census)
        return restart

    def attempt_ended(self, seconds_ago: float = 0.0) -> None:
        cycle, self._cycle = self._cycle, None
        if self.cycles and cycle is not None:
            self.cycles.end(cycle, seconds_ago)

    def saved_iteration(self, missing: int | None = None) -> int | None:
        """The integer in `checkpoint_iteration_file`, or `None` if it cannot be read."""
        if not (path := self._iteration_file):
            return None
        try:
            return call_within(lambda: read_iteration(Path(path)), 2.0, "the read")
        except FileNotFoundError:
            return missing
        except Exception as error:
            text = _text.exception(error)
            _log.warning("inprocess: cannot read checkpoint_iteration_file %s: %s", path, text)
            return None

    def _announce(self, plan: m.Plan, cause: m.Cause, duration: float) -> None:
        size, text = plan.active_world_size, cause.text.rstrip(".")
        if cause.places:
            _log.warning("inprocess: attempt %d timed out with %s.", cause.attempt, cause.places)
        _log.warning(
            "inprocess: attempt %d ended: %s. Attempt %d runs on %d rank%s%s (%.0f ms).",
            *(cause.attempt, text, plan.attempt, size, "s" * (size != 1), plan.promotions),
            duration * 1000,
        )
        if self.cycles:
            self.cycles.end(cause.attempt, duration)
        if self._attribution and cause.kind != "planned":
            self._attribution.fault()


def read_iteration(path: Path) -> int:
    with path.open("rb") as file:
        data = file.read(4097)
    utf16 = data.startswith((b"\xff\xfe", b"\xfe\xff"))
    text = data.decode("utf-16" if utf16 else "utf-8-sig", errors="replace").strip()
    if len(data) > 4096 or not re.fullmatch(r"[0-9]{1,18}", text):
        raise ValueError(f"it holds {text[:40]!r}, not one whole number")
    return int(text)


def _scheduler_job() -> str:
    names = "SLURM_JOB_ID", "TORCHELASTIC_RUN_ID"
    job = next((job for name in names if (job := os.environ.get(name, "")) not in ("", "none")), "")
    return re.sub(r"[^\w-]", "_", job)[:100]
