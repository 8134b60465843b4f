"""Makes the job's files read-only for a spare that warms up.

A write is refused rather than sent nowhere: a handle on /dev/null could outlive the warm-up. These
are hooks on Python's functions, since an audit hook could never be removed.
"""

import builtins
import functools
import inspect
import io
import os
import tempfile
import threading
from pathlib import Path
from typing import Any

from inprocess._os import introspection
from inprocess._torch.patches import Patches

_CHANGES = {
    **dict.fromkeys(("remove", "unlink", "rmdir", "truncate"), ("path",)),
    **dict.fromkeys(("rename", "replace"), ("src", "dst")),
    **dict.fromkeys(("link", "symlink"), ("", "dst")),
}
"""The leading parameters of each function of `os`, with a blank for a file that it leaves alone."""
_HOMES = "HF_HOME", "TORCH_HOME", "TORCH_EXTENSIONS_DIR"
_hooks: list[object] = []
"""Dynamo knows the built-ins by their ids, which no other object may get later."""


class ReadOnlyFiles:
    """Lets the function append to a file, fill a cache and use `tempfile`, and change nothing else.

    It binds the calling thread, and the threads that the function starts.
    """

    def __init__(self, patches: Patches) -> None:
        self._free = set(threading.enumerate()) - {threading.current_thread()}
        self._temporary, self._own = Path(tempfile.gettempdir()).resolve(), set[Path]()
        self._start, self._inductor = Path.cwd(), str(self._temporary / "torchinductor_")
        for module in (builtins, io):
            patches.add(module, "open", self._open)
        _hooks.append(builtins.open)
        patches.add(os, "open", self._open_descriptor)
        patches.add(os, "mkdir", self._make_folder)
        for name, parameters in _CHANGES.items():
            patches.add(os, name, functools.partial(self._change, parameters))
        save = functools.partial(self._change, ("", "filename"))
        patches.add_on_import("safetensors.torch", "serialize_file", save)

    def _open(self, wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
        given = _by_name(("file", "mode"), args, kwargs)
        if set(given.get("mode", "")) & set("wx+") and not given.get("opener"):
            self._check(_resolve(given.get("file")))
        return wrapped(*args, **kwargs)

    def _open_descriptor(self, wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
        given = _by_name(("path", "flags"), args, kwargs)
        flags = given.get("flags", 0)
        if flags & os.O_TRUNC or (flags & os.O_ACCMODE and not flags & os.O_APPEND):
            self._check(_resolve(given.get("path"), given.get("dir_fd")))
        return wrapped(*args, **kwargs)

    def _make_folder(self, wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
        given = _by_name(("path",), args, kwargs)
        path = _resolve(given.get("path"), given.get("dir_fd"))
        if path and not path.exists() and not any(path in c.parents for c in self._caches()):
            self._check(path)
        return wrapped(*args, **kwargs)

    def _change(
        self, parameters: tuple[str, ...], wrapped: Any, instance: Any, args: Any, kwargs: Any
    ) -> Any:
        given = _by_name(parameters, args, kwargs)
        for name in filter(None, parameters):
            self._check(_resolve(given.get(name), given.get(f"{name}_dir_fd", given.get("dir_fd"))))
        return wrapped(*args, **kwargs)

    def _check(self, path: Path | None) -> None:
        thread = threading.current_thread()
        if not path or thread in self._free or thread.name.startswith("inprocess-"):
            return
        if path.parent == self._temporary and _is_called_by_tempfile():
            self._own.add(path)
        if not self._is_writable(path):
            raise PermissionError(
                f"A warm-up may not change {path}. Skip that if inprocess.current().warming_up."
            )

    def _is_writable(self, path: Path) -> bool:
        if path == self._temporary:  # As for a file with no name.
            return _is_called_by_tempfile()
        if path.is_char_device() or str(path).startswith(("/proc/", self._inductor)):
            return True
        return not {*self._own, *self._caches()}.isdisjoint([path, *path.parents])

    def _caches(self) -> list[Path]:
        """A folder that holds the job's own is none, whatever a variable says."""
        named = [
            value
            for name, value in os.environ.items()
            if name in _HOMES or ("CACHE" in name and (name.endswith("_DIR") or os.sep in value))
        ]
        paths = (Path(os.path.expanduser(p)).resolve() for p in ["~/.cache", "~/.triton", *named])
        return [path for path in paths if not self._start.is_relative_to(path)]


def _by_name(parameters: tuple[str, ...], args: Any, kwargs: Any) -> dict[str, Any]:
    return {**dict(zip(parameters, args, strict=False)), **kwargs}


def _resolve(path: object, folder: int | None = None) -> Path | None:
    """`None` for a descriptor, which was checked when it was opened."""
    if not isinstance(path, str | bytes | os.PathLike):
        return None
    return Path("" if folder is None else f"/proc/self/fd/{folder}", os.fsdecode(path)).resolve()


def _is_called_by_tempfile() -> bool:
    callers = introspection.callers(inspect.currentframe(), most=8)
    return any(frame.f_globals is vars(tempfile) for frame in callers)
