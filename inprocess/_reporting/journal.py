"""The journal: its records, and how they are written and read. docs/journal.md has the format."""

import functools
import logging
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal

import attrs
import msgspec

from inprocess import _text
from inprocess._os.threads import Task
from inprocess.state import Outage

FORMAT_VERSION = 2
PATTERN = "journal.*.jsonl"
_LONGEST_LINE = 1 << 26


class Culprit(msgspec.Struct, frozen=True):
    """A launch rank that was blamed."""

    rank: int
    host: str


class Ending(msgspec.Struct, frozen=True):
    """Why the attempt before ended, and the seconds that each phase of the restart took."""

    attempt: int
    cause: Literal["exception", "hang", "loss", "planned", "numerics"]
    description: str
    culprits: tuple[Culprit, ...]
    traceback: str
    places: str
    step: int | None
    outage: dict[str, float]
    """Its phases up to this record."""


class Record(msgspec.Struct, frozen=True, kw_only=True, tag_field="kind", tag=str.lower):
    """One line of the journal."""

    version: int = FORMAT_VERSION
    job: str
    call: int
    group: str = ""
    attempt: int
    time: float


class Started(Record, frozen=True):
    """An attempt has begun."""

    active: tuple[int, ...]
    spares: tuple[int, ...]
    hosts: dict[str, tuple[int, ...]]
    after: Ending | None


class Resumed(Record, frozen=True):
    """Its rank 0 has pinged for the first time."""

    step: int | None
    steps_lost: int | None


class Recovered(Record, frozen=True):
    """Its rank 0 has finished the first step after a restart."""

    outage: dict[str, float]


class Injected(Record, frozen=True):
    """A fault was injected."""

    rank: int
    fault: str


class Verdict(Record, frozen=True):
    """The cause of bad numbers was found."""

    verdict: Literal["transient", "hardware", "data", "drift"]
    step: int
    ranks: tuple[int, ...]
    description: str


class Progress(Record, frozen=True):
    """Where the time has gone so far. The parts add up to the wall time."""

    step: int | None
    seconds: dict[str, float]


class Finding(Record, frozen=True):
    """A process is slow, was tried in another rank, or was evicted for its hardware."""

    finding: Literal["slow", "convicted", "cleared", "evicted"]
    rank: int
    host: str
    description: str
    slowdown: float | None
    cost: float | None


class Ended(Record, frozen=True):
    """The job has ended."""

    completed: bool
    description: str


def phases(outage: Outage) -> dict[str, float]:
    """The seconds of those that have ended."""
    return {name: round(took, 6) for name, took in attrs.asdict(outage).items() if took is not None}


_KINDS: Any = Started | Resumed | Recovered | Injected | Verdict | Progress | Finding | Ended


class Reader:
    """Yields the records of a directory's files, in no order, and some of them twice."""

    def __init__(self, folder: Path) -> None:
        self.files = sorted(path for path in folder.glob(PATTERN) if path.is_file())
        self.damaged: list[str] = []
        """Lines that were passed over. A torn last line is no damage."""

    def __iter__(self) -> Iterator[Record]:
        for path in self.files:
            with path.open(encoding="utf-8-sig", errors="surrogateescape", newline="\n") as file:
                for number, line in enumerate(iter(lambda: file.readline(_LONGEST_LINE), ""), 1):
                    if record := _parse(line, path):
                        yield record
                    elif line.strip() and (line.endswith("\n") or len(line) == _LONGEST_LINE):
                        self.damaged.append(f"{path.name}:{number}")


def _parse(line: str, path: Path) -> Record | None:
    try:
        fields = msgspec.json.decode(line)
        if fields["version"] <= FORMAT_VERSION:
            record: Record = msgspec.convert(_from_version_1(fields), _KINDS)
            return record
    except (msgspec.DecodeError, UnicodeError, RecursionError, LookupError, TypeError):
        return None
    raise ValueError(f"{path} was written by a later release of inprocess. Upgrade to read it.")


def _from_version_1(fields: dict[str, Any]) -> dict[str, Any]:
    """It may give an outage only as `phases`, which had other names."""
    if isinstance(after := fields.get("after"), dict) and not after.get("outage"):
        old = after["phases"]
        agreeing = old["gather"] + old["connect"]
        after["outage"] = {
            "noticing": old["notice"],
            "aborting": old["unwind"],
            "agreeing": agreeing,
        }
    return fields


Callback = Callable[[dict[str, Any]], object]

_PATIENCE = 5.0
_log = logging.getLogger("inprocess")


class Journal:
    """One process's journal. Each has its own file, since appends from hosts can mix on NFS."""

    def __init__(self, folder: str | None, callback: Callback | None, name: str) -> None:
        self.enabled = bool(folder or callback)
        self._path = Path(folder, PATTERN.replace("*", name)).absolute() if folder else None
        self._callback = callback
        self._warn = _warn_once(f"cannot write to journal_dir {folder}")
        self._warn_of_callback = _warn_once("journal_callback failed")
        self._writer = Task("journal", failed=self._warn)
        self._caller = Task("journal", failed=self._warn_of_callback)

    def add(self, record: Record, copy: bool = False) -> None:
        """Queues a record. A `copy` is of one that another rank adds too."""
        line = msgspec.json.encode(record) + b"\n"
        if self._path:
            self._writer.submit(functools.partial(self._write, line))
        if self._callback and not copy:
            self._caller.submit(functools.partial(self._callback, msgspec.json.decode(line)))

    def flush(self) -> None:
        for worker, warn in (self._writer, self._warn), (self._caller, self._warn_of_callback):
            if not worker.wait(_PATIENCE):
                warn(TimeoutError(f"no answer within {_PATIENCE:g} s"))

    def _write(self, line: bytes) -> None:
        assert self._path is not None
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with self._path.open("a+b") as file:
            size = file.tell()  # A write that met a full disk may have left half a line.
            torn = size and os.pread(file.fileno(), 1, size - 1) != b"\n"
            file.write(b"\n" + line if torn else line)


def _warn_once(complaint: str) -> Callable[[BaseException], None]:
    first = iter([True])

    def warn(error: BaseException) -> None:
        if next(first, False):
            _log.warning("inprocess: %s: %s", complaint, _text.exception(error))

    return warn
