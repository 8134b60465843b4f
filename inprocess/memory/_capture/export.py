"""Carries a process's snapshots over to the fresh process that takes its place."""

from pathlib import Path

import torch

from inprocess.memory._capture.cache import SnapshotCache
from inprocess.memory._capture.snapshot import Snapshot

_FLAGS = "committed", "always_active", "updated", "needs_copies", "dropped", "destination", "notes"


def save(cache: SnapshotCache, path: Path) -> None:
    """`path` is in the launcher's own folder, and is read by the same release."""
    if cache.committed is not None or cache.snapshots():
        held = [(snapshot.metadata, snapshot.weights) for snapshot in cache.snapshots()]
        torch.save(({name: getattr(cache, name) for name in _FLAGS}, held), path)


def load(cache: SnapshotCache, path: Path) -> None:
    """Fills a new cache. The weights stay on the host, since the GPU has yet to be chosen."""
    if path.exists():  # A process that died while it started may have taken it.
        flags, held = torch.load(path, map_location="cpu", weights_only=False)
        path.unlink()
        vars(cache).update(flags)
        for metadata, weights in held:
            cache.put(Snapshot(metadata, weights))
