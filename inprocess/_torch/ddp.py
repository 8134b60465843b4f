"""A module that outlives an attempt must not bring its last DDP wrapper along."""

import weakref
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from inprocess._torch.patches import Patches


class Replicas:
    def __init__(self) -> None:
        self._wrappers: list[weakref.ref[Any]] = []
        self._modules: list[weakref.ref[nn.Module]] = []

    def install(self, patches: Patches) -> None:
        patches.add(DistributedDataParallel, "_ddp_init_helper", self._wrap)

    def detach(self, parallel: Any) -> None:
        """An old reducer's hooks would still fire, and the failed step's gradients be added to."""
        wrappers, modules, self._wrappers, self._modules = self._wrappers, self._modules, [], []
        for ref in modules:
            if (module := ref()) is not None:
                module.zero_grad()
        for ref in wrappers:
            if hasattr(wrapper := ref(), "reducer"):
                parallel.DistributedDataParallel._remove_autograd_hooks(wrapper)
                for hook in wrapper._accum_grad_hooks:  # type: ignore[union-attr]
                    hook.remove()

    def _wrap(self, wrapped: Any, wrapper: Any, args: Any, kwargs: Any) -> Any:
        self._wrappers.append(weakref.ref(wrapper))
        self._modules.append(weakref.ref(wrapper.module))
        return wrapped(*args, **kwargs)
