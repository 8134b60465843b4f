"""Each attempt's own store, and waits on other stores that an abort can end."""

import functools
import itertools
import socket
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from inprocess import _text
from inprocess._os import addresses, sockets
from inprocess._os.threads import call_within
from inprocess.exception import RestartError

_DEFAULT_TIMEOUT = timedelta(seconds=300)
_DIAL_TIMEOUT = timedelta(seconds=1)
_LONGEST_UNDOING = 5.0
_FOR_EVER = 365 * 86400.0

Test = Callable[[], bool]
Combine = Callable[[list[str]], str]


class Server:
    def __init__(self, listener: socket.socket) -> None:
        address, self.port = listener.getsockname()[:2]
        self.fd = listener.detach()
        self.client = dist.TCPStore(
            address, self.port, is_master=True, wait_for_workers=False, master_listen_fd=self.fd
        )


class AttemptStore:
    def __init__(self, address: str, port: int, rank: int | None, world_size: int) -> None:
        self.endpoint, self.rank, self.world_size = (address, port), rank, world_size
        self._client: dist.TCPStore | None = None
        self._views = itertools.count()

    def connect(self, server: Server | None, timeout: float | None) -> None:
        if server:
            self._client = server.client
            return
        began = time.monotonic()
        what = "Connecting to rank 0's store at port {1} of {0}".format(*self.endpoint)
        # Torch dials a dead server until its timeout, so an abandoned thread must get a short one.
        dial = functools.partial(
            dist.TCPStore, *self.endpoint, timeout=_DIAL_TIMEOUT, wait_for_workers=False
        )
        while self._client is None:
            try:
                self._client = call_within(dial, timeout, what)
            except dist.DistError:
                if time.monotonic() - began > (timeout or _FOR_EVER):
                    raise
        self._client.set_timeout(_DEFAULT_TIMEOUT)

    def view(self, prefix: str | None = None) -> dist.Store:
        """Without a prefix, keys that no other view has. All ranks must ask in the same order."""
        if self._client is None:
            raise RestartError(
                "The attempt's store is gone: this attempt has ended, or is a spare's."
            )
        return dist.PrefixStore(prefix or f"view{next(self._views)}", self._client)

    def barrier(self, timeout: float | None) -> None:
        store = self.view("entry")
        store.set(str(self.rank), "")
        if store.add("count", 1) == self.world_size:
            store.set("open", "")
            return
        began = time.monotonic()
        try:
            store.wait(["open"], timedelta(seconds=timeout or _FOR_EVER))
            return
        except dist.DistStoreError:
            if timeout is None or time.monotonic() - began < timeout:
                raise
        late = [rank for rank in range(self.world_size) if not store.check([str(rank)])]
        raise dist.DistStoreError(
            f"{_text.ranks(late)} did not get through initialize and health_check "
            f"within barrier_timeout ({timeout:g} s)"
        )

    def break_waits(self) -> None:
        """Goes by the server's address, so that it reaches clones and others' clients too."""
        for fd in sockets.descriptors():
            if self._is_client(fd):
                sockets.shut_down(fd, self._is_client)

    def close(self) -> None:
        self._client = None

    def serves(self, store: dist.Store) -> bool:
        while isinstance(store, dist.PrefixStore):
            store = store.underlying_store
        return isinstance(store, dist.TCPStore) and (store.host, store.port) == self.endpoint

    def _is_client(self, fd: int) -> bool:
        return sockets.peer(fd) == self.endpoint


def poll(ready: Test, timeout: timedelta, what: str, aborting: Test) -> None:
    """A wait on the user's store, in slices. Shutting its socket down would ruin the store."""
    began, limit = time.monotonic(), timeout.total_seconds() or _FOR_EVER
    while not ready():
        if aborting():
            raise dist.DistStoreError(f"inprocess: the attempt has ended, {what}")
        if (waited := time.monotonic() - began) >= limit:
            raise dist.DistStoreError(f"wait timeout after {limit * 1000:.0f}ms, {what}")
        time.sleep(min(0.0005 + waited / 10, 0.1))


def await_keys(method: str, store: Any, args: Any, kwargs: Any, aborting: Test) -> None:
    """Returns once `store.<method>(*args, **kwargs)` would not block."""
    given = [*args, *kwargs.values()]
    keys, rest = given[0], given[1:]
    if method == "queue_pop":
        if all(rest):
            poll(lambda: store.queue_len(keys) > 0, store.timeout, f"queue: {keys}", aborting)
        return
    keys = [keys] if method == "get" else keys
    poll(lambda: store.check(keys), rest[0] if rest else store.timeout, f"keys: {keys}", aborting)


def arguments(args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Those of `TCPStore(...)`, by name."""
    names = "host_name port world_size is_master timeout wait_for_workers multi_tenant"
    return dict(zip([*names.split(), "master_listen_fd", "use_libuv"], args, strict=False)) | kwargs


def construct(init: Callable[..., None], given: dict[str, Any], aborting: Test) -> None:
    """`TCPStore(...)` of the user's, which waits for its server or for its workers."""
    host, port = given.get("host_name", ""), given.get("port", 0)
    if port and not given.get("is_master"):
        timeout, what = given.get("timeout", _DEFAULT_TIMEOUT), f"no store at {host}:{port}"
        poll(lambda: addresses.answers(host, port, 1), timeout, what, aborting)
    before = {fd for fd in sockets.descriptors() if _dials(port, fd)}
    building = threading.Lock()

    def build() -> None:
        if building.acquire(blocking=False):  # Unless it has been given up already.
            try:
                init(**given)
            finally:
                building.release()

    try:
        call_within(build, None, "TCPStore()")
    except BaseException:
        # The half-built store is nobody's yet; failing it frees its port for the next attempt.
        # A server may have yet to dial itself, and dials again if it is cut off early.
        deadline = time.monotonic() + (_LONGEST_UNDOING if given.get("is_master") else 0)
        while True:
            for fd in set(sockets.descriptors()) - before:
                sockets.shut_down(fd, functools.partial(_dials, port))
            if building.acquire(timeout=0.005) or time.monotonic() > deadline:
                raise


def _dials(port: int, fd: int) -> bool:
    return (sockets.peer(fd) or ("", None))[1] == port


def reduce(store: dist.Store, rank: int, size: int, value: str, combine: Combine) -> str:
    """Gives every rank `combine` of all their values. The last to come does the work."""
    store.set(str(rank), value)
    if store.add("count", 1) == size:
        values = store.multi_get([str(other) for other in range(size)])
        store.set("result", combine([raw.decode() for raw in values]))
    store.wait(["result"], timedelta(seconds=_FOR_EVER))  # The watchdog bounds this.
    return store.get("result").decode()
