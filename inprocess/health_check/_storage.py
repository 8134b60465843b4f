"""Checks that read shared storage. Any of their calls can block for ever."""

import contextlib
import functools
import os
from collections.abc import Callable, Mapping
from pathlib import Path

import psutil

from inprocess import _text
from inprocess._os.threads import call_within
from inprocess.exception import HealthCheckError, TimeoutError

_LUSTRE_HEALTH = Path("/sys/fs/lustre/health_check")
_SHARED = "lustre", "nfs", "nfs4"


def check_mounts(timeout: float) -> str | None:
    with contextlib.suppress(FileNotFoundError):
        if (health := _LUSTRE_HEALTH.read_text().strip()) != "healthy":
            raise HealthCheckError(f"Lustre reports {_text.one_line(health)!r}")
    mounts = [m.mountpoint for m in psutil.disk_partitions(all=True) if m.fstype in _SHARED]
    for mount in mounts:
        _must_answer(functools.partial(_ask_server, mount), f"the mount {mount}", timeout)
    return f"{len(mounts)} Lustre and NFS mounts answer" if mounts else None


def check_paths(paths: tuple[str, ...], timeout: float) -> str:
    for path in paths:
        _must_answer(functools.partial(_read, os.path.expanduser(path)), path, timeout)
    return f"{', '.join(paths)} can be read"


def check_segment(folder: str, environ: Mapping[str, str]) -> str | None:
    if not (job := environ.get("SLURM_ARRAY_JOB_ID") or environ.get("SLURM_JOB_ID")):
        return None
    path = Path(folder, f"segment_health_check.{job}.{environ.get('SLURM_ARRAY_TASK_ID') or job}")
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        if text := file.read(200).decode(errors="replace"):
            raise HealthCheckError(_text.one_line(f"{path} says {text.strip()!r}"))
    return f"{path} is empty or missing"


def _must_answer(ask: Callable[[], None], what: str, timeout: float) -> None:
    try:
        call_within(ask, timeout, what)
    except TimeoutError:
        raise HealthCheckError(f"{what} did not answer within {timeout:g} s") from None
    except OSError as error:
        raise HealthCheckError(f"{what} cannot be read: {error.strerror}") from None


def _ask_server(mount: str) -> None:
    """Unlike `stat`, no cache answers this. A refusal is an answer too."""
    with contextlib.suppress(PermissionError):
        os.statvfs(mount)


def _read(path: str) -> None:
    if os.path.isdir(path):
        with os.scandir(path) as entries:
            next(entries, None)
    else:
        with open(path, "rb") as file:
            file.read(1)
