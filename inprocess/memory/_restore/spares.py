"""A rank that a policy has turned into a spare may hold the only copy of a shard, and offers it."""

import json
import time
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from inprocess.memory._capture.cache import Vault
from inprocess.memory._replication.placement import Seat
from inprocess.memory._restore.search import Search, inventory
from inprocess.memory._restore.transfer import Transfer

_PATIENCE = 2.0


def offer(seat: Seat, vault: Vault, await_key: Callable[[dist.Store, str], bool]) -> None:
    """On a spare. `await_key` returns false if the attempt ends first."""
    store: Any = seat.store()
    store.append("offers", f"{seat.state.rank} ")
    if not await_key(store, "called"):
        return
    if seat.state.rank in (called := json.loads(store.get("called"))):
        search = Search(seat.peers(called), vault, inventory(vault, seat.host), None)
        if search.best:
            Transfer(search.peers, vault, search.best.catalogue).run({}, ())
    if await_key(store, "safe"):
        vault.keep_only(lambda _: False)


def call_in(seat: Seat) -> list[int]:
    """On rank 0: the spares that offer anything. One that holds nothing never answers."""
    store: Any = seat.store()
    deadline = time.monotonic() + _PATIENCE
    store.append("offers", "")
    while len(offers := store.get("offers").split()) < seat.spares and time.monotonic() < deadline:
        time.sleep(0.002)
    store.set("called", json.dumps(called := sorted(map(int, offers))))
    return called


def dismiss(seat: Seat) -> None:
    """On rank 0, once the active ranks need nothing that a spare holds."""
    store = seat.store()
    store.compare_set("called", "", "[]")
    store.set("safe", "")
