"""Gradient mode, autocast, device and stream, which an interrupted attempt leaves switched."""

from typing import Any

import torch

from inprocess._torch import cuda

_DEVICES = "cpu", "cuda"


class Modes:
    """The modes as they were on this thread when the wrapped call began."""

    def __init__(self) -> None:
        self._grad, self._depth = torch.is_grad_enabled(), _autocast_depth()
        self._autocast = {device: torch.is_autocast_enabled(device) for device in _DEVICES}
        self._streams = {index: torch.cuda.current_stream(index) for index in cuda.devices()}
        self._device = torch.cuda.current_device() if self._streams else None

    def restore(self, torch: Any) -> None:
        torch.set_grad_enabled(self._grad)
        for device, enabled in self._autocast.items():
            torch.set_autocast_enabled(device, enabled)
        # Above depth 0, autocast would go on using its casts of weights that have since changed.
        for _ in range(_autocast_depth() - self._depth):
            torch.autocast_decrement_nesting()
        torch.clear_autocast_cache()
        if not (used := cuda.devices()):
            return
        current = self._device if self._device in used else cuda.own_device()
        for index in used:  # This sets the device too.
            torch.cuda.set_stream(self._streams.get(index) or torch.cuda.default_stream(index))
        torch.cuda.set_device(current)


def _autocast_depth() -> int:
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()
