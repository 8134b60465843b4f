"""The job on whose behalf a process writes and deletes checkpoints."""

import contextlib
import fcntl
import functools
import os
from pathlib import Path


class Owner:
    """A job's id, how many checkpoints it keeps, and the directories that it is using.

    It lasts for one wrapped call. Without `job`, the id is this process's own.
    """

    def __init__(self, kept: int | None, job: str | None = None) -> None:
        self.kept, self.job = kept, job or _id_of(os.getpid())
        self.leftovers: list[Path] = []
        """The drafts that earlier jobs had left when this call began."""
        self._locks: dict[Path, int] = {}

    def occupy(self, directory: Path) -> None:
        """Shows a job that is launched meanwhile that this one still needs what it wrote."""
        with contextlib.suppress(OSError):
            if directory not in self._locks:
                self._locks[directory] = os.open(directory, os.O_RDONLY)
                fcntl.flock(self._locks[directory], fcntl.LOCK_SH)

    def close(self) -> None:
        while self._locks:
            _, descriptor = self._locks.popitem()
            with contextlib.suppress(OSError):  # A forked child would keep the lock.
                fcntl.flock(descriptor, fcntl.LOCK_UN)
            os.close(descriptor)


def is_occupied(directory: Path) -> bool:
    """Whether a running job uses it, as far as the file system's locks tell."""
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        fcntl.flock(descriptor, fcntl.LOCK_UN)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    finally:
        os.close(descriptor)
    return False


@functools.cache
def _id_of(pid: int) -> str:
    return os.urandom(16).hex()
