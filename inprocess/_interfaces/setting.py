"""State of the process that an attempt can switch, as the restart sees it."""

from collections.abc import Callable
from typing import Any, NamedTuple


class Setting(NamedTuple):
    """Reads a value, and puts it back.

    A `dict` stands for things that are installed one by one, such as hooks. `write` then removes
    those that are not in it.
    """

    read: Callable[[], Any]
    write: Callable[[Any], object]
