"""What the six kinds of hook have in common."""

import abc

from inprocess.state import State


class Hook(abc.ABC):
    """Subclassing is optional: any callable that takes a `State` is a hook."""

    @abc.abstractmethod
    def __call__(self, state: State) -> State | None: ...
