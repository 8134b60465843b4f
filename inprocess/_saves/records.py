"""Knows a saved file by its contents, and keeps the records that a launcher hands on."""

import contextlib
import hashlib
import os
import shutil
import stat
from collections.abc import Iterable, Mapping
from pathlib import Path

import msgspec

from inprocess._membership.protocol.messages import SavedFile
from inprocess._membership.protocol.saves import Files, merged
from inprocess._os import files

DRAFT_PREFIX = ".inprocess-save-"
_END, _SAMPLES, _SAMPLE = 1 << 16, 32, 1 << 12


def fingerprint(path: str | bytes) -> tuple[str, int, bool]:
    """A file's key, its size, and whether the key covers all of it.

    It does so for the archives of `torch.save`, which end in a checksum of each record.
    """
    with open(path, "rb", buffering=0) as file:
        size, fd = os.fstat(file.fileno()).st_size, file.fileno()
        head, tail = os.pread(fd, _END, 0), os.pread(fd, _END, max(size - _END, 0))
        digest = hashlib.blake2b(b"%d %b%b" % (size, head, tail), digest_size=12)
        for offset in range(_END, size - _END, max(size // _SAMPLES, _SAMPLE)):
            digest.update(os.pread(fd, _SAMPLE, offset))
    return digest.hexdigest(), size, size <= 2 * _END or head.startswith(b"PK")


def identify(path: str | bytes, known: Mapping[str, SavedFile]) -> SavedFile | None:
    """The record of what lies at `path`, also if that is a copy or has been renamed."""
    with contextlib.suppress(OSError):
        status = os.stat(path)
        sizes = [file.size for file in list(known.values())]
        if stat.S_ISREG(status.st_mode) and status.st_size in sizes:
            return known.get(fingerprint(path)[0])
    return None


def remove_drafts(saved: Iterable[SavedFile]) -> None:
    """Clears up after saves whose process was killed."""
    for path in (os.fsdecode(file.paths[0]) for file in saved if file.is_draft):
        if os.path.basename(path).startswith(DRAFT_PREFIX):
            shutil.rmtree(path, ignore_errors=True)


def write(status_file: Path, saved: Files) -> None:
    """Puts one process's records beside its status, in case that no process survives."""
    data = msgspec.json.encode(saved)
    with contextlib.suppress(OSError):
        files.replace(status_file.with_suffix(".saved"), lambda new: new.write_bytes(data))


def read_all(folder: Path) -> Files:
    """The records of all the processes of a launcher."""
    paths = sorted(folder.glob("*.saved"), key=os.path.getmtime)
    return merged((), (f for p in paths for f in msgspec.json.decode(p.read_bytes(), type=Files)))
