"""Hooks that free a rank from its waits when an attempt ends."""

import os
import sys
from pathlib import Path

from inprocess._interfaces.hook import Hook
from inprocess.state import State

__all__ = [
    "Abort",
    "AbortPersistentCheckpointProcesses",
    "AbortTorchDistributed",
    "AbortTransformerEngine",
]


class Abort(Hook):
    """Runs on a thread of the wrapper's, while the function may still be blocked."""


class AbortTorchDistributed(Abort):
    """Aborts the attempt's NCCL and Gloo groups and its store.

    The wrapper does that after the last abort hook in any case; list this one to have it done
    before others. With `torch_fr_trace_path`, it first saves torch's flight recorder there.
    """

    def __init__(self, torch_fr_trace_path: str | os.PathLike[str] | None = None) -> None:
        self.torch_fr_trace_path = torch_fr_trace_path

    def __call__(self, state: State) -> State:
        from inprocess._restart import runtime

        if self.torch_fr_trace_path:
            from inprocess._torch import flight_recorder

            flight_recorder.save(Path(self.torch_fr_trace_path), state.iteration, state.rank)
        runtime.break_waits()
        return state


class AbortTransformerEngine(Abort):
    """Frees Transformer Engine's communication buffers and FP8 state, if it is imported."""

    def __call__(self, state: State) -> State:
        if base := sys.modules.get("transformer_engine.pytorch.module.base"):
            base.destroy_ub()
            base.FP8GlobalStateManager.reset()
        return state


class AbortPersistentCheckpointProcesses(Abort):
    """Ends the writer process of `torch.distributed.checkpoint.async_save`, if there is one.

    The wrapper does that in any case, once the function has unwound.
    """

    def __call__(self, state: State) -> State:
        from inprocess._restart import runtime

        runtime.kill_checkpoint_writers()
        return state
