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

import ctypes
import functools
import os
import re
import struct
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

from inprocess import _sockets

_PAIR, _BUFFER = "N4gloo9transport3tcp4PairE", "N4gloo9transport3tcp13UnboundBufferE"
_CLOSE_PAIR = "_ZN4gloo9transport3tcp4Pair5closeEv"
_FAIL_BUFFER = (
    "_ZN4gloo9transport3tcp13UnboundBuffer15signalExceptionENSt15__exception_ptr13exception_ptrE"
)
_FUTEX = {"x86_64": "202", "aarch64": "98"}.get(os.uname().machine)
_LARGEST_OBJECT = 2048
_LINGER = 0.02
_WATCHED = re.compile(r"tfd:\s*(\d+) .* data:\s*(\w+) .* ino:(\w+)")

ABORTED = "inprocess: this Gloo operation was aborted, because the attempt has ended"


class _Pair(NamedTuple):
    """Gloo's end of a connection to one peer."""

    fd: int
    inode: int
    address: int

    def owns(self, fd: int) -> bool:
        return os.fstat(fd).st_ino == self.inode


class Gloo:
    """Acts on groups made after it, and leaves earlier ones, and all other sockets, alone."""

    def __init__(self) -> None:
        self._old_sockets = {pair.inode for pair in _pairs()}
        self._old_threads = set(os.listdir("/proc/self/task")) - {_own_task()}
        self._shut_at: dict[_Pair, float] = {}
        self._sleepers: set[tuple[str, int]] = set()
        self._lock = threading.Lock()
        vtables()  # Now, and not in the first restart.

    def break_waits(self) -> bool:
        """One round. Returns whether it found nothing left to break."""
        with self._lock:
            pairs = [pair for pair in _pairs() if pair.inode not in self._old_sockets]
            now = time.monotonic()
            self._shut_at = {pair: self._shut_at.get(pair, now) for pair in pairs}
            for pair, since in self._shut_at.items():
                _sockets.shut_down(pair.fd, pair.owns)
                if now - since > _LINGER and vtables() and pair in _pairs():
                    _fail(_PAIR, pair.address)
            if pairs:
                self._sleepers = set()
                return False
            return self._wake_stranded()

    def _wake_stranded(self) -> bool:
        """With no socket left, nothing else can wake a sleeper and free its object under us."""
        tasks = set(os.listdir("/proc/self/task")) - self._old_threads
        sleepers = {found for task in tasks if (found := _sleeps_in(task))}
        for kind, address in sleepers & self._sleepers:  # Seen twice, so not merely passing.
            _fail(kind, address)
        self._sleepers = sleepers - self._sleepers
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


def _pair_around(handler: int) -> int | None:
    try:
        offset = _offset_of_pair(_word(handler))
    except (OSError, OverflowError, struct.error):
        return None
    return None if offset is None else handler + offset


@functools.lru_cache(maxsize=64)
def _offset_of_pair(vtable: int) -> int | None:
    """The two words before a vtable give the offset of the whole object, and its type."""
    offset, kind = struct.unpack("qP", _peek(vtable - 16, 16))
    return int(offset) if _peek(_word(kind + 8), len(_PAIR)) == _PAIR.encode() else None


def _pairs() -> list[_Pair]:
    """Gloo gives epoll the address of the object that handles each socket."""
    found = []
    for epoll in _sockets.descriptors():
        for fd, handler, inode in _watched_by(epoll):
            if int(handler, 16) != int(fd) and (address := _pair_around(int(handler, 16))):
                found.append(_Pair(int(fd), int(inode, 16), address))
    return found


def _watched_by(fd: int) -> list[tuple[str, str, str]]:
    try:
        is_epoll = os.readlink(f"/proc/self/fd/{fd}") == "anon_inode:[eventpoll]"
        return _WATCHED.findall(_read(f"/proc/self/fdinfo/{fd}")) if is_epoll else []
    except OSError:
        return []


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
