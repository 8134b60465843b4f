"""Tells listeners of each thing that Python is about to do to a file, however the call was named.

Python cannot remove an audit hook, so ours is added when it is first needed, and then stays. It is
made of built-ins alone: events also come from `id()` and from the reading of frames, where running
bytecode would be slow, and would break what `introspection.py` relies on.
"""

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple


class Access(NamedTuple):
    """One operation. `path` is absolute, and its links are not resolved."""

    kind: Literal[
        "read", "append", "update", "write", "remove", "clear", "make", "alter", "rename", "copy"
    ]
    """`update` opens to read and write, `clear` removes a whole folder, `make` creates an entry,
    and `alter` changes attributes."""
    path: str
    source: str = ""
    """What is renamed or copied to `path`."""


Listener = Callable[[Access], None]
"""It runs on the thread that makes the access, and prevents that by raising."""

_listeners: list[Listener] = []
_inside = threading.local()


@contextlib.contextmanager
def listening(listener: Listener) -> Iterator[None]:
    _install()
    _listeners.append(listener)
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):  # This is a forked child.
            _listeners.remove(listener)


@contextlib.contextmanager
def unheard() -> Iterator[None]:
    """Keeps this thread's accesses from the listeners."""
    before, _inside.busy = getattr(_inside, "busy", False), True
    try:
        yield
    finally:
        _inside.busy = before


def announce(kind: Any, path: Any, folder: int | None = None, source: str = "") -> None:
    """Tells the listeners. Hooks on native code, which raises no event, call this themselves."""
    if _listeners and not getattr(_inside, "busy", False) and (name := _absolute(path, folder)):
        with unheard():
            for listener in list(_listeners):
                listener(Access(kind, name, source))


def _absolute(path: Any, folder: int | None) -> str:
    """Empty for a descriptor, which was announced when it was opened."""
    if not isinstance(path, str | bytes | os.PathLike) or "\0" in (name := os.fsdecode(path)):
        return ""
    try:
        if os.path.isabs(name):
            return name
        relative = folder is not None and folder >= 0
        return os.path.join(
            os.readlink(f"/proc/self/fd/{folder}") if relative else os.getcwd(), name
        )
    except OSError:  # The operation will fail too.
        return ""


def _open(path: Any, mode: object, flags: int) -> None:
    access = flags & os.O_ACCMODE
    if flags & os.O_TRUNC or (access == os.O_WRONLY and not flags & os.O_APPEND):
        announce("make" if flags & os.O_EXCL else "write", path)
    elif access == os.O_RDWR:
        announce("make" if flags & os.O_EXCL else "update", path)
    else:
        announce("append" if access or flags & os.O_CREAT else "read", path)


_EVENTS: dict[str, Callable[..., None]] = {
    "open": _open,
    "os.truncate": lambda path, length: announce("write", path),
    "os.remove": functools.partial(announce, "remove"),
    "os.rmdir": functools.partial(announce, "remove"),
    "shutil.rmtree": functools.partial(announce, "clear"),
    "os.rename": lambda old, new, at, to: announce("rename", new, to, _absolute(old, at)),
    "shutil.copyfile": lambda old, new: announce("copy", new, None, _absolute(old, None)),
    "os.mkdir": lambda path, mode, at: announce("make", path, at),
    "os.link": lambda old, new, at, to: announce("make", new, to),
    "os.symlink": lambda old, new, to: announce("make", new, to),
    "os.chmod": lambda path, mode, at: announce("alter", path, at),
    "os.chown": lambda path, user, group, at: announce("alter", path, at),
    "os.setxattr": lambda path, *rest: announce("alter", path),
    "os.utime": lambda path, times, ns, at: announce("alter", path, at),
    "sqlite3.connect": lambda path: (
        announce("update", path) if path not in ("", ":memory:") else None
    ),
}


@functools.cache
def _install() -> None:
    """Each event sets an attribute: a property for those above. The second hook drops the rest."""

    def setter(handle: Callable[..., None]) -> property:
        return property(None, lambda _, arguments: handle(*arguments) if _listeners else None)

    events = type("Events", (), {name: setter(handle) for name, handle in _EVENTS.items()})()
    sys.addaudithook(functools.partial(setattr, events))
    sys.addaudithook(vars(events).pop)
    os.register_at_fork(after_in_child=_listeners.clear)
