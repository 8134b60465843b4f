"""What the function's thread does at a safe point, once the coordinator has asked for one."""

import threading

from inprocess._backends import nccl
from inprocess._membership.protocol import messages as m
from inprocess._membership.protocol.member import Member
from inprocess._membership.transport.session import Session
from inprocess._watchdog.scope import CancelScope
from inprocess.memory._capture.cache import SnapshotCache


class SafePoints:
    def __init__(self, session: Session, scope: CancelScope, cache: SnapshotCache) -> None:
        self.counter = session.member.counter
        self.should_stop = False
        self._session, self._scope, self._cache = session, scope, cache

    def consider(self) -> None:
        """Returns if the attempt goes on. The coordinator may change its mind meanwhile."""
        target = self._next_target(None)
        while target and target.action and self.counter.reached >= target.at:
            if target.action == "stop":
                self.should_stop = True
                return
            if recorder := self._cache.recorder:
                if recorder.is_mid_update:  # On all ranks alike; they park in `commit()` instead.
                    break
                recorder.flush()
            nccl.synchronize()  # The abort that follows would spoil work still queued.
            self._session.say(m.Parked(target.serial))
            target = self._next_target(target)
        if threading.get_ident() not in self._scope.atomics:
            self._scope.check()

    def _next_target(self, last: m.Target | None) -> m.Target | None:
        """`None` if the attempt ends first."""

        def is_news(member: Member) -> bool | None:
            return self._scope.stopping or self.counter.target not in (None, last) or None

        while not self._scope.stopping:
            if (target := self.counter.target) not in (None, last):
                return target
            with self._scope.progress.waiting():
                self._session.wait(is_news)
        return None
