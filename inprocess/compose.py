"""Chains of hooks or of policies."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

__all__ = ["Compose"]

T = TypeVar("T")
Step: TypeAlias = Callable[[Any], Any]
Steps: TypeAlias = "Step | Sequence[Steps] | None"


class Compose:
    """`Compose(a, b)` is `a(b(x))`. A step that returns `None` passes its input on."""

    def __init__(self, *steps: Steps) -> None:
        self._steps = flatten(steps[::-1])

    def __call__(self, value: T) -> T:
        for step in self._steps:
            result = step(value)
            if isinstance(result, type(value)):
                value = result
        return value

    def __repr__(self) -> str:
        return f"Compose({', '.join(map(repr, self._steps[::-1]))})"


def flatten(steps: Steps) -> tuple[Step, ...]:
    """Returns the callables in `steps`, in the order in which they run."""
    if steps is None:
        return ()
    if isinstance(steps, Compose):
        return steps._steps
    if isinstance(steps, list | tuple):
        return tuple(step for part in steps for step in flatten(part))
    if isinstance(steps, type):
        raise TypeError(f"{steps.__name__} is a class. Pass an instance: {steps.__name__}(...).")
    if not callable(steps):
        raise TypeError(f"{steps!r} is neither a callable nor a list of callables.")
    return (steps,)
