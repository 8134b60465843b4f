"""The directory of checkpoints, which other jobs may be using too. docs/memory.md has the format.

A job may resume from the checkpoints that it wrote, and from those that it found at its launch.
It marks the latter on the disk, where a spare or a replacement can see it. It deletes only what it
wrote, and what it found with no other job running.
"""

import contextlib
import os
import re
import shutil
from pathlib import Path
from typing import NamedTuple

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
