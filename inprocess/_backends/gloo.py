"""Frees the threads that wait in Gloo, which has no abort.

Shutting its sockets down fails most waits. It misses three, which then last for the group's whole
timeout: a transfer that was under way (Gloo fails only those yet to start), `recv` from any source,
and a connection that the peer never made. In each, a thread sleeps inside a Gloo object, which is
then told to fail. So is a connection that never reads as far as the shutdown, because the buffer
for its next message has been freed. Waiting on a thread that can be abandoned was rejected: DDP
waits in C++, and the stranded thread would pin its group, its tensors and its sockets.

An object is failed only while something keeps it alive: a connection, by a group that is held
here; any other, by a sleeper that nothing can wake. With `fail_gloo_waits` off, or on a build of
torch that lacks one of the symbols, nothing is failed and `hard_timeout` remains the backstop.
"""

import os
import threading
import time
from typing import Any

import torch.distributed as dist

from inprocess._backends import gloo_objects as objects
from inprocess._backends import safeguards
from inprocess._backends.backend import Backend, Host
from inprocess._backends.gloo_objects import ABORTED, LISTENER, PAIR, Socket
from inprocess._interfaces.participant import Endpoint
from inprocess._os import sockets
from inprocess.state import State

_LINGER = 0.02
_TIMEOUT_MARGIN = 2.0
"""A wait that times out sooner than this is left to do so, since it then frees its object."""


class Gloo(Backend):
    """Acts on groups made after it, and leaves earlier ones, and all other sockets, alone."""

    BROKEN = (
        rf"gloo/transport/|Gloo connectFullMesh failed|{ABORTED}"
        r"|failed to pass monitoredBarrier|Application timeout caused pair closure"
    )

    def __init__(self, host: Host) -> None:
        self._may_fail = host.config.fail_gloo_waits and not safeguards.missing_for_gloo()
        self._old_sockets = {socket.inode for socket in objects.watched()}
        self._old_threads = set(os.listdir("/proc/self/task")) - {_own_task()}
        self._held: set[Any] = set()
        self._listeners: set[int] = set()
        self._earlier: set[int] = set()
        """The listeners that this attempt's abort has seen, and those of the attempts before."""
        self._shut_at: dict[Socket, float] = {}
        self._sleepers: dict[tuple[str, int], float] = {}
        self._lock = threading.Lock()

    def begin(self, state: State, store: Endpoint) -> None:
        self._earlier, self._listeners = self._earlier | self._listeners, set()

    def track(self, native: Any) -> None:
        if isinstance(native, dist.ProcessGroupGloo):
            safeguards.warn_of(safeguards.missing_for_gloo)
            with self._lock:
                self._held.add(native)

    def forget(self, native: Any) -> None:
        with self._lock:
            self._held.discard(native)

    def abort(self, devices: bool) -> bool:
        with self._lock:
            watched = [s for s in objects.watched() if s.inode not in self._old_sockets]
            now, listening = time.monotonic(), {s.inode for s in watched if s.kind == LISTENER}
            self._earlier &= listening
            self._listeners |= listening - self._earlier
            self._shut_at = {s: self._shut_at.get(s, now) for s in watched if s.kind != LISTENER}
            for socket, since in self._shut_at.items():
                sockets.shut_down(socket.fd, socket.owns)
                if socket.kind == PAIR and now - since > _LINGER and self._is_held(socket, watched):
                    objects.fail(PAIR, socket.address)
            if self._shut_at:
                self._sleepers = {}
                return True
            return self._may_fail and self._wake_stranded(watched, now)

    def _is_held(self, pair: Socket, watched: list[Socket]) -> bool:
        """Each device has one listener. If the held groups account for all, there is no other."""
        ours = {s.epoll for s in watched if s.kind == LISTENER and s.inode in self._listeners}
        devices = sum(len(native.options._devices) for native in self._held)
        return self._may_fail and pair.epoll in ours and len(self._listeners) == devices

    def _wake_stranded(self, listeners: list[Socket], now: float) -> bool:
        """Fails one sleeper's object. With no socket left, only its timeout could wake it."""
        tasks = set(os.listdir("/proc/self/task")) - self._old_threads
        sleepers = sorted(filter(None, map(objects.sleeps_in, tasks)))
        before, self._sleepers = self._sleepers, {}
        if listeners and any(sleeper.kind == PAIR for sleeper in sleepers):
            # Gloo would hand a late connection to the failed pair, and then end the process.
            for listener in listeners:
                objects.deafen(listener)
            return True
        self._sleepers = {sleeper[:2]: before.get(sleeper[:2], now) for sleeper in sleepers}
        for kind, address, timeout_at in sleepers:
            # Seen twice, so not merely passing. A handshake may be between two of its steps.
            stranded = now - self._sleepers[kind, address] > (_LINGER if kind == PAIR else 0)
            if stranded and now < timeout_at - _TIMEOUT_MARGIN:
                objects.fail(kind, address, until=timeout_at - _TIMEOUT_MARGIN)
                self._sleepers = {}  # That may wake others, so all are looked at afresh.
                break
        return bool(sleepers)


def _own_task() -> str:
    return os.readlink("/proc/thread-self").rpartition("/")[2]
