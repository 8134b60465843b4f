"""Runs a node on real links and a real clock, and lets other threads talk to it."""

import contextlib
import math
import socket
import threading
import time
import traceback
from collections.abc import Callable
from typing import Protocol, TypeVar

from inprocess._membership.protocol import messages as m
from inprocess._membership.protocol.member import Contacts, Local, Member
from inprocess._membership.protocol.node import Node
from inprocess._membership.protocol.rules import Rules
from inprocess._membership.protocol.timing import PAUSE, Timing
from inprocess._membership.transport.links import Links
from inprocess.exception import InternalError

T = TypeVar("T")

_TICK = PAUSE / 3


class Observer(Protocol):
    def changed(self, member: Member) -> None:
        """Called under the session's lock after every step."""

    def resumed(self) -> None:
        """This process was stopped or busy for a while, and has news to read."""


class Session:
    def __init__(
        self,
        listener: socket.socket,
        job: str,
        local: Local,
        contacts: Contacts,
        timing: Timing,
        rules: Rules,
        observer: Observer,
    ) -> None:
        self.links = Links(listener, job, timing)
        self._observer = observer
        self._lock = threading.RLock()
        self._news = threading.Condition(self._lock)
        self._node = Node(local, contacts, timing, rules, self.links, time.monotonic())
        self._wakes_at = -math.inf
        self._closing = False
        self._crash: str | None = None
        self._thread = threading.Thread(target=self._run, name="inprocess-links", daemon=True)
        self._thread.start()

    @property
    def member(self) -> Member:
        return self._node.member

    @property
    def behind(self) -> bool:
        return time.monotonic() - self._node.awake > PAUSE and self._thread.is_alive()

    def say(self, message: m.Message) -> None:
        with self._lock:
            if not self._closing:
                self._node.say(message, time.monotonic())
                self._publish()
                if self._node.due() < self._wakes_at:
                    self.links.wake()

    def refresh(self) -> None:
        with self._lock:
            self._publish()

    def wait(self, answer: Callable[[Member], T | None], timeout: float = math.inf) -> T | None:
        """Waits for an answer that is not `None`. The protocol's own deadlines bound that."""
        deadline = time.monotonic() + timeout
        while True:
            with self._lock:
                if (found := answer(self.member)) is not None:
                    return found
                if self._crash:
                    raise InternalError(f"The membership thread failed:\n{self._crash}")
                if (left := deadline - time.monotonic()) <= 0:
                    return None
                self._news.wait(min(left, _TICK))

    def close(self) -> None:
        """A clean close says "dead", which is untrue of one who may be back for a later call."""
        try:
            with contextlib.suppress(InternalError):
                self.wait(lambda _: None if self._node.lingering else True)
        finally:
            self._closing = True
            self.links.wake()
            self._thread.join(PAUSE)
            self.links.close(reset=isinstance(self.member.verdict, m.Release | m.End))

    def _run(self) -> None:
        try:
            while not self._closing:
                self._step()
        except BaseException:
            with self._lock:
                self._crash = traceback.format_exc()
                self.member.fail("lost its membership thread", time.monotonic())
                self._publish()

    def _step(self) -> None:
        node, began = self._node, time.monotonic()
        ready = self.links.wait(0 if self.behind else max(0.0, self._wakes_at - began))
        if self.behind:
            self._observer.resumed()
        with self._lock:
            if self._closing:
                return
            if self.behind:  # The kernel kept the lease up meanwhile, and knows until when.
                self.member.renew(time.monotonic() - self.links.quiet_for(self.member.link, True))
            for link, what in self.links.events(ready, time.monotonic()):
                if what is None:
                    node.opened(link, time.monotonic())
                elif isinstance(what, str):
                    node.lost(link, what, time.monotonic())
                else:
                    node.received(link, what, time.monotonic())
            self.member.renew(time.monotonic() - self.links.quiet_for(self.member.link))
            # After a pause, `ready` is old: no deadline counts until the links are read afresh.
            if (now := time.monotonic()) - began < PAUSE and node.due() <= now:
                node.tick(now)
            self._publish()
            node.awake = began
            self._wakes_at = min(node.due(), now + _TICK)

    def _publish(self) -> None:
        self._observer.changed(self.member)
        self._news.notify_all()
