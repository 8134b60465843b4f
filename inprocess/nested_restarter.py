"""Hooks that print the state lines that monitors of NVIDIA's nested restarter read.

Each line is printed once for the job, by whichever rank then speaks for it. `special_rank` is
accepted and unused, since any given rank may be lost.
"""

import functools
import os
import sys

import attrs

from inprocess._os.output import Writer
from inprocess.abort import Abort
from inprocess.completion import Completion
from inprocess.initialize import Initialize
from inprocess.state import State
from inprocess.terminate import Terminate

__all__ = [
    "NestedRestarterAborted",
    "NestedRestarterFinalized",
    "NestedRestarterHandlingCompleted",
    "NestedRestarterHandlingStarting",
]


@functools.cache
def _writer(pid: int) -> Writer:
    return Writer()


@attrs.define(eq=False, slots=False)
class _Printer:
    """Prints state lines on the rank that speaks for the job."""

    special_rank: int | None = None

    def _print(self, state: State, *lines: str) -> State:
        for line in lines if state.speaks else ():
            text = f"[NestedRestarter] name=[InProcess] state={line}\n"
            emit = functools.partial(print, text, end="", flush=True)
            _writer(os.getpid()).write(emit, [sys.stdout])
        return state


class NestedRestarterHandlingCompleted(_Printer, Initialize):
    """Prints its line, as the hook `initialize`."""

    def __call__(self, state: State) -> State:
        if state.iteration == 0:
            return self._print(state, "initialize")
        missed = ["handling stage=starting"] if state.speaker_was_lost else []
        return self._print(state, *missed, "handling stage=completed")


class NestedRestarterHandlingStarting(_Printer, Abort):
    """Prints its line, as the hook `abort`."""

    def __call__(self, state: State) -> State:
        return self._print(state, "handling stage=starting")


class NestedRestarterFinalized(_Printer, Completion):
    """Prints its line, as the hook `completion`."""

    def __call__(self, state: State) -> State:
        return self._print(state, "finalized")


class NestedRestarterAborted(_Printer, Terminate):
    """Prints its line, as the hook `terminate`."""

    def __call__(self, state: State) -> State:
        return self._print(state, "aborted")
