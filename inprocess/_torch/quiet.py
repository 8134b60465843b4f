"""Torch's store logs a C++ stack trace when a wait breaks, which on a bystander is noise."""

import contextlib
import ctypes
import os
from collections.abc import Iterator
from pathlib import Path

import torch

from inprocess._interfaces.participant import Participant

_WARNING, _ERROR = 1, 2


def _log_level() -> ctypes.c_int:
    try:
        c10 = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libc10.so"), os.RTLD_NOLOAD)
        return ctypes.c_int.in_dll(c10, "FLAGS_caffe2_log_level")
    except (OSError, ValueError):
        return ctypes.c_int(_WARNING)


class Quiet(Participant):
    """Hides C++ warnings while there is a reason to, unless `TORCH_CPP_LOG_LEVEL` is set."""

    def __init__(self) -> None:
        level = _log_level()
        chosen = os.environ.get("TORCH_CPP_LOG_LEVEL") or level.value != _WARNING
        self._level = ctypes.c_int() if chosen else level
        self._reasons: set[str] = set()

    def abort(self, devices: bool) -> bool:
        self._add("abort")
        return False

    def release(self, aborted: bool) -> None:
        self.clear()

    def _add(self, reason: str) -> None:
        self._reasons.add(reason)
        self._level.value = _ERROR

    def clear(self, reason: str | None = None) -> None:
        self._reasons.difference_update([reason] if reason else list(self._reasons))
        self._level.value = _ERROR if self._reasons else _WARNING

    @contextlib.contextmanager
    def during(self, reason: str) -> Iterator[None]:
        self._add(reason)
        try:
            yield
        finally:
            self.clear(reason)
