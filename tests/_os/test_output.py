"""Output that nobody reads holds no rank up."""

import fcntl
import logging
import os
import subprocess
import sys
import threading

import pytest
import torch
import torch.distributed as dist

from inprocess._os import output
from inprocess.nested_restarter import (
    NestedRestarterHandlingCompleted,
    NestedRestarterHandlingStarting,
)
from tests.harness import SHORT, hold_gil, throw, until, usual, wrapped


def full_pipe():
    reader, writer = os.pipe()
    os.write(writer, b"\n" * fcntl.fcntl(writer, fcntl.F_GETPIPE_SZ))
    return reader, writer


def block_stderr():
    reader, writer = full_pipe()
    os.dup2(writer, 2)
    return reader


@pytest.mark.parametrize("victim", [0, 1])
def test_rank_whose_output_is_blocked_restarts_and_its_lines_come_later(jobs, victim):
    def main(me):
        reader = block_stderr()
        hooks = {"initialize": NestedRestarterHandlingCompleted()}
        wrapped(me, usual(throw, victim), abort=NestedRestarterHandlingStarting(), **hooks, **SHORT)
        text = bytearray()
        wanted = [b"RuntimeError: injected"] * (me.rank == victim)
        wanted += [b"attempt 0 ended", b"stage=completed"] * (me.rank == 0)
        until(lambda: text.extend(os.read(reader, 1 << 20)) or all(w in text for w in wanted))

    assert jobs.spawn(main, 2).wait().completed([0, 1])


def test_log_handler_that_never_returns_holds_no_restart_up(jobs):
    def main(me):
        handler = logging.Handler()
        handler.emit = lambda record: threading.Event().wait()
        logging.root.addHandler(handler)
        wrapped(me, usual(throw), **SHORT)

    assert jobs.spawn(main, 2).wait().completed([0, 1])


def test_stacks_are_not_printed_into_a_full_pipe(jobs):
    def train(me, call):
        me.up(call)
        if not call.iteration:
            hold_gil(2)
            dist.recv(torch.zeros(1), 1 - me.rank)

    def main(me):
        block_stderr()
        wrapped(me, train, soft_timeout=0.5, hard_timeout=6)

    assert jobs.spawn(main, 2).wait().completed([0, 1])


def test_process_exits_though_its_lines_were_never_read():
    script = (
        "import inprocess\n"
        "@inprocess.Wrapper()\n"
        "def train(call: inprocess.CallWrapper): assert call.iteration\n"
        "train()"
    )
    reader, writer = full_pipe()
    with open(reader), open(writer, "w") as stderr:
        done = subprocess.run([sys.executable, "-c", script], stderr=stderr, timeout=60)
    assert done.returncode == 0


def test_writes_keep_their_order_and_their_number_is_bounded():
    writer, written = output.Writer(0.01), []
    with open((ends := full_pipe())[0], "rb", 0) as reader, open(ends[1], "w") as stream:
        for index in range(1500):
            assert not writer.write(lambda index=index: written.append(index), [stream])
        reader.read(1 << 20)
        until(lambda: len(written) == 1000)
    assert written == list(range(1000))
