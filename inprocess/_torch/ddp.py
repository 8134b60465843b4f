"""A module that outlives an attempt must not bring its last DDP wrapper along."""

import weakref
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from inprocess._torch.patches import Patches

_wrappers: list[weakref.ref[Any]] = []
"""Of the process, since a later wrapped call may wrap the same module."""


class DdpWrappers:
    """Notes each DDP wrapper as it is made."""

    def __init__(self, patches: Patches) -> None:
        self._modules: list[weakref.ref[nn.Module]] = []
        patches.add(DistributedDataParallel, "_ddp_init_helper", self._wrap)

    def detach(self, parallel: Any) -> None:
        """Removes old reducers' hooks, which would still fire, and the failed step's gradients."""
        modules, self._modules = self._modules, []
        for ref in modules:
            if (module := ref()) is not None:
                module.zero_grad()
        while _wrappers:
            if hasattr(wrapper := _wrappers.pop()(), "reducer"):
                parallel.DistributedDataParallel._remove_autograd_hooks(wrapper)
                for hook in wrapper._accum_grad_hooks:  # type: ignore[union-attr]
                    hook.remove()

    def _wrap(self, wrapped: Any, wrapper: Any, args: Any, kwargs: Any) -> Any:
        _wrappers.append(weakref.ref(wrapper))
        self._modules.append(weakref.ref(wrapper.module))
        return wrapped(*args, **kwargs)
