"""A forked child must not keep this rank's sockets open, or the rank's death would not show."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator

from inprocess._os import sockets

_sources: list[Callable[[], Iterable[int]]] = []


@contextlib.contextmanager
def closing(descriptors: Callable[[], Iterable[int]]) -> Iterator[None]:
    _sources.append(descriptors)
    try:
        yield
    finally:
        _sources.clear()


def _in_child() -> None:
    while _sources:
        sockets.disown(_sources.pop()())


os.register_at_fork(after_in_child=_in_child)
