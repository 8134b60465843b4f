"""Redirects a loaded library's calls of a function that another library defines."""

import contextlib
import ctypes
import functools
import mmap
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_WORD = ctypes.sizeof(ctypes.c_void_p)
_libc = ctypes.CDLL(None, use_errno=True)


@contextlib.contextmanager
def redirected(library: ctypes.CDLL, name: str, replacement: Any) -> Iterator[None]:
    """Swaps the address in the library's global offset table, if `can_redirect` finds one."""
    slots = _slots(library._name, _address(library[name]))
    before = {slot: ctypes.c_void_p.from_address(slot).value or 0 for slot in slots}
    for slot, is_read_only in slots.items():
        _write(slot, _address(replacement), is_read_only)
    try:
        yield
    finally:
        for slot, is_read_only in slots.items():
            _write(slot, before[slot], is_read_only)


def can_redirect(library: ctypes.CDLL, name: str) -> bool:
    """It cannot if the function is linked statically."""
    return hasattr(library, name) and bool(_slots(library._name, _address(library[name])))


def _write(slot: int, value: int, is_read_only: bool) -> None:
    """The loader makes the table of a hardened library read-only once it has filled it in."""
    page = ctypes.c_void_p(slot - slot % mmap.PAGESIZE), ctypes.c_size_t(mmap.PAGESIZE)
    if is_read_only and _libc.mprotect(*page, mmap.PROT_READ | mmap.PROT_WRITE):
        raise OSError(code := ctypes.get_errno(), f"mprotect: {os.strerror(code)}")
    ctypes.c_void_p.from_address(slot).value = value
    if is_read_only:
        _libc.mprotect(*page, mmap.PROT_READ)


def _address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


@functools.cache
def _slots(path: str, address: int) -> dict[int, bool]:
    """The words in the library's data that held `address` at first, and whether each is read-only.

    The data are its writable mappings, and the part just before them that was relocated.
    """
    slots, wanted, path = dict[int, bool](), bytes(ctypes.c_void_p(address)), os.path.realpath(path)
    lines = os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines()
    own = [words for line in lines if (words := line.split(maxsplit=5))[-1] == path]
    for (span, mode, *_), following in zip(own, [*own[1:], own[-1]], strict=True):
        if mode.startswith("rw") or (mode.startswith("r--") and following[1].startswith("rw")):
            start, end = (int(bound, 16) for bound in span.split("-"))
            data, at = ctypes.string_at(start, end - start), -1
            while (at := data.find(wanted, at + 1)) >= 0:
                slots |= {start + at: mode[1] != "w"} if at % _WORD == 0 else {}
    return slots
