"""What the function's thread does at a safe point, once the coordinator has asked for one."""

import threading
from collections.abc import Callable

from inprocess._membership.protocol import messages as m
from inprocess._membership.transport.session import Session, Snapshot
from inprocess._torch import cuda
from inprocess._watchdog.scope import CancelScope


class SafePoints:
    """One attempt's safe points. `flush` backs the state up, or returns false if it cannot."""

    def __init__(self, session: Session, scope: CancelScope, flush: Callable[[], bool]) -> None:
        self.counter = session.snapshot.counter
        self._session, self._scope, self._flush = session, scope, flush

    def consider(self) -> bool:
        """Returns whether the job should stop, unless the attempt ends here."""
        target = self._next_target(None)  # The coordinator may change its mind.
        while target and target.action and self.counter.reached >= target.at:
            if target.action == "stop":
                return True
            if not self._flush():  # On all ranks alike; they park in `commit()` instead.
                break
            cuda.synchronize()  # The abort that follows would spoil work still queued.
            self._session.say(m.Parked(target.serial))
            target = self._next_target(target)
        if threading.get_ident() not in self._scope.atomics:
            self._scope.check()
        return False

    def _next_target(self, last: m.Target | None) -> m.Target | None:
        """Waits for the coordinator's choice. `None` if the attempt ends first."""

        def is_news(snapshot: Snapshot) -> bool | None:
            return self._scope.stopping or self.counter.target not in (None, last) or None

        while not self._scope.stopping:
            if (target := self.counter.target) not in (None, last):
                return target
            with self._scope.progress.waiting():
                self._session.wait(is_news)
        return None
