"""What the six kinds of hook have in common."""

import abc

from inprocess.state import State


class Hook(abc.ABC):
    """The base of the user's hooks. Any callable that takes a `State` will do as well."""

    @abc.abstractmethod
    def __call__(self, state: State) -> State | None: ...
