"""Inspects and shuts down descriptors that C++ code owns.

Python's `socket` is no help here: wrapping a descriptor may switch it to non-blocking mode.
"""

import contextlib
import ctypes
import os
import socket
import sys
from collections.abc import Callable, Iterable

_libc = ctypes.PyDLL(None)  # None of these calls blocks, so handing the GIL over would only cost.
_Address = ctypes.c_char * 28  # A `sockaddr_in6`.


def descriptors() -> list[int]:
    """Of every kind. What follows answers `None` for any that is not an internet socket."""
    return list(map(int, os.listdir("/proc/self/fd")))


def _endpoint(ask: Callable[..., int], fd: int) -> tuple[str, int] | None:
    if ask(fd, address := _Address(), ctypes.byref(ctypes.c_uint(len(address)))) != 0:
        return None
    raw = address.raw
    family, port = int.from_bytes(raw[:2], sys.byteorder), int.from_bytes(raw[2:4], "big")
    if family == socket.AF_INET:
        return socket.inet_ntoa(raw[4:8]), port
    if family == socket.AF_INET6:
        return socket.inet_ntop(family, raw[8:24]).removeprefix("::ffff:"), port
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
