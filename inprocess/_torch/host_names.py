"""Keeps reverse DNS look-ups out of torch's store.

Torch asks for the name of each address that a store connects to, only to have it ready for log
lines. A query that the resolver drops holds a restart up for 5 s. Torch has no option for this, but
it stops asking for good once a look-up fails, so we make one fail. A hook that skips only the
query would need the GIL, on threads that must do without.
"""

import contextlib
import ctypes
import functools
import os
import socket
from pathlib import Path

import torch

from inprocess._os import linking
from inprocess._torch.quiet import Quiet
from inprocess._torch.stores import Server


@functools.cache
def stop_look_ups() -> None:
    """Whoever asks for torch's most detailed log keeps the names in it."""
    if os.environ.get("TORCH_CPP_LOG_LEVEL", "").upper() in ("INFO", "0"):
        return
    with contextlib.suppress(OSError), Quiet().during("look-up"):
        library = ctypes.CDLL(
            str(Path(torch.__file__).parent / "lib/libtorch_cpu.so"), os.RTLD_NOLOAD
        )
        never_zero = library.getpid
        with linking.redirected(library, "getnameinfo", never_zero):
            Server(socket.create_server(("127.0.0.1", 0)))
