"""Works out the note of a rank that left none for the step. No I/O."""

import zlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

from inprocess.memory._capture.records import Note, Parcel, Path, Prelude


class Guess(NamedTuple):
    note: Note
    doubtful: set[Path]
    """The values that may not be what the rank had, or would have had."""


def checksums(note: Note) -> dict[Path, int]:
    return {path: zlib.crc32(data) for path, data in note.items()}


def complete(own: Prelude, donors: Sequence[Parcel]) -> Guess:
    """For a rank that began the update: takes from a replica what that changed until its commit."""
    pairs = [(donor.prelude, donor.note) for donor in donors if donor.prelude and donor.note]
    if not pairs:
        return Guess(own.note, set(own.note))
    (theirs, after), note, doubtful = pairs[0], {}, set()
    for path in after | own.note:
        value, new = own.note.get(path), after.get(path)
        if path in own.earlier or any(p.note.get(path) != n.get(path) for p, n in pairs):
            history = theirs.note.get(path), theirs.earlier.get(path)
            agreed = all(committed.get(path) == new for _, committed in pairs)
            if agreed and history == (value, own.earlier.get(path)):
                value = new
            else:
                doubtful.add(path)
        if value is not None:
            note[path] = value
    return Guess(note, doubtful)


def borrow(
    donors: Sequence[Parcel], fresh: Note, first: dict[Path, int], keep: Callable[[Path], bool]
) -> Guess:
    """For a rank with no past: a replica's note, but for the values that differ by rank.

    Those stay as in `fresh`, unless `keep` says otherwise. `first` is how another rank's started.
    """
    notes = [donor.note for donor in donors if donor.note]
    differing = {path for path, data in notes[0].items() if notes[-1].get(path) != data}
    differing |= {path for path, crc in checksums(fresh).items() if first.get(path, crc) != crc}
    own = {path: fresh[path] for path in differing if path in fresh and not keep(path)}
    return Guess(notes[0] | own, differing)
