"""Waiting for a slow rank is no hang: when this rank covers its peers, and when they cover it."""

import math
import os
import threading

from inprocess._backends import nccl
from inprocess._diagnostics import errors
from inprocess._membership.protocol import messages as m
from inprocess._restart.worker import Worker
from inprocess._watchdog.progress import Limit, Progress

_EXCUSED, _LONGEST_LIMIT = 1e18, 1e17  # JSON has no infinity.


class TimeoutExtension:
    """A cover is as strong as the limit that its rank is within."""

    def __init__(self, rank: Worker, progress: Progress) -> None:
        self._rank, self._progress, self._watchdog = rank, progress, rank.guard.watchdog
        self._usual = self._watchdog.soft if self._watchdog.soft < math.inf else self._watchdog.hard
        self._lock = threading.Lock()
        self._given = 0.0
        self._ended = False

    def excuse(self, change: int) -> None:
        if self._is_live():
            self._watchdog.excuse(self._progress, change)
            self.review()

    def refresh(self) -> None:
        if self._is_live():
            self._watchdog.refresh()
            self.review()

    def end(self) -> None:
        self._ended = True
        self._watchdog.excuse(self._progress, -self._progress.excused)
        self.review()

    def review(self) -> None:
        with self._lock:
            given = 0.0 if self._ended else self._giving()
            self._watchdog.hold(not self._ended and self._is_extended(given))
            if given != self._given:
                self._given = given
                self._rank.session.say(m.Extend(given))

    def _is_live(self) -> bool:
        """A forked worker has no watchdog and no links."""
        return os.getpid() == self._rank.guard.pid and not self._ended

    def _giving(self) -> float:
        if self._progress.excused or self._watchdog.debugging:
            return _EXCUSED
        if not (limit := self._watchdog.own_limit()):
            return 0.0
        # A checkpoint has waits of its own. Elsewhere, a rank that waits would cover a hung one.
        long = limit.section not in ("", "step") and limit.seconds > self._usual
        covers = long or (self._watchdog.is_slow() and not self._is_waiting())
        return _strength(limit) if covers else 0.0

    def _is_extended(self, given: float) -> bool:
        member, limit = self._rank.session.member, self._watchdog.limit()
        if member.stop or not (offered := member.extension.strength):
            return False
        if offered == _EXCUSED:
            return True
        if self._is_waiting():
            return offered > given
        # It may be waiting in some way that does not show, unless a section says that it works.
        return not limit.section and offered > max(_strength(limit), self._usual)

    def _is_waiting(self) -> bool:
        frame = self._rank.guard.interrupter.frame()
        waiting = self._progress.covered or bool(frame and errors.is_waiting(frame))
        return waiting or nccl.device_is_busy()


def _strength(limit: Limit) -> float:
    return min(limit.seconds, _LONGEST_LIMIT)
