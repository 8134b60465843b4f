"""A state that an attempt could resume from, and which of its weights are not finite.

A weight that is not finite counts against a state only if an older state holds it finite. So one
that has always held an infinity, as a mask does, never counts, and no history needs to be kept.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from torch import Tensor, nn

from inprocess._torch import finite
from inprocess.memory._capture.records import Path, dotted
from inprocess.memory._replication.peers import Peers


class Candidate(NamedTuple):
    """A step that has been fetched from memory or read from a checkpoint, but not loaded."""

    step: int
    weights: Callable[[], dict[str, Tensor]]
    """This rank's blocks of the parameters and of the optimizers' tensors, by `key`."""
    load: Callable[[], None]
    not_finite: frozenset[str] = frozenset()
    """On any rank. It is known once the candidate is `examined`."""

    def examined(self, peers: Peers) -> "Candidate":
        found = peers.gather(finite.not_finite(self.weights()), list[str])
        return self._replace(not_finite=frozenset[str]().union(*found))

    def spoiled_since(self, older: "Candidate", peers: Peers) -> str | None:
        """A weight that was finite in `older` and is not in this one. All ranks call it."""
        mine = sorted((self.not_finite - older.not_finite) & older.weights().keys())[:1]
        return min(
            (name for names in peers.gather(mine, list[str]) for name in names), default=None
        )


def key(path: Path, part: int) -> str:
    """A tensor's name in a checkpoint."""
    return f"part{part}.{dotted(path)}" if part else dotted(path)


def buffers(weights: Mapping[Path, Tensor], modules: Mapping[object, object]) -> set[Path]:
    """The modules' weights that are no parameters: buffers that are DTensors."""
    return {p for p, w in weights.items() if p[0] in modules and not isinstance(w, nn.Parameter)}
