"""Hands records to the journal and to the user's callback, so that no restart waits for either."""

import logging
import os
import queue
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from inprocess import _text
from inprocess._reporting.records import PATTERN, Record

Callback = Callable[[dict[str, Any]], object]

_PATIENCE = 5.0


class Journal:
    """Each process has a file of its own, since appends from several hosts can mix on NFS."""

    def __init__(self, folder: str | None, callback: Callback | None, name: str) -> None:
        self.enabled = bool(folder or callback)
        self._path = Path(folder, PATTERN.replace("*", name)).absolute() if folder else None
        self._writer = _Worker(self._write, f"cannot write to journal_dir {folder}")
        self._caller = callback and _Worker(
            lambda line: callback(msgspec.json.decode(line)), "journal_callback failed"
        )

    def add(self, record: Record, copy: bool = False) -> None:
        """A `copy` is of a record that another rank adds too."""
        line = msgspec.json.encode(record) + b"\n"
        if self._path:
            self._writer.put(line)
        if self._caller and not copy:
            self._caller.put(line)

    def flush(self) -> None:
        self._writer.finish()
        if self._caller:
            self._caller.finish()

    def _write(self, line: bytes) -> None:
        assert self._path is not None
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with self._path.open("a+b") as file:
            size = file.tell()  # A write that met a full disk may have left half a line.
            torn = size and os.pread(file.fileno(), 1, size - 1) != b"\n"
            file.write(b"\n" + line if torn else line)


class _Worker:
    """A thread that runs only while there is work."""

    def __init__(self, action: Callable[[bytes], object], complaint: str) -> None:
        self._action, self._complaint = action, complaint
        self._lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._lock, self._thread = threading.Lock(), threading.Thread()
        self._busy = self._warned = False

    def put(self, line: bytes) -> None:
        with self._lock:
            self._lines.put(line)
            if not self._busy:
                self._busy = True
                self._thread = threading.Thread(target=self._run, name="inprocess-journal")
                self._thread.daemon = True
                self._thread.start()

    def finish(self) -> None:
        if (thread := self._thread).is_alive():
            thread.join(_PATIENCE)
        if thread.is_alive():
            self._warn(f"no answer within {_PATIENCE:g} s")

    def _run(self) -> None:
        while line := self._next():
            try:
                self._action(line)
            except BaseException as error:
                self._warn(_text.exception(error))

    def _next(self) -> bytes | None:
        with self._lock:
            self._busy = not self._lines.empty()
            return self._lines.get() if self._busy else None

    def _warn(self, why: str) -> None:
        if not self._warned:
            self._warned = True
            logging.getLogger("inprocess").warning("inprocess: %s: %s", self._complaint, why)
