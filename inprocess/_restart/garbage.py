"""Frees the last attempt's objects before the next begins, without a full collection each time.

With torch imported, a full collection takes longer than the rest of a restart. Freezing what was
there before makes it take under a millisecond.
"""

import contextlib
import gc
import sys
from collections.abc import Iterator

import torch
import torch.distributed as dist

from inprocess._interfaces.participant import Participant
from inprocess._os import introspection

_WORTH_FREEZING = 20  # Modules imported since the last freeze.
_FROZEN_BY_PYTHON = 1000  # 3.12 keeps a few hundred immortal objects in the frozen generation.


class Collector(Participant):
    """Collects garbage. What was there when the call began is frozen until it ends."""

    def __init__(self) -> None:
        self._modules = len(sys.modules)
        # Thawing would undo the user's own freeze.
        self._may_freeze = gc.get_freeze_count() < _FROZEN_BY_PYTHON

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        if not self._may_freeze:
            yield
            return
        # A full pass writes to every object, so a forked rank would copy its parent's whole heap.
        gc.collect(2 if torch.cuda.is_initialized() else 1)
        gc.freeze()
        try:
            yield
        finally:
            gc.unfreeze()

    def release(self, aborted: bool) -> None:
        self.collect()

    def collect(self) -> None:
        gc.collect()
        if self._may_freeze and len(sys.modules) >= self._modules + _WORTH_FREEZING:
            self._modules = len(sys.modules)
            # A model that a global still holds would be pinned for good by a freeze.
            heavy = torch.nn.Module, torch.nn.Parameter, torch.optim.Optimizer, dist.ProcessGroup
            if not introspection.instances(*heavy):
                gc.freeze()
