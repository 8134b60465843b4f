"""Process groups that torch's registry does not know of."""

import functools
import hashlib
import operator
from collections import Counter
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from inprocess._backends.silent import SilentGroup
from inprocess._torch import cuda

_TIMEOUT = timedelta(minutes=30)


Adopt = Callable[[Callable[[], dist.ProcessGroup]], dist.ProcessGroup]


class GroupMaker:
    """Makes groups, each under a prefix of the store that its members derive from their list.

    `adopt` is given the function that builds a group, and returns that group.
    """

    def __init__(
        self,
        store: Callable[[], dist.Store],
        rank: int,
        size: int,
        adopt: Adopt = operator.call,
        silent: bool = False,
    ) -> None:
        self._silent = silent
        self._store, self._rank, self._size, self._adopt = store, rank, size, adopt
        self._made: Counter[tuple[int, ...]] = Counter()

    def make(self, ranks: Iterable[int], backend: str | None) -> dist.ProcessGroup | None:
        members = tuple(map(operator.index, ranks))
        if len(set(members)) < len(members) or not all(0 <= r < self._size for r in members):
            raise ValueError(f"{list(members)} must be different ranks below {self._size}.")
        backend = _choose(backend)
        if self._rank not in members:
            return None
        self._made[members] += 1
        name = f"stateless-{hashlib.sha256(repr(members).encode()).hexdigest()[:16]}"
        name += f"-{self._made[members]}"
        store, rank = dist.PrefixStore(name, self._store()), members.index(self._rank)
        if self._silent:
            return SilentGroup(name, rank, len(members))
        return self._adopt(functools.partial(_build, name, backend, store, rank, len(members)))


def _choose(backend: str | None) -> str:
    backend = (backend or ("nccl" if torch.cuda.is_available() else "gloo")).lower()
    if backend not in ("gloo", "nccl"):
        raise ValueError(f"backend={backend!r} is not supported. Choose 'gloo' or 'nccl'.")
    if backend == "nccl" and not dist.is_nccl_available():
        raise ValueError("This build of torch has no NCCL. Choose backend='gloo'.")
    return backend


def _build(title: str, name: str, store: dist.Store, rank: int, size: int) -> dist.ProcessGroup:
    group = dist.ProcessGroup(store, rank, size)
    backend: Any
    if name == "gloo":
        backend = dist.ProcessGroupGloo(store, rank, size, _TIMEOUT)
    else:
        backend = _nccl(title, store, rank, size)
    kind = getattr(dist.ProcessGroup.BackendType, name.upper())
    group._set_default_backend(kind)
    for device in ("cpu", "cuda") if name == "gloo" else ("cuda",):
        group._register_backend(torch.device(device), kind, backend)
    group._set_group_name(title)  # type: ignore[arg-type]
    return group


def _nccl(title: str, store: dist.Store, rank: int, size: int) -> Any:
    """The NCCL back end that `init_process_group` would build. From 2.14 torch has a choice."""
    registry: Any = dist.Backend
    if hasattr(registry, "_ensure_backend_registered"):
        registry._ensure_backend_registered("nccl")
    if plugin := registry._plugins.get("NCCL"):
        given: Any = torch._C._distributed_c10d._DistributedBackendOptions()
        given.store, given.group_rank, given.group_size = store, rank, size
        given.timeout, given.group_id = _TIMEOUT, title
        if (index := cuda.own_device()) is not None:  # Or 2.16 would go by LOCAL_RANK.
            given.process_group = bound = dist.ProcessGroup(store, rank, size)
            bound.bound_device_id = torch.device("cuda", index)
        return plugin.creator_fn(given, None)
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = _TIMEOUT
    return dist.ProcessGroupNCCL(store, rank, size, options)
