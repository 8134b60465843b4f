"""What one process keeps from one attempt to the next: tensors and plain data, nothing else."""

import contextlib
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from torch import Tensor

from inprocess._torch import tensors
from inprocess.exception import TimeoutError
from inprocess.memory._capture.records import Generation, Note, Parcel
from inprocess.memory._capture.snapshot import Frame, Pool
from inprocess.memory._capture.window import Window

if TYPE_CHECKING:
    from inprocess.memory._checkpoints.directory import Writing
    from inprocess.memory._recorder import Recorder

_LONGEST_RELEASE = 60.0


class Vault:
    def __init__(self) -> None:
        self.committed: int | None = None
        """The last step that this process saw committed."""
        self.witness = True
        """It has been active in every attempt, so the job has made no update without it."""
        self.updated = False
        self.recorder: Recorder | None = None
        self.writing: Writing | None = None
        self.window, self.pool = Window(), Pool()
        self.listeners: list[threading.Thread] = []
        self._frames: dict[tuple[Generation, int], Frame] = {}
        self._built: dict[str, tuple[weakref.ref[Any], Note]] = {}

    def as_built(self, given: Mapping[str, Any], note: Note) -> Note:
        """`note`, but with each object that has outlived an attempt as it was when first seen."""
        for name, thing in given.items():
            if name in self._built and self._built[name][0]() is thing:
                note = {p: data for p, data in note.items() if p[0] != name} | self._built[name][1]
                continue
            with contextlib.suppress(TypeError):  # It takes no weak reference.
                own = {path: data for path, data in note.items() if path[0] == name}
                self._built[name] = weakref.ref(thing), own
        return note

    def frames(self) -> list[Frame]:
        return list(self._frames.values())

    def get(self, generation: Generation, rank: int) -> Frame:
        return self._frames[generation, rank]

    def put(self, frame: Frame) -> None:
        self._frames[frame.parcel.generation, frame.parcel.rank] = frame

    def add(self, frame: Frame) -> None:
        self._frames.setdefault((frame.parcel.generation, frame.parcel.rank), frame)

    def keep_only(self, wanted: Callable[[Generation], bool], reuse: bool = False) -> None:
        self.pool.clear()
        for key in list(self._frames):
            if not wanted(key[0]):
                frame = self._frames.pop(key, None)
                self.pool.give(frame if reuse else None)

    def prune(self, successor: Parcel, keep: Collection[int]) -> None:
        """Drops that rank's frames of that attempt, but for the steps in `keep`."""
        owner = successor.generation.attempt, successor.rank
        for generation, rank in list(self._frames):
            if (generation.attempt, rank) == owner and generation.step not in keep:
                self.pool.give(self._frames.pop((generation, rank), None))

    def kept_bytes(self) -> int:
        """How much of the GPU's memory it holds."""
        storages = [weight.untyped_storage() for weight in self._borrowed() if weight.is_cuda]
        return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())

    def begin(self, active: bool) -> None:
        self.witness &= active
        self.window = Window()

    def finish(self) -> None:
        """The function has returned."""
        if self.recorder:
            self.recorder.finish()

    def release(self, break_waits: Callable[[], object]) -> None:
        """Lets go of the attempt's objects, groups and threads."""
        deadline = time.monotonic() + _LONGEST_RELEASE
        while self.listeners:
            if time.monotonic() > deadline:
                name = self.listeners.pop().name
                raise TimeoutError(f"The thread {name} did not end in {_LONGEST_RELEASE:g} s.")
            if self.listeners[-1].is_alive():
                break_waits()
                self.listeners[-1].join(0.001)
            else:
                self.listeners.pop()
        for frame in self.frames():
            if not frame.is_intact():
                frame.spoil()
            frame.watched = []
        if recorder := self.recorder:
            self.recorder = None
            recorder.close()

    def isolate(self) -> None:
        """Copies the weights of a model that outlived its attempt: the next may write them."""
        ours = Counter(weight.untyped_storage().data_ptr() for weight in self._borrowed())
        for frame in self.frames():
            for path, weight in frame.weights.items() if frame.buffer is None else ():
                if tensors.storage_users(weight) > ours[weight.untyped_storage().data_ptr()]:
                    frame.weights[path] = weight.to("cpu", copy=True)
                    ours[weight.untyped_storage().data_ptr()] -= 1

    def close(self) -> None:
        """The wrapped call is ending."""
        self.keep_only(lambda _: False)
        if self.writing:
            self.writing.wait()

    def _borrowed(self) -> Iterator[Tensor]:
        for frame in self.frames():
            yield from frame.weights.values() if frame.buffer is None else ()
