"""How one rank's state at one step is described, between ranks and in checkpoints.

It has two halves. The *weights* are parameters, optimizers' tensors and DTensors: large, and held
alike by replicas. The *local state* is all the rest: small, copied at each commit, and this rank's
own.

Checkpoints hold `Metadata` records, so a change to these records is a new version of their format.
"""

import itertools
from collections.abc import Iterator

from msgspec import Struct

from inprocess._torch import tensors
from inprocess._torch.tensors import Box, Shape, Split

Path = tuple[str | int | None, ...]
"""The name given to `remember`, then keys into its `state_dict`. `None` opens a list."""

LocalState = dict[Path, bytes]


def dotted(path: Path) -> str:
    return ".".join(str(key) for key in path if key is not None)


class Record(Struct, frozen=True, array_like=True):
    """A value that is stored as an array, so that the order of its fields is the format."""


class Family(Record, frozen=True, cache_hash=True):
    """Weights that are spread over the ranks in the same way."""

    part: int
    """The first place in a replica that holds any of them."""
    splits: tuple[Split, ...] = ()

    def shares(self) -> Iterator["Share"]:
        for coordinates in itertools.product(*(range(split.pieces) for split in self.splits)):
            yield Share(self, coordinates)


class Share(Record, frozen=True, cache_hash=True):
    """What one rank holds of a family. Ranks with the same share are replicas of each other."""

    family: Family
    coordinates: Shape = ()

    def box(self, shape: Shape) -> Box:
        return tensors.box(shape, self.family.splits, self.coordinates)


class Entry(Record, frozen=True):
    """One weight."""

    shape: Shape
    dtype: str
    share: Share
    dims: tuple[int | None, ...] | None = None
    """A DTensor's placements."""


class Generation(Record, frozen=True, order=True):
    """The job's state after `step` steps, as one attempt spread it over its ranks."""

    step: int
    attempt: int
    parts: int
    """The ranks in a replica."""
    size: int


class PreUpdate(Record, frozen=True):
    """A rank's local state as its update began, for if it never commits."""

    local_state: LocalState
    earlier: dict[Path, int]
    """Checksums, at the commit before, of the values that have ever changed in an update."""


class Metadata(Record, frozen=True, omit_defaults=True):
    """All of a rank's state but the contents of its weights."""

    generation: Generation
    rank: int
    local_state: LocalState | None = None
    pre_update: PreUpdate | None = None
    entries: dict[Path, Entry] | None = None
    sums: list[tuple[Share, int]] = []
    """Checksums of the shares, by which a restore tells if replicas had parted. Never stored."""
