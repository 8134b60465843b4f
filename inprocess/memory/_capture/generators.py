"""Gives random generators a `state_dict` and a `load_state_dict`."""

import array
import random
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch

from inprocess._torch import cuda, streams
from inprocess.memory._capture import codec

T = TypeVar("T")
_TRACKERS = {
    "megatron": "megatron.core.tensor_parallel.random",
    "deepspeed": "deepspeed.runtime.activation_checkpointing.checkpointing",
}


class Generator(NamedTuple):
    """A random generator, as an object that can be remembered."""

    state_dict: Callable[[], Any]
    load_state_dict: Callable[[Any], object]


def adapt(given: Any) -> Generator | None:
    numpy = sys.modules.get("numpy.random")
    if isinstance(given, torch.Generator):
        return Generator(given.get_state, given.set_state)
    if isinstance(given, random.Random):
        return Generator(lambda: _pack(given.getstate()), lambda s: given.setstate(_unpack(s)))
    if numpy and isinstance(given, numpy.Generator):
        bits = given.bit_generator
        return Generator(lambda: bits.state, lambda state: setattr(bits, "state", state))
    if numpy and isinstance(given, numpy.RandomState):
        return Generator(given.get_state, given.set_state)
    return None


def undrawn(function: Callable[[], T]) -> T:
    """Calls `function`, and undoes what it drew from the global generators."""
    before = _global_state()
    result = function()
    if codec.encode(_global_state()) != codec.encode(before):
        _load_global_state(before)
    return result


def _global_state() -> dict[str, Any]:
    state = {"torch": torch.get_rng_state(), "python": _pack(random.getstate())}
    if (device := cuda.own_device()) is not None:
        state["cuda"] = torch.cuda.get_rng_state(device)
    if numpy := sys.modules.get("numpy.random"):
        state["numpy"] = numpy.get_state()
    for name, tracker in _trackers().items():
        named = tracker.get_states().items()
        state[name] = {k: v.get_state() if isinstance(v, torch.Generator) else v for k, v in named}
    return state


def _load_global_state(state: dict[str, Any]) -> None:
    torch.set_rng_state(state["torch"])
    random.setstate(_unpack(state["python"]))
    if "cuda" in state and torch.cuda.is_available():
        torch.cuda.set_rng_state(state["cuda"], streams.own())
    if "numpy" in state:
        __import__("numpy.random").random.set_state(state["numpy"])
    for name, tracker in _trackers().items():
        named = tracker.get_states()
        for key, value in state.get(name, {}).items():
            if isinstance(named.get(key), torch.Generator):
                named[key].set_state(value)
            else:
                named[key] = value
        tracker.set_states(named)


def _trackers() -> dict[str, Any]:
    """Those that are in use of the generators for dropout in tensor-parallel layers."""
    found = {
        name: getattr(sys.modules.get(module), "_CUDA_RNG_STATE_TRACKER", None)
        for name, module in _TRACKERS.items()
    }
    return {name: tracker for name, tracker in found.items() if tracker and tracker.get_states()}


def _pack(state: tuple[Any, ...]) -> tuple[Any, ...]:
    return state[0], array.array("I", state[1]).tobytes(), state[2]


def _unpack(state: tuple[Any, ...]) -> tuple[Any, ...]:
    return state[0], tuple(array.array("I", state[1])), state[2]


GLOBAL = Generator(_global_state, _load_global_state)
