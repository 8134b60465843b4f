"""Links between processes, over TCP.

A link is two connections. The mail carries messages as JSON lines. The lifeline stays idle, for
two reasons: a process that dies with unread data resets the connection, which a firewall can do
too, while an idle one is closed cleanly; and only on an idle connection does the kernel count its
timeout from the start of the silence.
"""

import itertools
import math
import os
import select
import socket
from collections.abc import Callable, Iterator

import attrs
import msgspec

from inprocess._membership.protocol import messages as m
from inprocess._membership.protocol.timing import PROBE, Timing
from inprocess._membership.transport.wire import Wire
from inprocess._os.addresses import family

_LONGEST_UP, _LONGEST_DOWN = 1 << 22, 1 << 28
_GREETING_TIME = 10.0
_SAMPLES_A_SECOND = 2000
"""Bounds a coordinator's work. With more links, it dates their probes later and waits longer."""

_encode = msgspec.json.Encoder().encode
_decode_up, _decode_down = msgspec.json.Decoder(m.Up).decode, msgspec.json.Decoder(m.Down).decode

Event = tuple[int, m.Message | m.Break | None]
"""A link, and what came of it. `None` says that another process opened it.

A link that has ended is forgotten once its event has been taken.
"""


@attrs.define(eq=False)
class _Link:
    """The two connections to one process."""

    number: int
    dialled: bool
    lifeline: Wire | None = None
    mail: Wire | None = None
    early: list[bytes] = attrs.Factory(list)
    """The one message that a dialler may send before both connections are accepted."""


class Links:
    """Every link of one process. Only `wake` may be called from another thread.

    `welcomed` gets the lifeline's descriptor of each link between a coordinator and a member.
    """

    def __init__(
        self,
        listener: socket.socket | None,
        job: str,
        timing: Timing,
        welcomed: Callable[[int], None] = lambda lifeline: None,
    ) -> None:
        self._listener, self._timing, self._welcomed = listener, timing, welcomed
        self._greeting = f"inprocess/{m.VERSION} {job}".encode()
        self._poller = select.epoll()
        self._bell = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._poller.register(self._bell, select.EPOLLIN)
        if listener:
            listener.setblocking(False)
            self._poller.register(listener, select.EPOLLIN)
        self._numbers = itertools.count(1)
        self._links: dict[int, _Link] = {}
        self._wires: dict[int, tuple[Wire, _Link | None]] = {}
        self._halves: dict[bytes, _Link] = {}
        self._expiry: dict[Wire | _Link, float] = {}
        self._failed: list[int] = []
        self._accept_at, self._sample_at = math.inf, -math.inf

    def descriptors(self) -> list[int]:
        return [*([self._listener.fileno()] if self._listener else []), *self._wires]

    def dial(self, peer: m.Peer) -> int:
        link, nonce = _Link(next(self._numbers), dialled=True), os.urandom(8).hex().encode()
        self._links[link.number] = link
        try:
            link.lifeline = self._connect(peer, link, nonce + b" lifeline\n")
            link.mail = self._connect(peer, link, nonce + b" mail\n")
        except OSError:
            self._failed.append(link.number)
        return link.number

    def send(self, link: int, message: m.Message) -> None:
        if link in self._links and (mail := self._links[link].mail):
            self._note_welcome(self._links[link], message)
            mail.write(_encode(message) + b"\n")

    def drop(self, link: int) -> None:
        if link in self._links:
            self._forget(self._links[link])

    def is_established(self, link: int) -> bool:
        return bool((lifeline := self._lifeline(link)) and lifeline.established)

    def last_answer(self, link: int) -> float:
        return lifeline.last_answer() if (lifeline := self._lifeline(link)) else -math.inf

    def last_contact(self, link: int) -> float:
        return lifeline.last_contact() if (lifeline := self._lifeline(link)) else -math.inf

    def mail_age(self, link: int) -> float:
        """Seconds since the last message arrived."""
        mail = self._links[link].mail if link in self._links else None
        return mail.data_age() if mail else 0.0

    def wake(self) -> None:
        os.eventfd_write(self._bell, 1)

    def wait(self, timeout: float) -> list[int]:
        return [fd for fd, _ in self._poller.poll(0 if self._failed else timeout, 1 << 16)]

    def events(self, ready: list[int], now: float) -> Iterator[Event]:
        for fd in ready:
            if fd == self._bell:
                os.eventfd_read(fd)
            elif self._listener and fd == self._listener.fileno():
                self._accept(self._listener, now)
            elif fd in self._wires:
                wire, link = self._wires[fd]
                wire.write()
                yield from self._read(link, wire, now) if link else self._greet(wire, now)
        yield from self._expire(now)
        if now >= self._sample_at:
            self._sample_at = now + max(PROBE / 2, len(self._links) / _SAMPLES_A_SECOND)
            for number in self._links:
                self.last_contact(number)

    def close(self, reset: bool) -> None:
        if self._listener:
            self._listener.close()
        for wire, _ in self._wires.values():
            wire.close(reset)
        self._wires.clear()
        self._links.clear()
        self._poller.close()
        os.close(self._bell)

    def _lifeline(self, link: int) -> Wire | None:
        return self._links[link].lifeline if link in self._links else None

    def _connect(self, peer: m.Peer, link: _Link, greeting: bytes) -> Wire:
        sock = socket.socket(family(peer.address))
        wire = Wire(sock, self._poller, _LONGEST_DOWN)
        self._wires[wire.fd] = wire, link
        if link.lifeline is None:
            wire.keep_alive(self._timing.silence)
        wire.connect(peer.address, peer.port)
        wire.write(self._greeting + b" " + greeting)
        return wire

    def _accept(self, listener: socket.socket, now: float) -> None:
        while True:
            try:
                sock = listener.accept()[0]
            except BlockingIOError:
                return
            except ConnectionError:
                continue
            except OSError:  # Out of descriptors: rest until some idle connections have expired.
                self._poller.modify(listener, 0)
                self._accept_at = now + 0.1
                return
            wire = Wire(sock, self._poller, limit=256)
            wire.watch()
            self._wires[wire.fd] = wire, None
            self._expiry[wire] = now + _GREETING_TIME

    def _greet(self, wire: Wire, now: float) -> Iterator[Event]:
        lines = wire.read()
        if not lines and not wire.ended:
            return
        words = lines[0].rsplit(b" ", 2) if len(lines) <= 2 and not wire.ended else []
        if len(words) != 3 or words[0] != self._greeting:
            self._close(wire)
            return
        link = self._halves.setdefault(words[1], _Link(next(self._numbers), dialled=False))
        self._expiry.setdefault(link, now + _GREETING_TIME)
        if words[2] == b"lifeline" and not link.lifeline:
            link.lifeline = wire
            wire.keep_alive(self._timing.silence)
        elif words[2] == b"mail" and not link.mail:
            link.mail, link.early, wire.limit = wire, lines[1:], _LONGEST_UP
        else:
            self._close(wire)
            return
        self._wires[wire.fd] = wire, link
        del self._expiry[wire]
        if link.lifeline and link.mail:
            del self._halves[words[1]], self._expiry[link]
            self._links[link.number] = link
            yield link.number, None
            if link.early and link.mail:
                yield from self._read_mail(link, link.mail, now)

    def _read(self, link: _Link, wire: Wire, now: float) -> Iterator[Event]:
        if link.number not in self._links:
            link.early += wire.read()
            if wire.ended or len(link.early) > 1:
                self._forget(link)
        elif wire is link.mail:
            yield from self._read_mail(link, wire, now)
        elif wire.read() or wire.ended:
            if link.mail:
                yield from self._read_mail(link, link.mail, now)
            yield from self._end(link, wire.ended or "reset")

    def _read_mail(self, link: _Link, mail: Wire, now: float) -> Iterator[Event]:
        lines, link.early = link.early + mail.read(), []
        for line in lines:
            try:
                message = (_decode_down if link.dialled else _decode_up)(line)
            except (msgspec.DecodeError, RecursionError, UnicodeError):
                yield from self._end(link, "reset")
                return
            if link.number in self._links:
                self._note_welcome(link, message)
                yield link.number, message
        if mail.overflowed:
            yield from self._end(link, "reset")
        elif mail.ended and link.number in self._links:  # The lifeline will say how.
            self._close(mail)
            link.mail, self._expiry[link] = None, now + self._timing.notice

    def _note_welcome(self, link: _Link, message: m.Message) -> None:
        if isinstance(message, m.Welcome) and link.lifeline:
            self._welcomed(link.lifeline.fd)

    def _expire(self, now: float) -> Iterator[Event]:
        if self._listener and now >= self._accept_at:
            self._accept_at = math.inf
            self._poller.modify(self._listener, select.EPOLLIN)
        while self._failed:
            if link := self._links.get(self._failed.pop()):
                yield from self._end(link, "reset")
        for item in [item for item, at in self._expiry.items() if at <= now]:
            if isinstance(item, Wire):
                self._close(item)
            else:
                yield from self._end(item, "reset")

    def _end(self, link: _Link, how: m.Break) -> Iterator[Event]:
        if link.number in self._links:
            yield link.number, how
        self._forget(link)

    def _forget(self, link: _Link) -> None:
        if not self._links.pop(link.number, None) and link in self._expiry:
            self._halves = {nonce: half for nonce, half in self._halves.items() if half is not link}
        self._expiry.pop(link, None)
        for wire in filter(None, (link.lifeline, link.mail)):
            self._close(wire)
        link.lifeline = link.mail = None

    def _close(self, wire: Wire) -> None:
        self._expiry.pop(wire, None)
        self._wires.pop(wire.fd, None)
        wire.close(reset=True)
