"""Redirects a loaded library's calls of a function that another library defines."""

import contextlib
import ctypes
import functools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_WORD = ctypes.sizeof(ctypes.c_void_p)


@contextlib.contextmanager
def redirected(library: ctypes.CDLL, name: str, replacement: Any) -> Iterator[None]:
    """Swaps the address in the library's global offset table.

    Nothing changes if the function is linked statically, or if the table is read-only.
    """
    found = _slots(library._name, _address(library[name]))
    slots = [ctypes.c_void_p.from_address(slot) for slot in found]
    before = [slot.value for slot in slots]
    for slot in slots:
        slot.value = _address(replacement)
    try:
        yield
    finally:
        for slot, value in zip(slots, before, strict=True):
            slot.value = value


def _address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


@functools.cache
def _slots(path: str, address: int) -> list[int]:
    """The words in the library's writable data that held `address` when this was first asked."""
    slots, wanted, path = [], bytes(ctypes.c_void_p(address)), os.path.realpath(path)
    for line in os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines():
        span, mode, *_, file = line.split(maxsplit=5)
        if file == path and mode.startswith("rw"):
            start, end = (int(bound, 16) for bound in span.split("-"))
            data, at = ctypes.string_at(start, end - start), -1
            while (at := data.find(wanted, at + 1)) >= 0:
                slots += [start + at] if at % _WORD == 0 else []
    return slots
