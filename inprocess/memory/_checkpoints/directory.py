"""The directory of checkpoints. docs/memory.md gives the format."""

import contextlib
import logging
import os
import re
import shutil
import threading
from collections.abc import Callable, Iterator
from pathlib import Path as Folder

import msgspec
import torch

from inprocess import _text
from inprocess._os.threads import poll
from inprocess._torch import checkpoints as dcp
from inprocess.exception import RestartAbort
from inprocess.memory._capture import codec
from inprocess.memory._capture.records import Entry, Metadata, Path, Share, dotted
from inprocess.memory._capture.snapshot import Snapshot
from inprocess.memory._capture.targets import Target
from inprocess.memory._replication.peers import Peers

VERSION = 1
_SUMMARY = "inprocess.json"
_KEPT = 2
_LONGEST_WRITE = 1800.0

_log = logging.getLogger("inprocess")


class _Version(msgspec.Struct):
    """What every version of a summary has."""

    version: int


class Summary(_Version):
    """The contents of `inprocess.json`."""

    step: int
    world_size: int
    replica_size: int


class Writing:
    """One rank's part of one checkpoint, on its way to the disk. It outlives a restart."""

    def __init__(self, step: int, write: Callable[[], None]) -> None:
        self._step, self._done = step, False
        threading.Thread(target=self._run, args=[write], name="inprocess-save", daemon=True).start()

    def wait(self) -> bool:
        """Returns whether it ended. Polled, because an interrupt can break a lock."""
        if not poll(lambda: self._done, _LONGEST_WRITE, 0.002):
            late = f"step {self._step} is not written after {_LONGEST_WRITE:g} s"
            _log.error("inprocess: the checkpoint of %s.", late)
        return self._done

    def _run(self, write: Callable[[], None]) -> None:
        try:
            write()
        except Exception:
            _log.exception("inprocess: the checkpoint of step %d failed.", self._step)
        finally:
            self._done = True


class Checkpoint:
    """A complete one, for reading."""

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        with self._reading():
            text = (folder / _SUMMARY).read_bytes()
            if (version := msgspec.json.decode(text, type=_Version).version) != VERSION:
                raise ValueError(f"its format is version {version}; this release reads {VERSION}")
            self.summary = msgspec.json.decode(text, type=Summary)
            self._reader = dcp.Reader(folder)

    def metadata(self, rank: int) -> Metadata:
        with self._reading():
            data = codec.to_bytes(self._reader.vector(f"inprocess.rank{rank}"))
            return msgspec.msgpack.decode(data, type=Metadata)

    def weights(self, targets: dict[Path, Target]) -> dict[Path, torch.Tensor]:
        blocks = {path: target.empty() for path, target in targets.items()}
        named = {_name(p, t.entry.share.family.part): t.wrap(blocks[p]) for p, t in targets.items()}
        with self._reading():
            self._reader.fill({name: tensor for name, tensor in named.items() if tensor.numel()})
        return blocks

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise RestartAbort(
                f"Cannot read the checkpoint {self.folder}: {_text.exception(error)}. "
                "Move it away to resume from the one before."
            ) from error


class Directory:
    """Lists, writes and deletes the checkpoints in `checkpoint_dir`."""

    def __init__(self, path: Folder, peers: Peers) -> None:
        """All ranks make it together."""
        self.path, token = path, os.urandom(4).hex()
        if peers.rank == 0:
            self._probe(token, make=True)
        self._token = peers.gather(token, str)[0]
        self._probe(self._token, make=False)
        peers.barrier()
        if peers.rank == 0:
            (path / f".probe-{token}").unlink()

    def newest(self) -> int | None:
        return max(self._steps(), default=None)

    def open(self, step: int) -> Checkpoint:
        return Checkpoint(self.path / f"step-{step}")

    def save(self, snapshot: Snapshot, others: set[Share], modules: set[object]) -> Writing:
        """Copies all but the shares that `others` write, and starts to write the copy."""
        metadata = snapshot.metadata
        first = metadata.rank < metadata.generation.parts
        kept = Metadata(
            metadata.generation,
            metadata.rank,
            metadata.local_state,
            None,
            snapshot.entries if first else None,
        )
        data = codec.from_bytes(msgspec.msgpack.encode(kept))
        blocks = [_whole(f"inprocess.rank{metadata.rank}", data)]
        blocks += _buffers(metadata, modules) if first else []
        for path, entry in snapshot.entries.items():
            if entry.share not in others and snapshot.weights[path].numel():
                blocks.append(_block(path, entry, snapshot.weights[path]))
        step, _, parts, size = msgspec.structs.astuple(metadata.generation)
        summary = Summary(VERSION, step, size, parts)
        return Writing(step, lambda: self._write(summary, metadata.rank, blocks))

    def _write(self, summary: Summary, rank: int, blocks: list[dcp.Block]) -> None:
        draft = self.path / f".step-{summary.step}-{self._token}"
        dcp.write(draft, rank, blocks)
        if dcp.writers(draft) < summary.world_size:
            return
        try:  # Several ranks may each find that they are the last.
            file = open(draft / _SUMMARY, "xb")  # noqa: SIM115
        except (FileExistsError, FileNotFoundError):
            return
        with file:
            file.write(msgspec.json.encode(summary))
            file.flush()
            os.fsync(file.fileno())
        dcp.join(draft, range(summary.world_size))
        self._publish(draft, summary.step)

    def _publish(self, draft: Folder, step: int) -> None:
        _sync(draft)
        if step not in self._steps():
            draft.rename(self.path / f"step-{step}")
        _sync(self.path)
        for old in sorted(self._steps())[:-_KEPT]:  # Half deleted, it must not look complete.
            with contextlib.suppress(FileNotFoundError):
                (self.path / f"step-{old}").rename(self.path / f".step-{old}-{self._token}")
        for name in os.listdir(self.path):
            if (found := re.fullmatch(r"\.step-(\d+)-[0-9a-f]{8}", name)) and int(found[1]) <= step:
                shutil.rmtree(self.path / name, ignore_errors=True)

    def _steps(self) -> list[int]:
        names = (re.fullmatch(r"step-(0|[1-9]\d*)", name) for name in os.listdir(self.path))
        return [
            int(name[1]) for name in names if name and (self.path / name[0] / _SUMMARY).exists()
        ]

    def _probe(self, token: str, make: bool) -> None:
        probe = self.path / f".probe-{token}"
        try:
            if make:
                self.path.mkdir(parents=True, exist_ok=True)
                probe.touch()
            probe.stat()
        except OSError as error:
            raise RestartAbort(
                f"checkpoint_dir={str(self.path)!r} must be one directory that every rank can "
                f"write to: {error}"
            ) from error


def _name(path: Path, part: int) -> str:
    return f"part{part}.{dotted(path)}" if part else dotted(path)


def _whole(name: str, tensor: torch.Tensor) -> dcp.Block:
    return dcp.Block(name, tuple(tensor.shape), (0,) * tensor.dim(), tensor)


def _block(path: Path, entry: Entry, weight: torch.Tensor) -> dcp.Block:
    copy = weight.to("cpu", copy=True, memory_format=torch.contiguous_format)
    offset = entry.share.box(entry.shape).offset
    return dcp.Block(_name(path, entry.share.family.part), entry.shape, offset, copy)


def _buffers(metadata: Metadata, modules: set[object]) -> list[dcp.Block]:
    """They are in the local state too.

    Under their own names, a plain `dcp.load` finds a whole model.
    """
    local_state = metadata.local_state or {}
    values = {path: codec.decode(data) for path, data in local_state.items() if path[0] in modules}
    return [
        _whole(_name(path, metadata.rank), value.cpu())
        for path, value in values.items()
        if isinstance(value, torch.Tensor)
    ]


def _sync(folder: Folder) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
