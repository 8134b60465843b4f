"""The position in Lightning's training data."""

from collections.abc import Callable
from typing import Any, Self

from lightning.pytorch.utilities import CombinedLoader

from inprocess.data._position import Position
from inprocess.data._stateful import Supplement, is_torchdatas
from inprocess.exception import RestartAbort


class Data:
    """Follows the loaders, by their own state if they have one, and else by counting.

    Where the data has no length, Lightning holds one batch more than it has trained on.
    """

    def __init__(self, ping: Callable[[], None]) -> None:
        self._position = Position(ping)
        self._stateful: list[Any] = []
        self._earlier: list[Any] = []
        self._loaded: Any = None
        self._ahead = self.resumes = False

    def follow(self, combined: Any, prefetches: bool) -> None:
        if type(combined) not in (CombinedLoader, _Followed):
            raise RestartAbort(f"The position in a {type(combined).__name__} cannot be remembered.")
        combined.__class__, combined.data = _Followed, self
        loaders = combined.flattened
        self._ahead = prefetches and not _has_length(combined)
        stateful = [
            x for x in loaders if hasattr(x, "state_dict") and hasattr(x, "load_state_dict")
        ]
        if stateful and loaders[1:] and (self._ahead or len(stateful) < len(loaders)):
            raise RestartAbort(
                "Of several training loaders, all must have a state_dict and a length, or none may "
                "have a state_dict."
            )
        self._stateful = []
        for loader in stateful:
            self._stateful.append(loader)
            if is_torchdatas(loader):
                self._stateful.append(position := Supplement("the loader", loader))
                if problem := position.problem():
                    raise RestartAbort(f"The training loader {problem}.")
        self._position.follow([] if stateful else loaders)

    def state_dict(self) -> dict[str, Any]:
        if self._stateful:
            return {"loaders": self._earlier if self._ahead else self._states()}
        return self._position.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._loaded = state

    def begin(self, start: Callable[[], Any]) -> int:
        """Returns how many batches of the pass have been taken."""
        resumes, self.resumes = self.resumes, False
        if resumes and not self._stateful:
            self._position.load_state_dict(self._loaded)
            self._position.resume(start, self._ahead)
            return self._position.taken
        for loader, state in zip(
            self._stateful, self._loaded["loaders"] if resumes else (), strict=False
        ):
            loader.load_state_dict(state)
        self._position.begin(start)
        return 0

    def next(self) -> Any:
        if self._ahead:
            self._earlier = self._states()
        return next(self._position)

    def _states(self) -> list[Any]:
        return [loader.state_dict() for loader in self._stateful]


class _Followed(CombinedLoader):
    """Takes the place of the class, since Lightning makes and reads the object in one method."""

    data: Data
    _iterator: Any

    def __iter__(self) -> Self:
        def start() -> Any:
            CombinedLoader.__iter__(self)
            return iter(lambda: CombinedLoader.__next__(self), None)

        taken = self.data.begin(start)
        self._iterator._idx = taken
        return self

    def __next__(self) -> Any:
        return self.data.next()


def _has_length(combined: Any) -> bool:
    try:
        return all(len(loader) >= 0 for loader in combined.flattened)
    except (TypeError, NotImplementedError):
        return False
