"""One non-blocking TCP connection that carries lines."""

import contextlib
import errno
import math
import select
import socket
import struct
import time
from typing import NamedTuple

from inprocess._membership.protocol.messages import Break
from inprocess._membership.protocol.timing import PROBE

_LONGEST_USER_TIMEOUT = 2**31 - 1
_TCP_INFO = struct.Struct("B23xI24xII80xI")
_ESTABLISHED = 1


class _Info(NamedTuple):
    """Fields of Linux's `tcp_info`. Ages are in milliseconds."""

    state: int
    unacked: int
    last_data_recv: int
    last_ack_recv: int
    segs_in: int


class Wire:
    """A socket with its buffers. `ended` says how it broke."""

    def __init__(self, sock: socket.socket, poller: select.epoll, limit: int) -> None:
        sock.setblocking(False)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.fd = sock.fileno()
        self.limit = limit
        self.ended: Break | None = None
        self.overflowed = False
        self._sock, self._poller = sock, poller
        self._incoming, self._outgoing = bytearray(), bytearray()
        self._watching = select.EPOLLIN
        self._error: int | None = None
        self._segments, self._sending = 0, False
        self._answered, self._arrived = -math.inf, time.monotonic()

    def watch(self) -> None:
        self._poller.register(self.fd, self._watching)

    def connect(self, address: str, port: int) -> None:
        if (code := self._sock.connect_ex((address, port))) not in (0, errno.EINPROGRESS):
            self._fail(code)
        self.watch()

    def keep_alive(self, silence: float) -> None:
        """Has the kernel find a silent host, however busy Python is at either end."""
        self._sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in (
            (socket.TCP_KEEPIDLE, PROBE),
            (socket.TCP_KEEPINTVL, PROBE),
            (socket.TCP_USER_TIMEOUT, int(min(silence * 1000, _LONGEST_USER_TIMEOUT))),
        ):
            self._sock.setsockopt(socket.IPPROTO_TCP, option, value)

    @property
    def established(self) -> bool:
        return self._info().state == _ESTABLISHED

    def last_answer(self) -> float:
        """When the other end's kernel last acknowledged anything. A pause in here reads early."""
        self._answered = max(self._answered, time.monotonic() - self._info().last_ack_recv / 1000)
        return self._answered

    def last_contact(self) -> float:
        """A time such that the other end's last answer from here came within `SKEW` after it.

        The kernel counts the other end's probes but does not time them, so they date from the first
        call that sees them. Data that is still being sent may arrive there at any time.
        """
        info, now = self._info(), time.monotonic()
        was_sending, self._sending = self._sending, info.unacked > 0 and info.state == _ESTABLISHED
        if info.segs_in != self._segments or self._sending or was_sending:
            self._segments, self._arrived = info.segs_in, now
        return max(now - info.last_ack_recv / 1000, self._arrived - PROBE)

    def data_age(self) -> float:
        """Seconds since the last data arrived, however recently it was read."""
        return self._info().last_data_recv / 1000

    def _info(self) -> _Info:
        info = self._sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
        return _Info._make(_TCP_INFO.unpack(info))

    def write(self, data: bytes = b"") -> None:
        """Sends what it can; the rest goes when this is called again."""
        self._outgoing += data
        if not self._outgoing or self.ended:
            return
        try:
            del self._outgoing[: self._sock.send(self._outgoing, socket.MSG_NOSIGNAL)]
        except BlockingIOError:
            pass
        except OSError as error:
            self._outgoing.clear()
            self._error = error.errno  # The next read reports it, after the last words.
        wanted = select.EPOLLIN | (select.EPOLLOUT if self._outgoing else 0)
        if wanted != self._watching:
            self._watching = wanted
            self._poller.modify(self.fd, wanted)

    def read(self) -> list[bytes]:
        """Returns the lines that have arrived. One over `limit` ends the connection."""
        while not self.ended and len(self._incoming) <= self.limit:
            try:
                data = self._sock.recv(1 << 16)
            except BlockingIOError:
                break
            except OSError as error:
                self._fail(error.errno)
                break
            self._incoming += data
            if not data and self._error:
                self._fail(self._error)
            elif not data:
                self.ended = "closed"
        if b"\n" not in self._incoming:
            if len(self._incoming) > self.limit:
                self.ended, self.overflowed = "reset", True
            return []
        *lines, rest = bytes(self._incoming).split(b"\n")
        self._incoming = bytearray(rest)
        return lines

    def close(self, reset: bool) -> None:
        if self._sock.fileno() < 0:
            return
        with contextlib.suppress(OSError):
            self._poller.unregister(self.fd)
            if reset:
                self._sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            else:
                self._sock.shutdown(socket.SHUT_WR)  # Also if a child still holds a copy.
        self._sock.close()

    def _fail(self, code: int | None) -> None:
        # A connection that timed out reports the last ICMP error that it saw, if any.
        cut = code in (errno.ECONNRESET, errno.ECONNABORTED, errno.EPIPE)
        self.ended = "reset" if cut else "silent"
