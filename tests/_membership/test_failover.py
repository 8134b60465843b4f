"""The coordinator's role moves between real processes, and strangers on its port do no harm."""

import contextlib
import os
import socket
import time

import msgspec
import pytest
import torch.distributed as dist

from inprocess._membership.protocol import messages as m
from inprocess._membership.transport.links import Links
from inprocess._membership.transport.rendezvous import Rendezvous
from inprocess.rank_assignment import MaxActiveWorldSize
from tests.harness import die, throw, usual, wrapped


def test_down_to_one_with_master_addr_following_rank_0(run):
    def train(me, call):
        me.up(call)
        me.log("master", port=os.environ["MASTER_PORT"], iteration=call.iteration)
        if call.iteration < 3:
            me.strike(call, die, victim=call.iteration, iteration=call.iteration)
        dist.barrier()

    job = run(train, size=4)
    assert job.completed([3], restarts=3)
    assert len({(event["iteration"], event["port"]) for event in job.events("master")}) == 4


def dies_on_sending(kind, count):
    """Patches this rank to die once it has sent `count` messages of `kind`, after the fault."""

    def arm(me):
        send, sent = Links.send, []

        def send_and_count(self, link, message):
            send(self, link, message)
            sent.extend([message] * (isinstance(message, kind) and bool(me.events("fault"))))
            if len(sent) == count:
                me.log("died sending")
                die()

        Links.send = send_and_count

    return arm


@pytest.mark.parametrize("kind", [m.Stop, m.Update, m.Plan, m.Start, m.Finish, m.Release])
def test_coordinator_dies_half_way_through_an_announcement(jobs, kind):
    def main(me):
        if me.rank == 0:
            dies_on_sending(kind, 2)(me)
        return wrapped(me, usual(throw), heartbeat_timeout=1)

    job = jobs.spawn(main, size=4).wait()
    assert job.events("died sending")
    if kind in (m.Finish, m.Release):
        assert job.returned == {1: 1, 2: 2, 3: 3}
        assert job.last["iteration"] == 1
    else:
        assert job.completed([1, 2, 3], restarts=None)


@pytest.mark.parametrize("kind", [m.Offer, m.Welcome, m.Plan])
def test_successor_dies_during_the_move(jobs, kind):
    def main(me):
        if me.rank == 1:
            dies_on_sending(kind, 1)(me)
        return wrapped(me, usual(die, victim=0))

    job = jobs.spawn(main, size=4).wait()
    assert job.events("died sending")
    assert job.completed([2, 3], restarts=None)


def test_coordinator_that_is_a_spare(run):
    def last_two(roster):
        return roster.reorder(sorted(roster.healthy, reverse=True))

    def train(me, call):
        me.up(call)
        me.strike(call, lambda: os.kill(me.await_event("spare")["pid"], 9) or time.sleep(3600))
        dist.barrier()

    def hooks(me):
        return {"initialize": lambda state: me.log("spare") if me.rank == 0 else None}

    job = run(train, hooks=hooks, rank_assignment=[last_two, MaxActiveWorldSize(2)])
    assert job.completed([2, 1])


def test_policy_that_hangs_ends_the_job(run):
    job = run(
        usual(throw),
        rank_assignment=lambda roster: time.sleep(3600),
        hard_timeout=2,
        soft_timeout=1,
    )
    assert ["rank policy did not finish" in text for text in job.raised.values()] == [True] * 3


def test_strangers_do_no_harm(jobs):
    def main(me):
        Rendezvous.job = "the job"
        init = Rendezvous.__init__

        def tell_port(self, *args):
            init(self, *args)
            me.log("port", port=self.me.port)

        Rendezvous.__init__ = tell_port
        return wrapped(me, train)

    def train(me, call):
        me.up(call)
        me.await_event("go")
        me.strike(call, die, victim=0)
        dist.barrier()

    job = jobs.spawn(main)
    job.await_event("up", 3)
    peer = m.Peer(1, "stranger", "elsewhere", "127.0.0.1", 1, 1)
    with contextlib.ExitStack() as stack:

        def connect(port, data):
            sock = stack.enter_context(socket.create_connection(("127.0.0.1", port), 30))
            with contextlib.suppress(ConnectionError):
                sock.sendall(data)
            return sock

        def is_dropped(sock):
            with contextlib.suppress(ConnectionError):
                while sock.recv(4096):
                    pass
            return True

        ports = job.by_rank("port", "port")
        for port in ports.values():
            for _ in range(50):
                connect(port, b"")
            for junk in (
                os.urandom(999),
                b"GET / HTTP/1.1\r\n\r\n",
                b"inprocess/2 another job 0 mail\n",
            ):
                assert is_dropped(connect(port, junk))
        bad = [
            b"\xff\n",
            b"[" * 10**6 + b"\n",
            b'{"type":"Fault","x":' + b"[" * 10**6 + b"\n",
            b"x" * (5 << 20),
        ]
        stale = [m.Fault(), m.Quit("now"), m.Join(peer, {}, 9, 9, True, {}, {2: m.Loss("died")})]
        for nonce, mail in enumerate([*bad, *(msgspec.json.encode(s) + b"\n" for s in stale)]):
            connect(ports[0], b"inprocess/2 the job %d lifeline\n" % nonce)
            sock = connect(ports[0], b"inprocess/2 the job %d mail\n" % nonce)
            assert b"Offer" in sock.recv(4096)
            with contextlib.suppress(ConnectionError):
                sock.sendall(mail)
            assert mail not in bad or is_dropped(sock)
        assert b"turned away" in sock.recv(4096)
        job.log("go")
        assert job.wait().completed([1, 2])
