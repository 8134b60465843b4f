"""One attempt's use of the checkpoint directory, if there is one."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING

from inprocess.memory._capture.cache import SnapshotCache
from inprocess.memory._capture.objects import Objects
from inprocess.memory._capture.records import Share
from inprocess.memory._capture.snapshot import Snapshot
from inprocess.memory._options import Options
from inprocess.memory._replication.peers import Peers

if TYPE_CHECKING:
    from inprocess.memory._checkpoints.directory import Directory


class Saver:
    """Decides when a checkpoint is due, and keeps one write under way at most."""

    def __init__(
        self,
        options: Options,
        peers: Peers,
        cache: SnapshotCache,
        excused: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self.directory: Directory | None = None
        self._peers, self._cache, self._excused = peers, cache, excused
        self._saved = self._asked = 0
        self._every = options.checkpoint_every
        if options.checkpoint_dir is not None:
            from inprocess.memory._checkpoints import directory  # Torch's part takes a second.

            self.directory = directory.Directory(Path(options.checkpoint_dir).absolute(), peers)

    def newest(self, patient: bool) -> int | None:
        """All ranks call it, and get one answer. `patient` waits for a checkpoint under way."""
        if not self.directory:
            return None
        if patient:
            self._wait()
            self._peers.barrier()
        seen = self.directory.newest() if self._peers.rank == 0 else None
        step = self._peers.gather(seen, int | None)[0]
        self._saved = self._asked = step or 0
        return step

    def is_due(self, step: int) -> bool:
        """Alike on all ranks. A checkpoint that a fault cut short is made up for at once."""
        before, self._asked = self._asked, step
        return step // self._every > before // self._every

    def save(self, snapshot: Snapshot, theirs: set[Share], objects: Objects) -> None:
        if self.directory and self._wait():
            self._cache.writing = self.directory.save(snapshot, theirs, set(objects.modules))
            self._saved = snapshot.metadata.generation.step

    def finish(self, snapshot: Snapshot | None, theirs: set[Share], objects: Objects) -> None:
        if snapshot and snapshot.metadata.generation.step > self._saved and snapshot.is_intact():
            self.save(snapshot, theirs, objects)
        self._wait()

    def _wait(self) -> bool:
        if not (writing := self._cache.writing):
            return True
        with self._excused():
            return writing.wait()
