"""Silent hosts and split networks, with real packets."""

import contextlib
import functools
import signal
import time

import psutil
import pytest
import torch
import torch.distributed as dist

from inprocess._membership.protocol.rules import Timing
from inprocess.exception import PeerLost
from inprocess.rank_assignment import MaxActiveWorldSize
from tests.harness import die, usual, wrapped
from tests.multihost.hosts import Hosts, unavailable

OPTIONS = {"heartbeat_timeout": 1, "termination_grace_time": 0.5}


@pytest.fixture
def hosts():
    if reason := unavailable():
        pytest.skip(reason)
    made = Hosts()
    yield made
    made.close()


def trains(me, call, stepped=lambda me: None):
    """Sums a different payload at each step, until rank 0 hears that the test is over."""
    me.up(call)
    members = me.events("up", me.rank)[-1]["members"]
    for step in range(10**9):
        call.ping()
        over = dist.get_rank() == 0 and bool(me.events("over"))
        dist.all_reduce(total := torch.tensor([me.rank + step, over]))
        assert total[0] == sum(members) + step * len(members)
        if total[1]:
            return
        stepped(me)
        time.sleep(0.05)


@pytest.fixture
def start(hosts, jobs):
    def start(layout, train=trains, ipv6=False, active=None, **options):
        hosts.build(max(layout) + 1, ipv6)

        def main(me):
            hosts.enter(layout[me.rank])
            return wrapped(
                me, train, **OPTIONS | options, rank_assignment=MaxActiveWorldSize(active)
            )

        env = {"MASTER_ADDR": hosts.address(0), "GLOO_SOCKET_IFNAME": "eth0"}
        job = jobs.spawn(main, len(layout), env)
        job.await_event("up", active or len(layout))
        return job

    return start


def goes_on_with(job, survivors, restarts=1):
    """The others must have ended, non-zero and saying why, before the survivors train again."""
    job.await_event("up", len(survivors), iteration=restarts)
    others = job.pids.keys() - set(survivors)
    assert others <= job.poll()
    job.log("over")
    for rank in others:
        assert job.codes[rank] != 0
        assert "quorum" in job.output(rank)
    return job.wait().completed(survivors, restarts)


@pytest.mark.parametrize("ipv6", [False, True])
def test_ranks_reach_each_other_and_listen_on_one_address(start, hosts, ipv6):
    def train(me, call):
        sockets = psutil.Process().net_connections()
        me.log("listens", at=[c.laddr.ip for c in sockets if c.status == psutil.CONN_LISTEN])
        usual(die, victim=0)(me, call)

    job = start([0, 1, 2], train, ipv6).wait()
    assert job.completed([1, 2])
    assert all(set(event["at"]) == {hosts.address(event["who"])} for event in job.events("listens"))


def test_rank_0s_host_is_black_holed(start, hosts, monkeypatch):
    monkeypatch.setattr(Timing, "fence", 3600.0)  # A wait for its resignation would never end.
    job = start([0, 0, 1, 1, 2, 2])
    hosts.split([0])
    assert goes_on_with(job, [2, 3, 4, 5])
    assert job.last["cause"] == ["loss", [0, 1]]
    assert "fell silent" in job.last["description"]


@pytest.mark.parametrize("layout", [[0, 0, 0, 1], [0, 0, 1, 1, 2, 2]])
def test_rank_0s_host_is_killed_and_nobody_waits_for_a_lease(start, layout):
    job = start(layout, heartbeat_timeout=3600)
    survivors = [rank for rank, host in enumerate(layout) if host]
    victims = job.pids.keys() - set(survivors)
    for signum in (signal.SIGSTOP, signal.SIGKILL):  # None of them may see another die.
        for rank in victims:
            job.signal(rank, signum)
    job.await_event("up", len(survivors), iteration=1)
    job.log("over")
    assert job.wait().completed(survivors)
    assert job.last["cause"] == ["loss", sorted(victims)]


@pytest.mark.parametrize("host", [0, pytest.param(1, marks=pytest.mark.soak)])
def test_silent_host_restarts_its_replica_group_alone(hosts, jobs, host):
    def train(me, call):
        dist.init_process_group("gloo")
        me.log("entered", group=str(call.replica_group), iteration=call.iteration)
        while True:
            with contextlib.suppress(PeerLost), call.peers() as peers:
                dist.all_reduce(total := torch.tensor([1, call.iteration]), group=peers.group)
                me.log("round", size=len(peers.members))
                if total.tolist() == [2, 1] or peers.returned:
                    return
            time.sleep(0.05)

    def main(me):
        hosts.enter(me.rank)
        return wrapped(me, train, **OPTIONS, replica_groups="replica:2x1")

    hosts.build(3)
    job = jobs.spawn(main, 3, {"MASTER_ADDR": hosts.address(0), "GLOO_SOCKET_IFNAME": "eth0"})
    job.await_event("round", 6)
    hosts.split([host])
    job.wait()
    assert job.returned.keys() == {1 - host, 2}
    assert "quorum" in job.output(host)
    assert [event["iteration"] for event in job.events("entered", 1 - host)] == [0]
    assert [(e["group"], e["iteration"]) for e in job.events("entered", 2)] == [
        (f"replica-{host}", 1)
    ]


@pytest.mark.soak
def test_three_against_one_then_two_against_one(start, hosts):
    job = start([0, 1, 2, 3])
    hosts.split([2])
    job.await_event("up", 3, iteration=1)
    hosts.split([1])
    assert goes_on_with(job, [0, 3], restarts=2)


def test_two_against_two(start, hosts):
    job = start([0, 1, 2, 3])
    hosts.split([0, 3])
    assert goes_on_with(job, [0, 3])


def test_minority_that_holds_every_active_rank_stops_whatever_it_declared(start, hosts):
    def train(me, call):
        if call.iteration == 0:
            me.up(call)
            with call.atomic(), call.disable_hang_protection():
                time.sleep(3600)
        trains(me, call)

    job = start([0, 0, 1, 1, 2], train, active=2)
    hosts.split([0])
    job.await_event("up", 2, iteration=1)
    assert job.poll() == {0, 1}
    job.log("over")
    assert job.wait().completed([2, 3], spares=[4])
    assert job.codes[0] == job.codes[1] == -signal.SIGKILL
    assert all("quorum" in job.output(rank) for rank in (0, 1))


@pytest.mark.parametrize(
    "layout", [[0, 0, 1, 1, 2], pytest.param([0, 1, 2, 3, 4], marks=pytest.mark.soak)]
)
def test_rank_that_is_cut_off_with_a_frozen_coordinator_is_gone_first(start, hosts, layout):
    def train(me, call):
        if call.iteration == 0:
            me.up(call)
            while True:
                call.ping()
                time.sleep(0.05)
        trains(me, call)

    job = start(layout, train, active=2, barrier_timeout=20)
    job.signal(0, signal.SIGSTOP)
    hosts.split(sorted(set(layout[:2])))
    job.await_event("up", 2, iteration=1)
    assert job.poll() == {1}
    assert "quorum" in job.output(1)
    job.signal(0, signal.SIGKILL)
    job.log("over")
    assert job.wait().completed([2, 3], spares=[4])


@pytest.mark.parametrize(
    ("senders", "receivers"), [([0], [1, 2]), pytest.param([0, 1], [2], marks=pytest.mark.soak)]
)
def test_one_direction_is_cut(start, hosts, senders, receivers):
    job = start([0, 1, 2])
    hosts.block(senders, receivers)
    assert goes_on_with(job, max(senders, receivers, key=len))


@pytest.mark.parametrize(
    "action", [pytest.param("reject", marks=pytest.mark.soak), "reject with tcp reset"]
)
def test_firewall_that_rejects_is_no_proof_of_death(start, hosts, action):
    job = start([0, 1, 2], ipv6=action == "reject")
    hosts.split([0], action)
    assert goes_on_with(job, [1, 2])


def test_rank_that_returns_after_eviction_runs_nothing_and_ends_nothing(start, hosts):
    def train(me, call):
        if (me.rank, call.iteration) == (2, 0):
            me.up(call)
            while True:
                me.log("ran")
                time.sleep(0.01)
        trains(me, call)

    job = start([0, 1, 2], train)
    job.await_event("ran")
    job.signal(2, signal.SIGSTOP)
    hosts.split([2])
    job.await_event("up", 2, iteration=1)
    hosts.heal()
    job.log("healed")
    job.signal(2, signal.SIGCONT)
    job.wait([2]).log("over")
    assert job.wait().completed([0, 1])
    assert job.codes[2] != 0
    assert job.events("ran")[-1]["t"] < job.events("healed")[0]["t"]


@pytest.mark.parametrize("host", [0, pytest.param(2, marks=pytest.mark.soak)])
def test_host_that_is_still_answered_when_it_is_taken_for_silent_is_waited_out(start, hosts, host):
    def train(me, call):
        if (me.rank, call.iteration) == (host, 0):
            me.up(call)
            with call.atomic(), call.disable_hang_protection():
                time.sleep(3600)
        trains(me, call)

    job = start([0, 1, 2], train, heartbeat_timeout=3)
    hosts.pass_only_answers(host)
    job.await_event("up", 2, iteration=1)
    assert job.poll() == {host}
    job.log("over")
    assert job.wait().completed(sorted({0, 1, 2} - {host}))


def test_loss_and_a_short_outage_evict_nobody(start, hosts):
    """The two come apart: loss on top of an outage's TCP back-off can hold Gloo up for minutes."""
    train = functools.partial(trains, stepped=lambda me: me.log("step"))
    job = start([0, 1, 2], train, heartbeat_timeout=6)
    hosts.split([0])
    time.sleep(5)
    hosts.heal()
    job.await_event("step", len(job.events("step")) + 6)
    hosts.split([1], "ip id & 3 == 0 drop")  # Each connection's every fourth packet.
    time.sleep(9)
    hosts.heal()
    job.log("over")
    assert job.wait().completed([0, 1, 2], restarts=0)
