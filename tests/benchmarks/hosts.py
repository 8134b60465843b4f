"""From the loss of a host to the survivors' next collective. Needs root, iproute2 and nftables."""

import contextlib
import itertools
import signal
import statistics
import tempfile
import time

from tests.harness import Jobs, until, wrapped
from tests.multihost.hosts import Hosts
from tests.multihost.test_partitions import trains

LAYOUT = [0, 0, 1, 1, 2, 2]
ROUNDS = 3


def outage(jobs, hosts, heartbeat_timeout, fault, host):
    def main(me):
        hosts.enter(LAYOUT[me.rank])
        return wrapped(me, trains, heartbeat_timeout=heartbeat_timeout)

    hosts.build(max(LAYOUT) + 1)
    env = {"MASTER_ADDR": hosts.address(0), "GLOO_SOCKET_IFNAME": "eth0"}
    job = jobs.spawn(main, len(LAYOUT), env)
    job.await_event("up", len(LAYOUT))
    time.sleep(2)
    victims = [rank for rank, at in enumerate(LAYOUT) if at == host]
    began = time.monotonic()
    if fault == "falls silent":
        hosts.split([host])
    else:
        for signum, rank in itertools.product((signal.SIGSTOP, signal.SIGKILL), victims):
            job.signal(rank, signum)
    until(lambda: len(job.events("up")) == 2 * len(LAYOUT) - len(victims), 200)
    return job.last["t"] - began


def measure(*case):
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        stack.callback((hosts := Hosts()).close)
        stack.callback((jobs := Jobs(folder)).close, show=False)
        return outage(jobs, hosts, *case)


def main():
    for case in itertools.product((30, 3), ("is killed", "falls silent"), (0, 2)):
        seconds = [measure(*case) for _ in range(ROUNDS)]
        print(
            "heartbeat_timeout={0}, host {2} {1}:".format(*case),
            f"{statistics.median(seconds):.2f} s ({min(seconds):.2f} to {max(seconds):.2f})",
            flush=True,
        )


if __name__ == "__main__":
    main()
