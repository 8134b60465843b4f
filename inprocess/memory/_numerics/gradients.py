"""The gradients of the remembered parameters."""

from collections.abc import Iterable

from torch import Tensor

from inprocess._torch import finite, optimizers, tensors
from inprocess.memory._capture.objects import Objects


def parameters(objects: Objects) -> list[Tensor]:
    """Those of the modules and of the optimizers, each once."""
    every: list[Tensor] = [p for module in objects.modules.values() for p in module.parameters()]
    every += [p for each in objects.optimizers.values() for p in optimizers.parameters(each)]
    return list({id(p): p for p in every if tensors.is_dense(p)}.values())


def gradients_are_finite(of: Iterable[Tensor]) -> bool:
    gradients = [gradient for parameter in of if (gradient := parameter.grad) is not None]
    return not finite.not_finite(dict(enumerate(gradients)))


def hold_nan(weights: Iterable[Tensor]) -> bool:
    """An infinity does not count, since a mask may hold one."""
    found = dict(enumerate(weights))
    return any(finite.has_nan(found[number]) for number in finite.not_finite(found))
