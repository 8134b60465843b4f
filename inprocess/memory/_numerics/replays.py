"""One process's side of the ladder: what the coordinator asked for, and what it will be told."""

import logging
from collections.abc import Callable
from typing import NoReturn

from msgspec.structs import replace

from inprocess._membership.protocol import messages as m
from inprocess._membership.protocol.attempts import ladder
from inprocess._watchdog.interrupt import RankShouldRestart
from inprocess.exception import JobStopped

_log = logging.getLogger("inprocess")


class Replays:
    """Lasts for the wrapped call. Until `begin` is called there are no restarts to replay with."""

    def __init__(self) -> None:
        self.replay = m.Replay()
        self.process = -1
        self.may_skip = False
        """A loader with `skip_after` has a batch in hand."""
        self.searching = False
        """It has left out a batch of this step, to see whether that is the bad one."""
        self.outvoted = 0
        """In how many comparisons in a row this process has differed from the majority."""
        self._check: m.Check | None = None
        self._announce: Callable[[m.Diagnosis], None] | None = None
        self._blame: Callable[[str], None] = lambda finding: None

    def begin(
        self,
        replay: m.Replay,
        process: int,
        announce: Callable[[m.Diagnosis], None],
        blame: Callable[[str], None],
    ) -> None:
        """`announce` logs and records a verdict, and `blame` counts one against this process."""
        self.replay, self.process, self._announce, self._blame = replay, process, announce, blame
        self._check, self.may_skip, self.searching = None, False, False

    def add_to(self, report: m.Report) -> m.Report:
        return replace(report, replay=self.replay, check=self._check, searching=self.searching)

    def is_replaying(self, step: int | None) -> bool:
        return self.replay.stage in ("again", "moved") and self.replay.step == step

    def compared(self, step: int, outvoted: bool) -> None:
        """Counts a comparison in which the replicas differed."""
        self.outvoted = self.outvoted + 1 if outvoted else 0
        if outvoted:
            self._blame(f"its weights differed from the majority's at step {step}")

    def conclude(self, check: m.Check) -> None:
        """Acts on what all ranks have found. It returns only if the attempt may go on."""
        if not self._announce:
            _stop(check)
        self._check = check
        if diagnosis := ladder.transient(self.replay, check):
            self._announce(diagnosis)
            if [self.process] == list(self.replay.suspects.values()):
                self._blame(f"step {check.step} failed here, and passed when it was replayed")
        if ladder.ends_attempt(self.replay, check):
            raise RankShouldRestart


def _stop(check: m.Check) -> NoReturn:
    text = f"{ladder.describe(check)}. With the wrapper disabled, nothing can be replayed"
    _log.error("inprocess: the job ends with code 93: %s.", text)  # Python prints no SystemExit.
    raise JobStopped(f"The job ends: {text}")
