"""Stores for the rendezvous, for `Wrapper(store_factory=..., store_kwargs=...)`."""

import os
from datetime import timedelta

import torch.distributed as dist

from inprocess._launch.variables import Launch
from inprocess._os import addresses

__all__ = ["FileStore", "PrefixStore", "TCPStore"]


class TCPStore(dist.TCPStore):
    """Hosted by rank 0, at `MASTER_ADDR:MASTER_PORT` unless given another address.

    `world_size`, `wait_for_workers` and `multi_tenant` are accepted and unused: the wrapper
    counts the ranks itself, so that it can name those that are missing.
    """

    def __init__(
        self,
        host_name: str | None = None,
        port: int | None = None,
        world_size: int | None = None,
        timeout: timedelta = timedelta(seconds=300),
        wait_for_workers: bool = True,
        multi_tenant: bool = False,
        use_libuv: bool = True,
    ) -> None:
        launch = Launch.read(os.environ)
        if host_name is None or port is None:
            master = launch.require_master()
            host_name, port = host_name or master[0], port or master[1]
        address = addresses.resolve(host_name)
        agent_hosts = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        shared = agent_hosts and (host_name, port) == launch.master
        listener = None
        if launch.rank == 0 and not shared and not addresses.is_listening_here(port):
            listener = addresses.listen_for_rendezvous(address, port).detach()
        else:
            addresses.wait_until_listening(address, port, timeout.total_seconds())
        super().__init__(
            address,
            port,
            is_master=listener is not None,
            timeout=timeout,
            wait_for_workers=False,
            master_listen_fd=listener,
            use_libuv=use_libuv,
        )


class FileStore(dist.FileStore):
    """A rendezvous through a file that every rank can reach."""

    def __init__(self, file_name: str | os.PathLike[str], world_size: int = -1) -> None:
        super().__init__(os.path.expanduser(file_name), world_size)


class PrefixStore(dist.PrefixStore):
    """A view of `store` whose keys belong to one iteration."""

    def __init__(self, iteration: int | str, store: dist.Store) -> None:
        super().__init__(f"iteration_{iteration}", store)
