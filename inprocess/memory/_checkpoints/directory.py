"""The directory of checkpoints, which other jobs may use too. docs/checkpoints.md has the format.

A job may resume from the checkpoints that it wrote, and from those that it found at its launch.
It marks the latter on the disk, where a spare or a replacement can see it. It deletes only what it
wrote, and what it found with no other job running.
"""

import contextlib
import fcntl
import functools
import os
import re
import shutil
import threading
import time
from pathlib import Path
from typing import NamedTuple

import msgspec
import psutil

from inprocess._os import files
from inprocess._os.threads import Task
from inprocess.memory._checkpoints import summary

_CHECKPOINT = re.compile(r"step-(0|[1-9]\d*)(?:-[0-9a-f]{8})?")
_DAMAGED = re.compile(r"step-(\d+)\.damaged-[0-9a-f]{8}")
_DRAFT = re.compile(r"\.step-(\d+)-(?:([0-9a-f]{8})-(\d+)-)?[0-9a-f]{8}")
_INHERITED, _BORROWED = "inherited", "borrowed"


class Saved(NamedTuple):
    """A checkpoint's step, and the name of its folder."""

    step: int
    name: str


class Directory:
    """Lists, publishes and deletes the checkpoints in `checkpoint_dir` for one job."""

    def __init__(self, path: Path, job: str) -> None:
        self.path, self.job = path, job

    def everyones(self) -> list[Saved]:
        """All checkpoints: the highest step first, and of two alike the one written later."""
        written = {}
        for saved in set(self._named(_CHECKPOINT)) - self.misnamed().keys():
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                written[saved] = (self.path / saved.name / summary.NAME).stat().st_mtime_ns
        return sorted(written, key=lambda saved: (saved.step, written[saved]), reverse=True)

    def usable(self) -> list[Saved]:
        """Those that a restart may resume from, in the same order."""
        return [s for s in self.everyones() if self._is_ours(s) or self._is_marked(s, _BORROWED)]

    def unattributed(self) -> list[Saved]:
        """The folders that are named as checkpoints, but whose summary is missing or damaged."""
        return [s for s in self._named(_CHECKPOINT) if summary.is_damaged(self.path / s.name)]

    def misnamed(self) -> dict[Saved, int]:
        """The folders that hold another step than their name gives, with that step."""
        steps = {saved: summary.step(self.path / saved.name) for saved in self._named(_CHECKPOINT)}
        return {saved: n for saved, n in steps.items() if n is not None and n != saved.step}

    def adopt(self, found: list[Saved], shared: bool) -> None:
        """Marks what a launch has found. It is `shared` with a job that is still running."""
        with contextlib.suppress(OSError):
            found = found + self._named(_DAMAGED)
        for saved in found:
            with contextlib.suppress(OSError):
                self._mark(saved, _BORROWED if shared else _INHERITED).touch()

    def set_aside(self, saved: Saved) -> None:
        """Renames a damaged checkpoint, so that it does not count as one of those kept."""
        with contextlib.suppress(OSError):
            (self.path / saved.name).rename(self.path / f"step-{saved.step}.damaged-{token()}")

    def draft(self, step: int, attempt: int, suffix: str) -> Path:
        return self.path / f".step-{step}-{self.job[:8]}-{attempt}-{suffix}"

    def meeting(self) -> Path:
        """Where a job's last processes meet. Left behind, it passes for a draft of an ended job."""
        return self.path / f".step-0-{self.job[:8]}"

    def drafts(self) -> dict[str, int]:
        """Their names, and when each last changed."""
        return {saved.name: last_change(self.path / saved.name) for saved in self._named(_DRAFT)}

    def sweep(self, attempt: int, step: int) -> None:
        """Deletes this job's drafts of earlier attempts, and of earlier steps of this one."""
        for found in filter(None, map(_DRAFT.fullmatch, os.listdir(self.path))):
            if found[2] == self.job[:8] and (int(found[3]), int(found[1])) < (attempt, step):
                self.delete(self.path / found[0])

    def publish(self, draft: Path, step: int) -> None:
        """Gives a complete draft its name. If another job has taken that, it gets a suffix."""
        _sync(draft)
        plain = self.path / f"step-{step}"
        if not _rename(draft, plain):
            beside = draft.rename(self.path / f"step-{step}-{token()}")
            for saved in self.everyones():
                if saved.step == step and saved.name != beside.name and self._is_ours(saved):
                    self.delete(self.path / saved.name)
            _rename(beside, plain)
        _sync(self.path)

    def prune(self, step: int, kept: int) -> None:
        """Deletes this job's checkpoints, but for the last `kept` up to `step`.

        The last in which a weight was still finite stays too.
        """
        ours = [saved for saved in self.everyones() if saved.step <= step and self._is_ours(saved)]
        if len(ours) < kept:
            return
        oldest = ours[kept - 1].step
        damaged = [s for s in self._named(_DAMAGED) if s.step < oldest and self._is_ours(s)]
        finite = self._last_finite(ours)
        for saved in [saved for saved in ours[kept:] if saved not in finite] + damaged:
            self.delete(self.path / saved.name)

    def delete(self, folder: Path) -> None:
        """Renames it first, since half deleted it must not look complete, or be published."""
        if _rename(folder, trash := self.draft(0, 0, token())):
            shutil.rmtree(trash, ignore_errors=True)

    def _last_finite(self, newest_first: list[Saved]) -> list[Saved]:
        found, spoiled = [], summary.not_finite(self.path / newest_first[0].name)
        for saved in newest_first[1:] if spoiled else ():
            if spoiled - (then := summary.not_finite(self.path / saved.name)):
                found.append(saved)
                spoiled &= then
        return found

    def _named(self, pattern: re.Pattern[str]) -> list[Saved]:
        names = filter(None, map(pattern.fullmatch, os.listdir(self.path)))
        return [Saved(int(name[1]), name[0]) for name in names]

    def _is_ours(self, saved: Saved) -> bool:
        written_by = summary.author(self.path / saved.name)
        return written_by == self.job or self._is_marked(saved, _INHERITED)

    def _is_marked(self, saved: Saved, how: str) -> bool:
        return os.path.exists(self._mark(saved, how))

    def _mark(self, saved: Saved, how: str) -> Path:
        return self.path / saved.name / f".{how}-by-{self.job}"


def last_change(folder: Path) -> int:
    try:
        return max((file.stat().st_mtime_ns for file in folder.iterdir()), default=0)
    except OSError:
        return 0


def token() -> str:
    return os.urandom(4).hex()


def _rename(old: Path, new: Path) -> bool:
    try:
        old.rename(new)
    except OSError:
        return False
    return True


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


# The job on whose behalf a process writes and deletes checkpoints, and how it shows that it runs.
# It holds a `flock` on the directory. Since that may not reach other hosts, its first ranks also
# leave a mark in each folder that it uses, and renew those as a lease.


LEASE = 600.0
_MARK = ".in-use-by-"
_MARKING_RANKS = 2
_LONGEST_CLOSE = 5.0


class _User(msgspec.Struct, frozen=True):
    """The contents of a mark."""

    job: str
    machine: str
    pid: int


class Owner:
    """A job's id, how many checkpoints it keeps, and the directories that it is using.

    It lasts for one wrapped call. Without `job`, the id is this process's own.
    """

    def __init__(self, kept: int | None, job: str | None = None) -> None:
        self.saved_at = 0.0
        self.kept, self.job = kept, job or _id_of(os.getpid())
        self.leftovers: dict[Path, int] = {}
        """The drafts that earlier jobs had left when this call began, and their last change."""
        self._locks: dict[Path, int] = {}
        self._renewers: dict[Path, Task] = {}
        self._name, self._closed = _MARK + token(), threading.Event()

    def occupy(self, directory: Directory, rank: int) -> None:
        """Shows a job that is launched meanwhile that this one still needs its checkpoints."""
        path = directory.path
        with contextlib.suppress(OSError):
            if path not in self._locks:
                self._locks[path] = os.open(path, os.O_RDONLY)
                fcntl.flock(self._locks[path], fcntl.LOCK_SH)
        if rank < _MARKING_RANKS and path not in self._renewers:
            self._renewers[path] = task = Task("lease")
            task.submit(lambda: self._renew(directory))

    def mark_draft(self, directory: Directory, draft: Path) -> None:
        if directory.path in self._renewers:
            self._mark(draft, directory.job)

    def close(self) -> None:
        self._closed.set()
        while self._renewers:
            self._renewers.popitem()[1].wait(_LONGEST_CLOSE)
        while self._locks:
            _, descriptor = self._locks.popitem()
            with contextlib.suppress(OSError):  # A forked child would keep the lock.
                fcntl.flock(descriptor, fcntl.LOCK_UN)
            os.close(descriptor)

    def _renew(self, directory: Directory) -> None:
        while not self._closed.is_set():
            with contextlib.suppress(OSError):
                for saved in directory.usable():
                    self._mark(directory.path / saved.name, directory.job)
            self._closed.wait(LEASE / 10)
        with contextlib.suppress(OSError):
            for mark in directory.path.glob(f"*/{self._name}"):
                mark.unlink(missing_ok=True)

    def _mark(self, folder: Path, job: str) -> None:
        text = msgspec.json.encode(_User(job, _machine(), os.getpid()))
        with contextlib.suppress(OSError):
            files.replace(folder / self._name, lambda new: new.write_bytes(text))


def is_occupied(directory: Directory) -> bool:
    """Whether another job that is running uses it."""
    marks = directory.path.glob(f"*/{_MARK}*")
    return _is_locked(directory.path) or any(_is_live(mark, directory.job) for mark in marks)


def _is_locked(path: Path) -> bool:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        fcntl.flock(descriptor, fcntl.LOCK_UN)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    finally:
        os.close(descriptor)
    return False


def _is_live(mark: Path, our_job: str) -> bool:
    """A process of this machine can be looked up. Any other counts until its lease ends."""
    try:
        user, renewed = msgspec.json.decode(mark.read_bytes(), type=_User), mark.stat().st_mtime
        if user.machine == _machine():
            return user.job != our_job and psutil.Process(user.pid).status() != psutil.STATUS_ZOMBIE
    except (OSError, msgspec.DecodeError, psutil.Error):
        return False
    return user.job != our_job and time.time() - renewed < LEASE


def _machine() -> str:
    """Alike for the processes that can look each other up by pid."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot} {os.readlink('/proc/self/ns/pid')}"


@functools.cache
def _id_of(pid: int) -> str:
    return os.urandom(16).hex()
