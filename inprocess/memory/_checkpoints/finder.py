"""Finds the checkpoints that an attempt may resume from, so that all ranks have one list."""

import errno
import logging
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from inprocess import _text
from inprocess._os.threads import call_within
from inprocess.exception import RestartAbort, TimeoutError
from inprocess.memory._checkpoints.directory import Directory, Saved, token
from inprocess.memory._checkpoints.owner import Owner, is_occupied
from inprocess.memory._replication.peers import Peers

_PASSING = errno.ENOSPC, errno.EDQUOT, errno.EROFS
_PATIENCE = 5.0

_log = logging.getLogger("inprocess")


class Listing(NamedTuple):
    """What rank 0 has seen in the directory."""

    usable: list[Saved] = []
    """Newest first."""
    new: bool = False
    """Whether a launch has found them, and has yet to mark them."""
    shared: bool = False
    """Whether another job is running there."""
    drafts: dict[str, int] = {}


def at_launch(directory: Directory, peers: Peers) -> Listing:
    """Refuses a directory that cannot serve. A later call of one job goes on from its own."""
    _probe(directory.path, peers)

    def look() -> Listing:
        ours, shared = directory.usable(), is_occupied(directory)
        usable = ours or directory.everyones()
        _report_passed_over(directory, usable)
        return Listing(usable, not ours, shared, {} if shared else directory.drafts())

    return _agree(look, directory, peers)


def at_restart(directory: Directory, peers: Peers, needed: bool) -> Listing:
    """Unless a checkpoint is `needed`, a directory that fails or hangs counts as empty."""

    def look() -> Listing:
        _report_passed_over(directory, usable := directory.usable())
        return Listing(usable)

    def glance() -> Listing:
        try:
            return Listing(call_within(directory.usable, _PATIENCE, "Listing it"))
        except (OSError, TimeoutError) as error:
            _log.warning("inprocess: checkpoint_dir cannot be read: %s", _text.exception(error))
            return Listing()

    return _agree(look if needed else glance, directory, peers)


def take_over(listing: Listing, directory: Directory, owner: Owner, peers: Peers) -> None:
    """Makes what a launch has found the job's own, once it has resumed."""
    if listing.new and peers.rank == 0:
        directory.adopt(listing.usable, listing.shared)
    owner.leftovers |= {directory.path / name: when for name, when in listing.drafts.items()}
    owner.occupy(directory, peers.rank)


def _agree(look: Callable[[], Listing], directory: Directory, peers: Peers) -> Listing:
    try:
        mine = look() if peers.rank == 0 else Listing()
    except OSError as error:
        raise RestartAbort(f"Cannot list the checkpoints in {directory.path}: {error}") from error
    return peers.gather(mine, Listing)[0]


def _report_passed_over(directory: Directory, usable: list[Saved]) -> None:
    newest = usable[0].step if usable else -1
    for saved in directory.unattributed():
        if saved.step > newest:
            problem = "is passed over: its inprocess.json is missing or damaged"
            _log.warning("inprocess: the checkpoint %s %s.", directory.path / saved.name, problem)
    for saved, step in directory.misnamed().items():
        problem = f"is passed over: it holds step {step}. To use it, name it step-{step}"
        _log.warning("inprocess: the checkpoint %s %s.", directory.path / saved.name, problem)


def _probe(path: Path, peers: Peers) -> None:
    try:
        name = peers.gather(_make_probe(path) if peers.rank == 0 else "", str)[0]
        seen = peers.gather((path / name).exists(), bool)
        if name and peers.rank == 0:
            (path / name).unlink()
    except OSError as error:
        raise _refusal(path, str(error)) from error
    if blind := [rank for rank, found in enumerate(seen) if not found]:
        raise _refusal(path, f"what rank 0 writes there is not seen by {_text.ranks(blind)}")


def _make_probe(path: Path) -> str:
    """Returns the name of a new file, or "" if the directory takes none for the time being."""
    path.mkdir(parents=True, exist_ok=True)
    try:
        (probe := path / f".probe-{token()}").touch()
    except OSError as error:
        if error.errno not in _PASSING:
            raise
        _log.warning("inprocess: no checkpoint can be written to %s now: %s.", path, error.strerror)
        return ""
    return probe.name


def _refusal(path: Path, why: str) -> RestartAbort:
    return RestartAbort(
        f"checkpoint_dir={str(path)!r} must be one directory that every rank can write to: {why}"
    )
