"""Inspects and shuts down descriptors that C++ code owns.

Python's `socket` is no help here: wrapping a descriptor may switch it to non-blocking mode.
"""

import contextlib
import ctypes
import ipaddress
import os
import socket
from collections.abc import Callable, Iterable

_libc = ctypes.CDLL(None)


def descriptors(kind: str) -> list[int]:
    """Those whose link in /proc starts with `kind`."""
    found = []
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            if os.readlink(f"/proc/self/fd/{name}").startswith(kind):
                found.append(int(name))
    return found


def _endpoint(ask: Callable[..., int], fd: int) -> tuple[str, int] | None:
    buffer = ctypes.create_string_buffer(128)
    if ask(fd, buffer, ctypes.byref(ctypes.c_uint(128))) != 0:
        return None
    raw, family = buffer.raw, ctypes.c_ushort.from_buffer(buffer).value
    port = int.from_bytes(raw[2:4], "big")
    if family == socket.AF_INET:
        return str(ipaddress.IPv4Address(raw[4:8])), port
    if family == socket.AF_INET6:
        address = ipaddress.IPv6Address(raw[8:24])
        return str(address.ipv4_mapped or address), port
    return None


def peer(fd: int) -> tuple[str, int] | None:
    return _endpoint(_libc.getpeername, fd)


def listening_port(fd: int) -> int | None:
    listens, size = ctypes.c_int(), ctypes.byref(ctypes.c_uint(4))
    _libc.getsockopt(fd, socket.SOL_SOCKET, socket.SO_ACCEPTCONN, ctypes.byref(listens), size)
    local = _endpoint(_libc.getsockname, fd) if listens else None
    return local[1] if local else None


def shut_down(fd: int, still_meant: Callable[[int], bool]) -> None:
    """The owner may close `fd` and the number be reused, so the check runs on a copy."""
    with contextlib.suppress(OSError):
        copy = os.dup(fd)
        try:
            if still_meant(copy):
                _libc.shutdown(copy, socket.SHUT_RDWR)
        finally:
            os.close(copy)


def disown(fds: Iterable[int]) -> None:
    """In a forked child: lets go of the sockets, but keeps their numbers taken."""
    null = os.open(os.devnull, os.O_RDWR)
    for fd in fds:
        with contextlib.suppress(OSError):
            os.dup2(null, fd, inheritable=False)
    os.close(null)


class Reserve:
    """Descriptors set aside, so that an abort works after a function has used up all the others."""

    def __init__(self) -> None:
        self._fds: list[int] = []

    def fill(self) -> None:
        with contextlib.suppress(OSError):
            while len(self._fds) < 4:
                self._fds.append(os.open(os.devnull, os.O_RDONLY))

    def release(self) -> None:
        while self._fds:
            os.close(self._fds.pop())
