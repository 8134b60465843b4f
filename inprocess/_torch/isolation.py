"""Keeps a spare that warms up from the files and the stores of the ranks that train."""

import concurrent.futures
import functools
import os
import threading
from typing import Any

import torch
import torch.distributed as dist

from inprocess._torch.patches import Patches
from inprocess.exception import RestartError

_SAVER, _LOADER = (f"torch.distributed.checkpoint.state_dict_{end}" for end in ("saver", "loader"))


def install(patches: Patches, own_port: int) -> None:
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
    for store in (dist.TCPStore, dist.FileStore):
        patches.add(store, "__init__", functools.partial(_refuse_store, own_port))


def _write_nowhere(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
    target, *mode = args
    if isinstance(target, str | os.PathLike) and mode != ["rb"]:
        target = os.devnull
    return wrapped(target, *mode, **kwargs)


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
