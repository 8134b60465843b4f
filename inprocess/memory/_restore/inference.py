"""Works out the local state of a rank that left none for the step. No I/O."""

import zlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

from inprocess.memory._capture.records import LocalState, Metadata, Path, PreUpdate


class Guess(NamedTuple):
    """A local state that was worked out."""

    local_state: LocalState
    doubtful: set[Path]
    """The values that may not be what the rank had, or would have had."""


def checksums(local_state: LocalState) -> dict[Path, int]:
    return {path: zlib.crc32(data) for path, data in local_state.items()}


def complete(own: PreUpdate, donors: Sequence[Metadata]) -> Guess:
    """For a rank that began the update: takes from a replica what that changed until its commit."""
    pairs = [
        (donor.pre_update, donor.local_state)
        for donor in donors
        if donor.pre_update and donor.local_state
    ]
    if not pairs:
        return Guess(own.local_state, set(own.local_state))
    (theirs, after), local_state, doubtful = pairs[0], {}, set()
    for path in after | own.local_state:
        value, new = own.local_state.get(path), after.get(path)
        if path in own.earlier or any(p.local_state.get(path) != n.get(path) for p, n in pairs):
            history = theirs.local_state.get(path), theirs.earlier.get(path)
            agreed = all(committed.get(path) == new for _, committed in pairs)
            if agreed and history == (value, own.earlier.get(path)):
                value = new
            else:
                doubtful.add(path)
        if value is not None:
            local_state[path] = value
    return Guess(local_state, doubtful)


def borrow(
    donors: Sequence[Metadata],
    fresh: LocalState,
    first: dict[Path, int],
    keep: Callable[[Path], bool],
) -> Guess:
    """For a rank with no past: a replica's local state, but for the values that differ by rank.

    Those stay as in `fresh`, unless `keep` says otherwise. `first` is how another rank's started.
    """
    local_states = [donor.local_state for donor in donors if donor.local_state]
    differing = {
        path for path, data in local_states[0].items() if local_states[-1].get(path) != data
    }
    differing |= {path for path, crc in checksums(fresh).items() if first.get(path, crc) != crc}
    own = {path: fresh[path] for path in differing if path in fresh and not keep(path)}
    return Guess(local_states[0] | own, differing)
