"""The phases of a restart, as the parts of the library see them."""

from collections.abc import Callable

from inprocess.state import State

Endpoint = tuple[str, int]


class Participant:
    """Something that holds a part of an attempt. It overrides the phases that concern it.

    `drain` and `abort` run on the abort thread, and the rest on the function's.
    """

    def begin(self, state: State, store: Endpoint) -> None:
        """Takes the attempt's rank and store."""

    def finish(self) -> None:
        """Completes the work of a function that has returned. It can still be aborted."""

    def drain(self, patient: Callable[[], bool]) -> None:
        """Waits for what must not be cut, for as long as `patient()` holds."""

    def abort(self, devices: bool) -> bool:
        """Breaks waits without blocking, and returns whether any is left for another round.

        A wait on the host fails loudly, but an aborted collective on a device yields garbage, so
        those are left alone unless `devices` is set. Once the function has unwound, its own thread
        runs the last rounds.
        """
        return False

    def release(self, aborted: bool) -> None:
        """Drops groups, workers and writers."""

    def reset(self, before: State | None, after: State) -> None:
        """Clears what would outlive an attempt. `before` is `None` ahead of a call's first."""
