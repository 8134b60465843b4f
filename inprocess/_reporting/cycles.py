"""One JSON file for each attempt, and a link to the current one."""

import contextlib
import datetime
import functools
import json
import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from inprocess import _text
from inprocess._membership.protocol.messages import Census
from inprocess._os import files
from inprocess._os.threads import call_within

FORMAT_VERSION = 1
_PATIENCE = 2.0


class Cycles:
    """Writes the cycle files. A write that fails or blocks costs a warning."""

    def __init__(self, folder: str, job: str) -> None:
        count = os.environ.get("SLURM_RESTART_COUNT", "")
        self._folder, self._job = Path(folder).absolute(), job
        self._requeues = int(count) if count.isdecimal() else 0
        self.link = self._folder / f"cycle_info.{job}.current"
        self._warned = False

    def begin(self, cycle: int, census: Census) -> None:
        self._try(functools.partial(self._begin, cycle, census))

    def end(self, cycle: int, seconds_ago: float) -> None:
        """The next rank 0 does this if the last one was lost, so it works from the file."""
        self._try(functools.partial(self._end, self._path(cycle), _time(seconds_ago)))

    def _begin(self, cycle: int, census: Census) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        active = dict.fromkeys(census.hosts[rank] for rank in census.active)
        standby = [host for host in dict.fromkeys(census.hosts.values()) if host not in active]
        info = {
            "version": FORMAT_VERSION,
            "job_id": self._job,
            "attempt_index": self._requeues,
            "cycle_number": cycle,
            "cycle_start_time": _time(0),
            "cycle_end_time": None,
            "active_nodes": list(active),
            "standby_nodes": standby,
            "active_ranks": census.active,
        }
        _write(path := self._path(cycle), info)
        files.replace(self.link, lambda new: new.symlink_to(path.name))

    def _end(self, path: Path, time: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            if (info := json.loads(path.read_text()))["cycle_end_time"] is None:
                _write(path, info | {"cycle_end_time": time})

    def _path(self, cycle: int) -> Path:
        return self._folder / f"cycle_info.{self._job}.{self._requeues}.{cycle}"

    def _try(self, action: Callable[[], None]) -> None:
        try:
            call_within(action, _PATIENCE, "the write")
        except Exception as error:
            if not self._warned:
                self._warned, text = True, _text.exception(error)
                log = logging.getLogger("inprocess")
                log.warning("inprocess: cannot write to cycle_info_dir %s: %s", self._folder, text)


def _time(seconds_ago: float) -> str:
    then = datetime.datetime.now(datetime.UTC) - datetime.timedelta(seconds=seconds_ago)
    return then.isoformat(timespec="milliseconds")


def _write(path: Path, info: dict[str, Any]) -> None:
    files.replace(path, lambda new: new.write_text(json.dumps(info, indent=1) + "\n"))
