"""Keeps a spare that warms up from the files and the stores of the ranks that train."""

import concurrent.futures
import functools
import os
import threading
from typing import Any

import torch
import torch.distributed as dist

from inprocess._os import audit
from inprocess._torch.patches import Patches
from inprocess.exception import RestartError

_SAVER, _LOADER = (f"torch.distributed.checkpoint.state_dict_{end}" for end in ("saver", "loader"))
_C: Any = torch._C
_NATIVE_WRITERS = (
    (_C.PyTorchFileWriter, "__init__", 0),  # Of `torch.export` and `torch.package`.
    (_C.ScriptModule, "save", 0),
    (_C.ScriptModule, "_save_for_mobile", 0),
    (_C.ScriptFunction, "save", 0),
    (_C, "_save_jit_module", 1),
    (_C, "_save_mobile_module", 1),
    (_C, "_save_parameters", 1),
)
"""Torch's calls that write from C++, which no audit hook sees, each with the place of its path."""


def of_files(patches: Patches) -> None:
    """Hooks what torch's functions call, since the user may have imported those by name."""
    patches.add(torch.serialization, "_open_zipfile_writer", _write_nowhere)
    patches.add(torch.serialization, "_open_file_like", _write_nowhere)
    patches.add_on_import(_SAVER, "_save_state_dict", lambda *given: None)
    patches.add_on_import(_LOADER, "_load_state_dict", lambda *given: None)
    for kind in ("thread", "process"):
        executor = f"_{kind.title()}BasedAsyncCheckpointExecutor.execute_save"
        patches.add_on_import(
            f"torch.distributed.checkpoint._async_{kind}_executor", executor, _done
        )
    for owner, name, place in _NATIVE_WRITERS:
        if hasattr(owner, name):
            patches.add(owner, name, functools.partial(_write_nowhere_at, place))
    for module in ("safetensors", "safetensors.torch", "safetensors.numpy"):
        patches.add_on_import(module, "serialize_file", _announce_safetensors)
    patches.add(_C._autograd._ProfilerResult, "save", lambda *given: None)


def of_stores(patches: Patches, own_port: int) -> None:
    for store in (dist.TCPStore, dist.FileStore):
        patches.add(store, "__init__", functools.partial(_refuse_store, own_port))


def _write_nowhere(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
    target, *mode = args
    if isinstance(target, str | os.PathLike) and mode != ["rb"]:
        target = os.devnull
    return wrapped(target, *mode, **kwargs)


def _write_nowhere_at(place: int, wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
    if args[place:] and isinstance(args[place], str | os.PathLike):
        args = *args[:place], os.devnull, *args[place + 1 :]
    return wrapped(*args, **kwargs)


def _announce_safetensors(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
    """It would replace /dev/null itself."""
    audit.announce("rename", args[1] if args[1:] else kwargs["filename"])
    return wrapped(*args, **kwargs)


def _done(*given: object) -> concurrent.futures.Future[None]:
    future = concurrent.futures.Future[None]()
    future.set_result(None)
    return future


def _refuse_store(own_port: int, wrapped: Any, store: Any, args: Any, kwargs: Any) -> None:
    """A thread of ours hosts the job's next store, if this spare is to be its rank 0."""
    ours = threading.current_thread().name.startswith("inprocess-")
    if not ours and own_port not in (*args[1:2], kwargs.get("port")):
        raise RestartError(f"a {type(store).__name__} of the function's own could reach the job")
    wrapped(*args, **kwargs)
