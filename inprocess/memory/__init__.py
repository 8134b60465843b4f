"""Training state that outlives an attempt."""

import os
from typing import TYPE_CHECKING, Any

import attrs

from inprocess.exception import RestartError
from inprocess.memory._options import Options
from inprocess.rank_assignment._layout import Layout

if TYPE_CHECKING:
    from inprocess.call import CallWrapper
    from inprocess.memory._recorder import Recorder

__all__ = ["Memory"]


class Memory:
    """What `call.remember()` returns. It serves until the attempt ends."""

    def __init__(self, call: "CallWrapper", recorder: "Recorder") -> None:
        self._call, self._recorder = call, recorder

    @property
    def step(self) -> int:
        """How many steps have been committed."""
        return self._recorder.step

    def commit(self) -> None:
        """Ends a step, pings, and is a safe point. Every active rank must call it equally often."""
        if self._call._attempt.cache.recorder is not self._recorder:
            raise RestartError("This Memory's attempt has ended. Call remember() in each attempt.")
        self._recorder.commit()
        self._call.ping(self.step)
        self._call.safe_point()


def _remember(
    self: "CallWrapper",
    /,
    *,
    layout: Layout | None = None,
    snapshot: bool = False,
    every: int = 1,
    checkpoint_dir: str | os.PathLike[str] | None = None,
    checkpoint_every: int = 1000,
    **objects: Any,
) -> Memory:
    """Gives `objects` the newest step that is whole, and keeps their state from then on.

    Every active rank must call it, once in each attempt. An object is anything with `state_dict`
    and `load_state_dict`, or a random generator. `layout` says which ranks are replicas, if the
    rank policy does not. `snapshot` copies the state at each commit. Shards are copied to another
    rank every `every` steps, and a checkpoint goes to `checkpoint_dir` every `checkpoint_every`.
    """
    from inprocess.memory._capture.objects import Objects
    from inprocess.memory._recorder import Recorder

    placement, cache = self._attempt.placement(), self._attempt.cache
    options = Options(
        layout=layout or self._layout or placement.layout or Layout(),
        snapshot=snapshot,
        every=every,
        checkpoint_dir=checkpoint_dir,
        checkpoint_every=checkpoint_every,
    )
    if not objects:
        raise TypeError("remember() needs objects, as in remember(model=model).")
    if cache.recorder:
        raise RestartError("remember() was called twice in one attempt. Pass all objects at once.")
    if placement.restarts or checkpoint_dir:
        placement.check(options.layout)
    else:  # With nothing to restore from, the ranks have nothing to say to each other.
        placement, options = placement.alone(), attrs.evolve(options, layout=Layout())
    cache.recorder = Recorder(
        self, placement, cache, Objects(objects, placement.state.rank), options
    )
    cache.recorder.start()
    return Memory(self, cache.recorder)
