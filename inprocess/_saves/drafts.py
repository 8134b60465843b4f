"""The file into which a save is written, until it is whole and takes its place."""

import contextlib
import os
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import attrs

from inprocess._os import audit, files
from inprocess._saves.records import DRAFT_PREFIX


@attrs.frozen
class Draft:
    """`path` ends in the target's own name, which torch writes into the archive."""

    path: str
    _target: str
    _identity: tuple[int, int]

    @property
    def destination(self) -> str:
        """A link is followed, unless the writer has replaced the draft, as safetensors 0.8 does."""
        if files.identity(self.path) == self._identity:
            return os.path.realpath(self._target)
        folder, name = os.path.split(self._target)
        return os.path.join(os.path.realpath(folder), name)

    def publish(self) -> None:
        destination = self.destination
        if not os.path.islink(self.path):
            shutil.move(self.path, destination)  # It copies to a file that is a mount point.
            return
        named = _hidden_in(os.path.dirname(destination))
        try:
            try:  # Only with a descriptor does Python ask the kernel to follow the link.
                os.link(os.readlink(self.path), named, src_dir_fd=0)
            except OSError:  # A sandbox may not allow that.
                shutil.copy2(self.path, named)
            shutil.move(named, destination)
        finally:
            Path(named).unlink(missing_ok=True)


@contextlib.contextmanager
def drafting(target: str, announce: Callable[[str], None], unnamed: bool) -> Iterator[Draft | None]:
    """Yields an empty draft with the target's mode, or `None` if that is to be written in place.

    If `unnamed` and the file system allows, no listing of the folder shows the draft. `announce`
    is given the folder that a kill would leave behind.
    """
    with contextlib.ExitStack() as stack:
        draft, real = None, os.path.realpath(target)
        with audit.unheard(), contextlib.suppress(OSError):  # The save then gives its own error.
            if _is_replaceable(real):
                path = _create(real, os.path.basename(target), announce, unnamed, stack)
                draft = Draft(path, target, files.identity(path))
                _copy_attributes(real, path)
        yield draft


def _is_replaceable(real: str) -> bool:
    """A special file is not, nor one that this process holds open, as `tempfile` does."""
    if not os.path.exists(real):
        return True
    is_plain = stat.S_ISREG(os.stat(real).st_mode) and os.access(real, os.W_OK)
    return is_plain and files.identity(real) not in files.open_for_writing()


def _create(
    real: str,
    name: str,
    announce: Callable[[str], None],
    unnamed: bool,
    stack: contextlib.ExitStack,
) -> str:
    home, fd = os.path.dirname(real), None
    with contextlib.suppress(OSError):  # NFS and Lustre have no such files.
        if unnamed:
            stack.callback(os.close, fd := os.open(home, os.O_TMPFILE | os.O_RDWR, 0o666))
    announce(folder := _hidden_in(home if fd is None else tempfile.gettempdir()))
    stack.callback(_remove, folder)
    os.mkdir(folder)
    path = os.path.join(folder, name)
    os.close(os.open(path, os.O_CREAT, 0o666)) if fd is None else os.symlink(
        f"/proc/self/fd/{fd}", path
    )
    return path


def _copy_attributes(real: str, path: str) -> None:
    old = os.stat(real)
    shutil.copystat(real, path)
    os.chown(path, -1, old.st_gid)
    os.chown(path, old.st_uid, -1)


def _hidden_in(folder: str) -> str:
    return os.path.join(folder, DRAFT_PREFIX + os.urandom(6).hex())


def _remove(folder: str) -> None:
    with audit.unheard():
        shutil.rmtree(folder, ignore_errors=True)
