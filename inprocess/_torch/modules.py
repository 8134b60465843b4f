"""What torch knows of how a module is saved and loaded."""

from collections.abc import Iterable
from typing import Any

from torch import nn

_METHODS = "state_dict", "load_state_dict", "_load_from_state_dict", "get_extra_state"
_HOOKS = "_state_dict_hooks", "_load_state_dict_pre_hooks", "_load_state_dict_post_hooks"


def has_buffers(layers: Iterable[nn.Module]) -> bool:
    return any(layer._buffers for layer in layers)


def is_plain(layers: list[nn.Module]) -> bool:
    """Whether loading a complete state into their module does no more than copy each tensor."""
    methods = {getattr(kind, name) for kind in set(map(type, layers)) for name in _METHODS}
    hooked = any(getattr(layer, hooks) for layer in layers for hooks in _HOOKS)
    patched = any(vars(layer).keys() & _METHODS for layer in layers)
    inherited = all(str(method.__module__).startswith("torch.nn.modules.") for method in methods)
    return inherited and not hooked and not patched


def has_flat_shards(module: nn.Module) -> bool:
    """Whether FSDP1 or DeepSpeed's stage 3 has sharded it. Its `state_dict` is then of no use."""
    wrapped = any("_fsdp_wrapped_module" in layer._modules for layer in module.modules())
    return wrapped or any(hasattr(parameter, "ds_tensor") for parameter in module.parameters())


def flat_shards(module: nn.Module) -> dict[str, Any]:
    """The memory of this rank's shards, as parameters, and the buffers."""
    state: dict[str, Any] = {}
    for name, parameter in module.named_parameters():
        shard = getattr(parameter, "ds_tensor", parameter)
        is_own = type(shard) is nn.Parameter
        state[name] = shard if is_own else nn.Parameter(shard.detach(), parameter.requires_grad)
    for prefix, layer in module.named_modules():
        for name, buffer in layer._buffers.items():
            if buffer is not None and name not in layer._non_persistent_buffers_set:
                state[f"{prefix}.{name}".lstrip(".")] = buffer
    return state
