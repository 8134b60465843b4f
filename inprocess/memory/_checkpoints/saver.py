"""One attempt's use of the checkpoint directory, if there is one."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from inprocess.exception import RestartAbort
from inprocess.memory._capture.cache import SnapshotCache
from inprocess.memory._capture.objects import Objects
from inprocess.memory._capture.records import Share
from inprocess.memory._capture.snapshot import Snapshot
from inprocess.memory._checkpoints import finder
from inprocess.memory._checkpoints.directory import Directory, Saved, token
from inprocess.memory._checkpoints.location import locate
from inprocess.memory._checkpoints.owner import Owner
from inprocess.memory._checkpoints.summary import Damaged
from inprocess.memory._options import Options
from inprocess.memory._replication.peers import Peers

if TYPE_CHECKING:
    from inprocess.memory._checkpoints.checkpoint import Checkpoint

T = TypeVar("T")

_log = logging.getLogger("inprocess")


class Saver:
    """Reads the newest sound checkpoint, decides when one is due, and writes one at a time."""

    def __init__(
        self,
        options: Options,
        peers: Peers,
        cache: SnapshotCache,
        owner: Owner,
        unprotected: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self.directory: Directory | None = None
        self._peers, self._cache, self._owner, self._unprotected = peers, cache, owner, unprotected
        self._saved = self._asked = 0
        self._every = options.checkpoint_every
        if options.checkpoint_dir is not None:
            from inprocess.memory._checkpoints.writer import Writer  # Torch's part takes a second.

            job, suffix = peers.gather((owner.job, token()), tuple[str, str])[0]
            self.directory = Directory(locate(options.checkpoint_dir, peers.rank == 0), job)
            self._writer = Writer(self.directory, owner, suffix)

    def read_newest(
        self, read: Callable[["Checkpoint"], T], launch: bool, above: int | None
    ) -> T | None:
        """Returns what `read` makes of the newest sound checkpoint, if one is past step `above`.

        All ranks call it, and read the same one. `above` is `None` if memory holds no step.
        """
        if not (directory := self.directory):
            return None
        listing = self._list(directory, launch, above)
        damaged: dict[Saved, str] = {}
        result = None
        for saved in listing.usable:
            try:
                if above is None or saved.step > above:
                    result = self._read(directory.path / saved.name, read)
                self._saved = self._asked = saved.step
                break
            except Damaged as error:
                damaged[saved] = f"{directory.path / saved.name}: {error}"
        self._report(list(damaged.values()), recovered=result is not None or above is not None)
        if launch:
            finder.take_over(listing, directory, self._owner, self._peers)
        for saved in damaged if self._peers.rank == 0 and not listing.shared else ():
            directory.set_aside(saved)
        return result

    def is_due(self, step: int) -> bool:
        """Alike on all ranks. A checkpoint that a fault cut short is made up for at once."""
        before, self._asked = self._asked, step
        return step // self._every > before // self._every

    def save(self, snapshot: Snapshot, theirs: set[Share], objects: Objects) -> None:
        if self.directory and self._wait():
            self._cache.writing = self._writer.save(snapshot, theirs, set(objects.modules))
            self._saved = snapshot.metadata.generation.step

    def finish(self, snapshot: Snapshot | None, theirs: set[Share], objects: Objects) -> None:
        if snapshot and snapshot.metadata.generation.step > self._saved and snapshot.is_intact():
            self.save(snapshot, theirs, objects)
        self._wait()

    def _list(self, directory: Directory, launch: bool, above: int | None) -> finder.Listing:
        if launch:
            return finder.at_launch(directory, self._peers)
        if above is not None:
            listing = finder.at_restart(directory, self._peers, needed=False)
            if not listing.usable or listing.usable[0].step <= above:
                return listing
        self._wait()  # A write under way may add a newer checkpoint, and delete the one chosen.
        self._peers.barrier()
        return finder.at_restart(directory, self._peers, needed=above is None)

    def _read(self, folder: Path, read: Callable[["Checkpoint"], T]) -> T:
        from inprocess.memory._checkpoints.checkpoint import Checkpoint

        checkpoint = self._together(lambda: Checkpoint(folder))
        self._together(lambda: checkpoint.check(self._peers.rank, self._peers.size))
        return self._together(lambda: read(checkpoint))

    def _together(self, step: Callable[[], T]) -> T:
        """Runs `step`, and raises `Damaged` on every rank if it did on any."""
        problem = None
        try:
            result = step()
        except Damaged as error:
            problem = str(error)
        for found in self._peers.gather(problem, str | None):
            if found is not None:
                raise Damaged(found)
        return result

    def _report(self, damaged: list[str], recovered: bool) -> None:
        if damaged and not recovered:
            raise RestartAbort(
                f"Cannot read the checkpoint {'; nor '.join(damaged)}. There is no sound one "
                "before it. Repair it, or move it away to start from step 0."
            )
        for problem in damaged if self._peers.rank == 0 else ():
            _log.warning("inprocess: passing over the damaged checkpoint %s.", problem)

    def _wait(self) -> bool:
        if not (writing := self._cache.writing):
            return True
        with self._unprotected():
            return writing.wait()
