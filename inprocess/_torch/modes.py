"""Gradient mode and autocast, which stay switched when an interrupt lands in their `__exit__`."""

from typing import Any

import torch

_DEVICES = "cpu", "cuda"


class Modes:
    """The modes as they were on this thread when the wrapped call began."""

    def __init__(self) -> None:
        self._grad, self._depth = torch.is_grad_enabled(), _autocast_depth()
        self._autocast = {device: torch.is_autocast_enabled(device) for device in _DEVICES}

    def restore(self, torch: Any) -> None:
        torch.set_grad_enabled(self._grad)
        for device, enabled in self._autocast.items():
            torch.set_autocast_enabled(device, enabled)
        # Above depth 0, autocast would go on using its casts of weights that have since changed.
        for _ in range(_autocast_depth() - self._depth):
            torch.autocast_decrement_nesting()
        torch.clear_autocast_cache()


def _autocast_depth() -> int:
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()
