"""Hooks that decide whether a rank may take part in the next attempt."""

import functools
from datetime import timedelta

import attrs

from inprocess._hook import Hook
from inprocess._threads import call_within
from inprocess._values import at_least, duration, named
from inprocess.exception import RestartError
from inprocess.state import State

__all__ = ["CudaHealthCheck", "FaultCounter", "FaultCounterExceeded", "HealthCheck"]


class HealthCheck(Hook):
    """Runs before each attempt and after a failed one. If it raises, this rank leaves."""


class CudaHealthCheck(HealthCheck):
    """Fails if this rank's GPU does not finish its work within `timeout`.

    A process that has not used CUDA passes.
    """

    def __init__(self, timeout: float | timedelta | None = 30) -> None:
        self.timeout = named("timeout", timeout, duration)

    def __call__(self, state: State) -> State:
        import torch

        if torch.cuda.is_initialized():
            device = torch.cuda.current_device()
            synchronize = functools.partial(torch.cuda.synchronize, device)
            call_within(synchronize, self.timeout, f"The work on cuda:{device}")
        return state


class FaultCounterExceeded(RestartError):
    """This rank has caused more faults than `FaultCounter` allows."""


@attrs.define(eq=False, slots=False)
class FaultCounter(HealthCheck):
    """Fails a rank that has caused more than `max_rank_faults` faults."""

    max_rank_faults: int | None = attrs.field(default=None, validator=at_least(0, or_none=True))

    def __call__(self, state: State) -> State:
        if self.max_rank_faults is not None and state.fault_count > self.max_rank_faults:
            raise FaultCounterExceeded(
                f"this rank has caused {state.fault_count} faults, "
                f"and max_rank_faults is {self.max_rank_faults}"
            )
        return state
