"""Knows a saved file by its contents, and keeps the records that a launcher hands on."""

import contextlib
import hashlib
import itertools
import os
import shutil
import stat
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

import msgspec

from inprocess._membership.protocol.messages import SavedFile
from inprocess._membership.protocol.saves import Files, merged
from inprocess._os import audit, files

DRAFT_PREFIX = ".inprocess-save-"
_END, _SAMPLES, _SAMPLE = 1 << 16, 32, 1 << 12


def fingerprint(saved: str | bytes | BinaryIO) -> tuple[str, int, bool]:
    """The key of a file or a buffer, its size, and whether the key covers all of it.

    It does so for the archives of `torch.save`, which end in a checksum of each record.
    """
    if isinstance(saved, str | bytes):
        with open(saved, "rb") as file:
            return fingerprint(file)
    position, size = saved.tell(), saved.seek(0, os.SEEK_END)
    samples = [(at, _SAMPLE) for at in range(_END, size - _END, max(size // _SAMPLES, _SAMPLE))]
    parts = []
    for offset, length in [(0, _END), (max(size - _END, 0), _END), *samples]:
        saved.seek(offset)
        parts.append(saved.read(length))
    saved.seek(position)
    key = hashlib.blake2b(b"%d %b" % (size, b"".join(parts)), digest_size=12).hexdigest()
    return key, size, size <= 2 * _END or parts[0].startswith(b"PK")


def endangered(access: audit.Access) -> Iterator[str]:
    """The files whose contents `access` would destroy."""
    unlinks = access.kind in ("remove", "rename") and not os.path.islink(access.path)
    if unlinks or access.kind in ("write", "copy"):
        yield access.path
    elif access.kind == "clear":
        paths = (os.path.join(at, name) for at, _, names in os.walk(access.path) for name in names)
        yield from itertools.filterfalse(os.path.islink, paths)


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


def write(status_file: Path, call: int, saved: Files) -> None:
    """Puts one process's records beside its status, in case that no process survives."""
    data = msgspec.json.encode(saved)
    with contextlib.suppress(OSError):
        files.replace(status_file.with_suffix(f".{call}.saved"), lambda new: new.write_bytes(data))


def read_all(folder: Path, call: int | str = "*") -> Files:
    """The records of all the processes of a launcher, in one wrapped call or in all."""
    paths = sorted(folder.glob(f"*.{call}.saved"), key=os.path.getmtime)
    return merged((), (f for p in paths for f in msgspec.json.decode(p.read_bytes(), type=Files)))
