"""Which of the things that an object holds may be state, and which are handles.

A *handle* is whatever the code that made it must make again: a file, a lock, a group, a logger, a
function, or the machinery of torch and of the frameworks.
"""

import contextlib
import functools
import sys
import types
from typing import Any

import torch
from torch import nn
from torch.utils import data

_MACHINERY = (
    *("inprocess.", "torch.", "numpy.", "torchdata.", "datasets.", "tokenizers.", "tqdm."),
    *("accelerate.", "deepspeed.", "megatron.", "lightning.", "lightning_", "pytorch_lightning."),
    *("transformers.integrations.", "transformers.tokenization", "transformers.processing"),
    *("transformers.trainer_callback.", "transformers.trainer_utils."),
    *("torchtitan.components.checkpoint.", "torchtitan.components.metrics.", "torchtitan.tools."),
    "torchtitan.distributed.",
)
_TORCHS_STATE = (
    *("torch.nn.modules.", "torch.nn.utils.", "torch.ao.", "torch.optim."),
    *("torch.distributed.algorithms.", "torch.distributed.optim.post_local"),
)
_OWNS_A_RESOURCE = "close", "fileno", "finish", "flush", "shutdown", "__exit__", "__del__"
_COMPLETE = data.Dataset, data.DataLoader, torch.optim.lr_scheduler.LRScheduler

MODULE_FIELDS = frozenset(vars(nn.Module())) | {"_compiled_call_impl"}
OPTIMIZER_FIELDS = {
    *("state", "param_groups", "defaults", "_opt_called", "_zero_grad_profile_name"),
    *("grad_scale", "found_inf", "_warned_capturable_if_run_uncaptured"),
}


def is_loader(thing: object) -> bool:
    """Whether it hands out data and has a `state_dict`, which is then trusted with its position."""
    return _is_loader(type(thing))


def _is_loader(kind: type) -> bool:
    iterates = getattr(kind, "__iter__", None) or getattr(kind, "__next__", None)
    is_container = issubclass(kind, nn.Module | torch.optim.Optimizer | dict)
    return bool(iterates) and hasattr(kind, "state_dict") and not is_container


def is_open(kind: type, is_given: bool = False) -> bool:
    """Whether the attributes of its instances may be state."""
    if kind is types.SimpleNamespace:
        return True
    if kind.__name__.startswith("FSDP") and issubclass(kind, nn.Module):
        kind = kind.__bases__[-1]  # FSDP2 gives a layer a subclass of its own.
    home = f"{kind.__module__}."
    if issubclass(kind, type) or _is_loader(kind) or home.startswith("inprocess."):
        return False
    if is_given and not hasattr(kind, "state_dict") and not issubclass(kind, data.DataLoader):
        return True
    if issubclass(kind, _COMPLETE) or _is_standard(home):
        return False
    if home.startswith(_MACHINERY) and not home.startswith(_TORCHS_STATE):
        return False
    is_stateful = issubclass(kind, nn.Module) or hasattr(kind, "state_dict")
    owns = any(hasattr(kind, method) for method in _OWNS_A_RESOURCE)
    return is_stateful or not (owns and _is_installed(kind.__module__))


def _is_standard(home: str) -> bool:
    return home.partition(".")[0] in sys.stdlib_module_names - {"__main__"}


@functools.cache
def _is_installed(module: str) -> bool:
    return "-packages/" in str(getattr(sys.modules.get(module), "__file__", ""))


def attributes(thing: Any) -> dict[str, Any]:
    """Those in its dictionary and its slots. No property is run."""
    state = None
    with contextlib.suppress(TypeError):  # It is written in C.
        state = object.__getstate__(thing)
    parts: Any = state if isinstance(state, tuple) else [state]
    return {name: value for part in parts if part for name, value in part.items()}


def assign(thing: Any, name: str, value: Any) -> None:
    """Sets an attribute, past any `__setattr__` or property of its class."""
    if isinstance(getattr(type(thing), name, None), types.MemberDescriptorType):
        object.__setattr__(thing, name, value)
    else:
        vars(thing)[name] = value
