"""A checkpoint that is being written, by ranks that meet only in its folder.

Each rank leaves a note when it is through, and then reads the others'. So the last of them sees
every note, and either completes the draft or removes it.
"""

import contextlib
import os
import shutil
from collections.abc import Callable
from pathlib import Path

import msgspec

from inprocess._os import files
from inprocess._os.threads import poll
from inprocess._torch import checkpoints as dcp
from inprocess.memory._checkpoints.summary import NAME, NOT_FINITE, Checksum, Summary

_DONE, _FAILED = "done", "failed"


class Draft:
    """One rank's access to the folder in which a checkpoint is put together."""

    def __init__(self, folder: Path, rank: int, summary: Summary, writers: int = 0) -> None:
        """By default, every rank of the job is one of the `writers`."""
        self._writers = writers or summary.world_size
        self.folder, self.summary, self.rank = folder, summary, rank
        self._alone = False
        """Whether this rank is completing it, so that no other will touch it again."""

    def write(
        self, blocks: list[dcp.Block], not_finite: list[str], mark: Callable[[Path], None]
    ) -> bool:
        """Adds this rank's part. Returns whether this rank has completed the draft."""
        dcp.write(self.folder, self.rank, blocks)
        mark(self.folder)
        if not_finite:
            self._note(self.rank, NOT_FINITE).write_bytes(msgspec.json.encode(not_finite))
        note = msgspec.json.encode(Checksum.of(dcp.data_file(self.folder, self.rank)))
        files.replace(self._note(self.rank, _DONE), lambda new: new.write_bytes(note))
        if self._ranks(_FAILED):
            self._clear()
            return False
        return len(self._ranks(_DONE)) == self._writers and self._complete()

    def await_end(self, timeout: float) -> bool:
        """Waits until it has been published or given up."""
        return poll(lambda: not self.folder.exists() or self._ranks(_FAILED), timeout)

    def abandon(self) -> None:
        """After a failure: frees the space, and tells the ranks that are still writing."""
        with contextlib.suppress(OSError):
            self.folder.mkdir(exist_ok=True)
        self.withdraw()

    def withdraw(self) -> None:
        """The part of `abandon` that may be repeated, for a directory that was read-only."""
        with contextlib.suppress(OSError):
            self._delete_part(self.rank)
            self._note(self.rank, _FAILED).touch()
        self._clear()

    def _clear(self) -> None:
        through = self._ranks(_DONE) | self._ranks(_FAILED) | {self.rank}
        if self._alone or len(through) == self._writers:
            shutil.rmtree(self.folder, ignore_errors=True)
        with contextlib.suppress(OSError):
            for rank in through:
                self._delete_part(rank)

    def _complete(self) -> bool:
        try:  # Several ranks may each find that they are the last.
            file = open(self.folder / NAME, "xb")  # noqa: SIM115
        except (FileExistsError, FileNotFoundError):
            return False
        self._alone = True
        with file:
            file.write(msgspec.json.encode(self._join()))
            file.flush()
            os.fsync(file.fileno())
        return True

    def _join(self) -> Summary:
        ranks = range(self._writers)
        joined = dcp.join(self.folder, ranks)
        sums = {joined.name: Checksum.of(joined)}
        for rank in ranks:
            note, data = self._note(rank, _DONE), dcp.data_file(self.folder, rank)
            sums[data.name] = msgspec.json.decode(note.read_bytes(), type=Checksum)
            note.unlink()
        return msgspec.structs.replace(self.summary, files=sums).sealed()

    def _delete_part(self, rank: int) -> None:
        dcp.data_file(self.folder, rank).unlink(missing_ok=True)

    def _note(self, rank: int, kind: str) -> Path:
        return self.folder / f"{rank}.{kind}"

    def _ranks(self, kind: str) -> set[int]:
        try:
            names = os.listdir(self.folder)
        except OSError:  # Another rank has published or removed it.
            return set()
        return {int(name.partition(".")[0]) for name in names if name.endswith(f".{kind}")}
