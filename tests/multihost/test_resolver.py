"""Restarts on a host whose resolver is of no help."""

import os
import subprocess
import sys

import pytest

from tests.harness import LIMIT
from tests.multihost.hosts import unavailable

SCRIPT = """
import socket, threading
import torch.distributed as dist, inprocess

resolver, queries = socket.socket(type=socket.SOCK_DGRAM), []
resolver.bind(("127.0.0.1", 53))

def answer():
    while True:
        query, asker = resolver.recvfrom(512)
        queries.append(query)
        resolver.sendto(query[:2] + b"\\x81\\x83" + query[4:], asker)  # No such name.

@inprocess.Wrapper()
def train(call: inprocess.CallWrapper):
    dist.init_process_group("gloo")
    dist.distributed_c10d._get_default_store().clone()
    if not call.iteration:
        raise RuntimeError

threading.Thread(target=answer, daemon=True).start()
train()
print(sum(b"arpa" in query for query in queries))
"""


@pytest.mark.parametrize("level", ["", pytest.param("INFO", marks=pytest.mark.soak)])
def test_no_restart_waits_for_a_reverse_look_up(tmp_path, level):
    """In an interpreter of its own, since torch remembers a look-up that failed."""
    if reason := unavailable():
        pytest.skip(reason)
    (tmp_path / "resolv.conf").write_text("nameserver 127.0.0.1\n")
    shell = f'ip link set lo up; mount --bind {tmp_path}/resolv.conf /etc/resolv.conf; exec "$@"'
    command = [
        "unshare",
        "--net",
        "--mount",
        "sh",
        "-ec",
        shell,
        "sh",
        sys.executable,
        "-c",
        SCRIPT,
    ]
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "TORCH_CPP_LOG_LEVEL": level}
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=LIMIT)
    assert done.returncode == 0, done.stderr
    assert (int(done.stdout) > 0) == (level == "INFO")
    assert "hostname" not in done.stderr
