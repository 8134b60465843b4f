"""Frees the threads that wait in Gloo, which has no abort.

Shutting its sockets down fails most waits. It misses three, which then last for the group's whole
timeout: a transfer that was under way (Gloo fails only those yet to start), `recv` from any source,
and a connection that the peer never made. In each, a thread sleeps on a condition variable inside
a Gloo object. /proc says which address a thread sleeps on; the object around it is found by its
vtable, and is told to fail through Gloo's own exported methods. So is a connection that
never reads as far as the shutdown, because the buffer for its next message has been freed.

Waiting on a thread that can be abandoned was rejected: DDP waits in C++, and the stranded thread
would pin its group, its tensors and its sockets. Memory is read through /proc/self/mem, where a bad
address is an error and not a crash. If anything here does not match, nothing is called, and
`hard_timeout` remains the backstop.
"""

import contextlib
import ctypes
import functools
import os
import re
import select
import struct
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

from inprocess._os import sockets

_TCP = "N4gloo9transport3tcp"
_PAIR, _BUFFER, _LISTENER = f"{_TCP}4PairE", f"{_TCP}13UnboundBufferE", f"{_TCP}8ListenerE"
_HANDSHAKES = "16ConnectOperationE", "18ReadValueOperationIlEE", "19WriteValueOperationIlEE"
_HANDLERS = {_PAIR, _LISTENER, *(_TCP + name for name in _HANDSHAKES)}
_CLOSE_PAIR = "_ZN4gloo9transport3tcp4Pair5closeEv"
_FAIL_BUFFER = (
    "_ZN4gloo9transport3tcp13UnboundBuffer15signalExceptionENSt15__exception_ptr13exception_ptrE"
)
_FUTEX = {"x86_64": "202", "aarch64": "98"}.get(os.uname().machine)
_LARGEST_OBJECT = 2048
_LINGER = 0.02
_WATCHED = re.compile(r"tfd:\s*(\d+) events:\s*(\w+) data:\s*(\w+) .* ino:(\w+)")

ABORTED = "inprocess: this Gloo operation was aborted, because the attempt has ended"


class _Socket(NamedTuple):
    """One that Gloo waits on, and the object that handles it. A pair is a connection to a peer."""

    epoll: int
    fd: int
    inode: int
    kind: str
    address: int

    def owns(self, fd: int) -> bool:
        return os.fstat(fd).st_ino == self.inode


class Gloo:
    """Acts on groups made after it, and leaves earlier ones, and all other sockets, alone."""

    def __init__(self) -> None:
        self._old_sockets = {socket.inode for socket in _watched()}
        self._old_threads = set(os.listdir("/proc/self/task")) - {_own_task()}
        self._shut_at: dict[_Socket, float] = {}
        self._sleepers: dict[tuple[str, int], float] = {}
        self._lock = threading.Lock()
        vtables()  # Now, and not in the first restart.

    def break_waits(self) -> bool:
        """One round. Returns whether it found nothing left to break."""
        with self._lock:
            watched = [socket for socket in _watched() if socket.inode not in self._old_sockets]
            now = time.monotonic()
            self._shut_at = {s: self._shut_at.get(s, now) for s in watched if s.kind != _LISTENER}
            for socket, since in self._shut_at.items():
                sockets.shut_down(socket.fd, socket.owns)
                lingers = socket.kind == _PAIR and now - since > _LINGER
                if lingers and vtables() and socket in _watched():
                    _fail(_PAIR, socket.address)
            if self._shut_at:
                self._sleepers = {}
                return False
            return self._wake_stranded(watched, now)

    def _wake_stranded(self, listeners: list[_Socket], now: float) -> bool:
        """With no socket left, nothing else can wake a sleeper and free its object under us."""
        tasks = set(os.listdir("/proc/self/task")) - self._old_threads
        sleepers = {found for task in tasks if (found := _sleeps_in(task))}
        before, self._sleepers = self._sleepers, {}
        if listeners and any(kind == _PAIR for kind, _ in sleepers):
            # Gloo would hand a late connection to the failed pair, and then end the process.
            for listener in listeners:
                _deafen(listener)
            return False
        for sleeper in sleepers:
            since = before.get(sleeper, now)
            # Seen twice, so not merely passing. A handshake may be between two of its steps.
            if now - since > (_LINGER if sleeper[0] == _PAIR else 0):
                _fail(*sleeper)
            else:
                self._sleepers[sleeper] = since
        return not sleepers


def _own_task() -> str:
    return os.readlink("/proc/thread-self").rpartition("/")[2]


def _read(path: str) -> str:
    """Without `open()`, whose extra system calls each hand the GIL to another thread."""
    file = os.open(path, os.O_RDONLY)
    try:
        return b"".join(iter(lambda: os.read(file, 1 << 16), b"")).decode()
    finally:
        os.close(file)


def _peek(address: int, size: int) -> bytes:
    memory = os.open("/proc/self/mem", os.O_RDONLY)
    try:
        return os.pread(memory, size, address)
    finally:
        os.close(memory)


def _word(address: int) -> int:
    return int(struct.unpack("P", _peek(address, 8))[0])


def _object_around(handler: int) -> tuple[str, int] | None:
    try:
        kind, offset = _type_of(_word(handler))
    except (OSError, OverflowError, struct.error):
        return None
    return (kind, handler + offset) if kind in _HANDLERS else None


@functools.lru_cache(maxsize=64)
def _type_of(vtable: int) -> tuple[str, int]:
    """The two words before a vtable give the offset of the whole object, and its type."""
    offset, kind = struct.unpack("qP", _peek(vtable - 16, 16))
    return _peek(_word(kind + 8), 64).partition(b"\0")[0].decode("latin-1"), offset


def _watched() -> list[_Socket]:
    """Gloo gives epoll the address of the object that handles each socket."""
    return [socket for epoll in sockets.descriptors() for socket in _watched_by(epoll)]


def _watched_by(epoll: int) -> list[_Socket]:
    try:
        if os.readlink(f"/proc/self/fd/{epoll}") != "anon_inode:[eventpoll]":
            return []
        entries = _WATCHED.findall(_read(f"/proc/self/fdinfo/{epoll}"))
    except OSError:
        return []
    return [
        _Socket(epoll, int(fd), int(inode, 16), *found)
        for fd, events, handler, inode in entries
        if int(events, 16) & (select.EPOLLIN | select.EPOLLOUT) and int(handler, 16) != int(fd)
        if (found := _object_around(int(handler, 16)))
    ]


def _deafen(listener: _Socket) -> None:
    """Gloo ends the process if its listener is shut down or unregistered; this asks for no event.

    The handler's address is lost, and is not needed again. The epoll descriptor's number may be
    reused, so the check runs on a copy.
    """
    with contextlib.suppress(OSError), select.epoll.fromfd(os.dup(listener.epoll)) as epoll:
        if listener._replace(epoll=epoll.fileno()) in _watched_by(epoll.fileno()):
            epoll.modify(listener.fd, 0)


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so"), os.RTLD_NOLOAD)


def _symbol(name: str) -> int:
    return ctypes.cast(_library()[name], ctypes.c_void_p).value or 0


def _call(name: str, *arguments: int) -> int:
    function: Callable[..., int] = ctypes.CFUNCTYPE(
        ctypes.c_size_t, *[ctypes.c_size_t] * len(arguments)
    )(_symbol(name))
    return function(*arguments)


@functools.cache
def vtables() -> dict[int, str]:
    """What the first word of each kind of object holds. Empty if this torch hides a symbol."""
    try:
        _symbol(_CLOSE_PAIR), _symbol(_FAIL_BUFFER), _exception()
        return {_symbol(f"_ZTV{kind}") + 16: kind for kind in (_PAIR, _BUFFER)}
    except (AttributeError, OSError):
        return {}


def _sleeps_in(task: str) -> tuple[str, int] | None:
    try:
        call = _read(f"/proc/self/task/{task}/syscall").split()
        # Condition variables wait with FUTEX_WAIT_BITSET; a thread that waits for a mutex does not.
        if call[0] != _FUTEX or int(call[2], 16) & 0x7F != 9:
            return None
        futex = int(call[1], 16) & ~7
        words = _words_before(futex)
    except (OSError, IndexError):
        return None
    if (known := vtables()).keys().isdisjoint(words):
        return None
    for distance, word in enumerate(reversed(words), 1):
        if kind := known.get(word):
            start = futex - 8 * distance
            size = ctypes.CDLL(None).malloc_usable_size(ctypes.c_void_p(start))
            return (kind, start) if futex < start + size else None
    return None


def _words_before(address: int) -> "memoryview[int]":
    try:
        return memoryview(_peek(address - _LARGEST_OBJECT, _LARGEST_OBJECT)).cast("P")
    except OSError:  # The page before is not mapped.
        return memoryview(_peek(address & ~4095, address & 4095)).cast("P")


def _fail(kind: str, address: int) -> None:
    if kind == _PAIR:
        _call(_CLOSE_PAIR, address)
    else:
        argument = _exception_ptr(_exception())
        _call(_FAIL_BUFFER, address, ctypes.addressof(argument))


def _exception_ptr(exception: int) -> ctypes.c_void_p:
    pointer = ctypes.c_void_p()
    _call("_ZNSt15__exception_ptr13exception_ptrC1EPv", ctypes.addressof(pointer), exception)
    return pointer


@functools.cache
def _exception() -> int:
    """A `std::runtime_error` that is never freed."""
    exception, text = (
        _call("__cxa_allocate_exception", 64),
        ctypes.create_string_buffer(ABORTED.encode()),
    )
    _call("_ZNSt13runtime_errorC1EPKc", exception, ctypes.addressof(text))
    _call("__cxa_init_primary_exception", exception, _symbol("_ZTISt13runtime_error"), 0)
    _exception_ptr(exception)
    return exception
