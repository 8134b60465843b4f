"""Keeps a function that a signal cut short from passing for one that has completed."""

import logging
import signal
from collections.abc import Callable, Set

import attrs

from inprocess._interfaces.participant import Participant
from inprocess._reporting.status import StatusFile
from inprocess._watchdog.watchdog import EndsProcess

_ENDING = signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT
_log = logging.getLogger("inprocess")


@attrs.frozen(kw_only=True, eq=False)
class Termination(Participant):
    """Weighs how the function ended against the signals that this process has handled."""

    _me: str
    _heard: Callable[[], Set[int]]
    _preemption: signal.Signals | None
    _told_to_stop: Callable[[], bool]
    """Whether `should_stop` has turned true."""
    _status_file: StatusFile

    def amend(self, error: BaseException) -> str:
        """Gives an exit with code 0 the code of the signal that led to it, and says so."""
        if not isinstance(error, SystemExit) or error.code not in (0, None):
            return ""
        if not (signum := self._first_of(*_ENDING, self._preemption)):
            return ""
        error.code, deed = 128 + signum, f"exited after {signum.name}"
        _log.warning("inprocess: %s %s, so its exit code is %d.", self._me, deed, error.code)
        return deed

    def was_signalled(self) -> bool:
        """Whether this process has handled a signal that asks it to end."""
        return not self._heard().isdisjoint([*_ENDING, self._preemption])

    def leave_if_terminated(self, exited: bool = False) -> None:
        """Ends this rank if the handler that took its SIGTERM went with the attempt.

        So it does after any ending signal, if a warm-up has `exited`.
        """
        if exited and (signum := self._first_of(*_ENDING)):
            raise SystemExit(128 + signum)
        handler = signal.getsignal(signal.SIGTERM)
        is_fatal = handler is signal.SIG_DFL or isinstance(handler, EndsProcess)
        if is_fatal and self._first_of(signal.SIGTERM):
            raise SystemExit(128 + signal.SIGTERM)

    def release(self, aborted: bool) -> None:
        """A function may return early for SIGTERM. The caller goes on, but the launcher knows."""
        unplanned = self._preemption is not signal.SIGTERM
        self._status_file.update(terminated=unplanned and bool(self._first_of(signal.SIGTERM)))

    def _first_of(self, *signals: signal.Signals | None) -> signal.Signals | None:
        heard = set() if self._told_to_stop() else self._heard()
        return next((signum for signum in signals if signum in heard), None)
