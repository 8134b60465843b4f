"""When the health of this worker is checked, between attempts."""

from collections.abc import Callable
from typing import NoReturn

import attrs

from inprocess import _text
from inprocess._reporting.status import StatusFile
from inprocess._restart.hooks import Hooks
from inprocess.exception import HealthCheckError, RestartError
from inprocess.health_check._leftovers import Leftovers
from inprocess.health_check._monitor import Monitor
from inprocess.state import State


@attrs.frozen
class Health:
    """The user's health hooks, the built-in probes, and the look at what an attempt left."""

    _hooks: Hooks
    _monitor: Monitor
    _leftovers: Leftovers
    _status_file: StatusFile

    def screen(self, state: State) -> None:
        """Runs the hooks at the start. A sick rank still arrives: the rendezvous needs them all."""
        try:
            self._run_hooks(state)
        except RestartError as error:
            self._monitor.condemn(error)

    def probe(self, is_first_of_host: Callable[[], bool]) -> None:
        """Runs the built-in probes, whose findings go to the coordinator."""
        self._monitor.before_attempt(is_first_of_host)
        self._status_file.update(seen=tuple(sorted(self._monitor.seen)))

    def check_after_abort(self, state: State) -> None:
        self._leftovers.await_gpu_memory()
        self.report_children()
        self._run_hooks(state)

    def report_children(self) -> None:
        self._leftovers.report_children()

    def _run_hooks(self, state: State) -> None:
        try:
            self._hooks.run("health_check", state)
        except Exception as error:
            raise_unhealthy(error)


def raise_unhealthy(error: Exception) -> NoReturn:
    """Raises a health hook's error as a `HealthCheckError`. The stock checks' keep their type."""
    if isinstance(error, RestartError):
        raise error
    raise HealthCheckError(_text.exception(error)) from error
