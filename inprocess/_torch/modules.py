"""What torch knows of how a module is saved and loaded."""

from collections.abc import Iterable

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
