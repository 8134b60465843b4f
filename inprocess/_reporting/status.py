"""What a rank tells `inprocess run`, for which an exit code says too little."""

import contextlib
import os
import threading
from pathlib import Path
from typing import Any, Literal

import msgspec

from inprocess._membership.transport.job_address import Card

FILE = "_INPROCESS_STANDING_FILE"
KEPT = "_INPROCESS_KEPT"
REPLACES = "_INPROCESS_REPLACES"
"""For a replacement, the file in which its launcher keeps the job's card."""


class Standing(msgspec.Struct, frozen=True):
    calls: int = 0
    outcome: Literal["", "completed", "ended", "refused"] = ""
    """Of the last call. `ended` is said of the job, and `refused` of any successor in this rank."""
    joined: bool = False
    card: Card | None = None
    preemption: int = 0
    seen: tuple[str, ...] = ()
    """The devices and links that were once up."""


def read(path: Path) -> Standing:
    lines = path.read_bytes().split(b"\n")[:-1]
    return msgspec.json.decode(lines[-1], type=Standing) if lines else Standing()


def append(path: Path, standing: Standing) -> None:
    with path.open("ab") as file:
        file.write(msgspec.json.encode(standing) + b"\n")


class Teller:
    def __init__(self) -> None:
        self._path = Path(path) if (path := os.environ.get(FILE)) else None
        self._lock, self.standing = threading.Lock(), Standing()
        with contextlib.suppress(OSError):
            self.standing = read(self._path) if self._path else self.standing

    def tell(self, **changes: Any) -> None:
        with self._lock, contextlib.suppress(OSError):
            before, self.standing = self.standing, msgspec.structs.replace(self.standing, **changes)
            if self._path and self.standing != before:
                append(self._path, self.standing)
