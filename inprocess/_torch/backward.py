"""Sees each gradient as this rank computes it, before DDP or FSDP2 mixes in those of the others."""

import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge


class GradientHooks:
    """Calls `see` with every gradient of the parameters that it watches, until it is removed.

    The hooks are on autograd's accumulators. One on the tensor would run before the user's later
    ones, and one after the accumulation would see what an earlier micro-batch has reduced.
    """

    def __init__(self, see: Callable[[Tensor], None]) -> None:
        self._see = see
        self._watched: dict[int, tuple[Tensor, object]] = {}
        """With its accumulator, which a parameter holds only weakly."""
        self._handles: list[Any] = []

    def watch(self, parameters: Iterable[Tensor]) -> None:
        for parameter in parameters:
            learns = parameter.is_leaf and (parameter.is_floating_point() or parameter.is_complex())
            if learns and id(parameter) not in self._watched:
                accumulator = _accumulator(parameter)
                self._watched[id(parameter)] = parameter, accumulator
                self._handles.append(accumulator.register_prehook(self._before_accumulating))

    def watch_unsharded(self, model: nn.Module) -> None:
        """FSDP2 computes gradients for other tensors, which a layer holds only while it runs."""
        fsdp = sys.modules.get("torch.distributed.fsdp")
        for layer in model.modules() if fsdp else ():
            if fsdp and isinstance(layer, fsdp.FSDPModule):
                self._watch_in_first_forward(layer)

    def remove(self) -> None:
        while self._handles:
            self._handles.pop().remove()
        self._watched.clear()

    def _watch_in_first_forward(self, layer: nn.Module) -> None:
        def hook(layer: nn.Module, args: object) -> None:
            if not torch.is_inference_mode_enabled():
                self.watch(layer.parameters())
                handle.remove()

        handle = layer.register_forward_pre_hook(torch.compiler.disable(hook))
        self._handles.append(handle)

    def _before_accumulating(self, gradients: tuple[Tensor | None, ...]) -> None:
        if gradients[0] is not None:
            self._see(gradients[0])


def _accumulator(parameter: Tensor) -> Any:
    """Also of a parameter that is frozen for now."""
    learns = parameter.requires_grad
    try:
        return get_gradient_edge(parameter.requires_grad_()).node
    finally:
        parameter.requires_grad_(learns)
