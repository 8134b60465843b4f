"""How a process outside a job finds it: in a file, or in the descriptors of a local rank."""

import contextlib
import ctypes
import glob
import os
from collections.abc import Iterator
from pathlib import Path

import msgspec

from inprocess._membership.protocol import messages as m
from inprocess._os import files

FORMAT_VERSION = 1
_NAME = "inprocess-card"
_MFD_CLOEXEC = 1
_LARGEST = 1 << 16


class JobAddress(msgspec.Struct, frozen=True):
    """A job's id, and the ranks that may coordinate it. This is the rendezvous file's format."""

    job: str
    call: int
    """How many wrapped calls the job has been through."""
    line: tuple[m.Peer, ...]
    heartbeat_timeout: float | None
    version: int = FORMAT_VERSION

    @property
    def token(self) -> str:
        return f"{self.job}.{self.call}"

    def write(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        files.replace(path, lambda new: new.write_bytes(msgspec.json.encode(self) + b"\n"))


def read_address(path: Path) -> JobAddress | None:
    """`None` if the file is missing or empty. Another file is refused, as it would be replaced."""
    try:
        with path.open("rb") as file:
            data = file.read(_LARGEST).strip()
        job_address = msgspec.json.decode(data, type=JobAddress) if data else None
    except FileNotFoundError:
        return None
    except OSError as error:
        raise ValueError(f"{path} cannot be read: {error.strerror}.") from None
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        raise ValueError(
            f"{path} is not a rendezvous file. Name one that does not exist."
        ) from None
    if job_address and job_address.version > FORMAT_VERSION:
        raise ValueError(f"{path} was written by a later release of inprocess.")
    for peer in job_address.line if job_address else ():
        if not 0 < peer.port < 65536:
            raise ValueError(f"{path} is damaged: {peer.port} is not a port. Delete the file.")
    return job_address


def of_local_ranks() -> Iterator[tuple[int, JobAddress]]:
    """The pid and the job address of each process that this user may look into."""
    for link in glob.iglob("/proc/[0-9]*/fd/*"):
        with contextlib.suppress(OSError, ValueError):
            if os.readlink(link).startswith(f"/memfd:{_NAME}") and (
                job_address := read_address(Path(link))
            ):
                yield int(link.split("/")[2]), job_address


class AddressFile:
    """Shows a job's address in a memory file, which needs no folder and ends with the process."""

    def __init__(self) -> None:
        # Conda's Pythons are built against a glibc too old for them to have `os.memfd_create`.
        self.fd: int = ctypes.CDLL(None, use_errno=True).memfd_create(_NAME.encode(), _MFD_CLOEXEC)
        if self.fd < 0:
            raise OSError(code := ctypes.get_errno(), f"memfd_create: {os.strerror(code)}")
        self._size = 0

    def write(self, address: JobAddress) -> None:
        self._size = os.pwrite(self.fd, msgspec.json.encode(address).ljust(self._size), 0)

    def close(self) -> None:
        os.close(self.fd)
