"""The first meeting: addresses, ports, and launches that are wrong."""

import socket
from datetime import timedelta

import psutil
import pytest
import torch.distributed as dist

import inprocess
from inprocess._membership.protocol.messages import Peer
from inprocess._membership.transport.job_address import JobAddress, read_address
from tests.harness import die, free_port, throw, usual, wrapped


def listening():
    connections = psutil.Process().net_connections()
    return [list(c.laddr) for c in connections if c.status == psutil.CONN_LISTEN]


def test_ranks_that_disagree_on_the_world_size(run):
    job = run(usual(throw), env=lambda rank: {"WORLD_SIZE": 4} if rank == 2 else {})
    assert len(job.raised) == 3
    assert all("has WORLD_SIZE=4, but rank 0" in text for text in job.raised.values())


def test_ranks_that_disagree_on_a_timeout_of_the_protocol(run):
    job = run(
        usual(throw), env=lambda rank: {"INPROCESS_HEARTBEAT_TIMEOUT": 9} if rank == 1 else {}
    )
    assert ["heartbeat_timeout=9" in text for text in job.raised.values()] == [True] * 3


def test_two_processes_with_one_rank(run):
    job = run(usual(throw), env=lambda rank: {"RANK": min(rank, 1)})
    assert ["two processes have RANK=1" in text for text in job.raised.values()] == [True] * 3


def test_second_process_with_one_rank_that_comes_late_is_told_and_harms_nobody(jobs):
    def train(me, call):
        me.up(call)
        me.await_event("raised")

    job = jobs.wrap(train, size=2)
    job.await_event("up", 2)
    job.start(2, lambda me: wrapped(me, train), {"RANK": 1})
    assert job.wait().completed([0, 1], restarts=0)
    assert "two processes have RANK=1" in job.raised[2]


def test_port_in_use(jobs):
    job = jobs.new(2)
    with socket.create_server(("127.0.0.1", job.port)) as taken:
        job.start(0, lambda me: taken.close() or wrapped(me, usual(throw)))
        assert f"Port {job.port} of 127.0.0.1 is in use" in job.wait().raised[0]


@pytest.mark.parametrize(("present", "named"), [([0, 2], "ranks 1, 3 did"), ([1, 2], "rank 0 did")])
def test_ranks_that_never_show_up_are_named(jobs, present, named):
    job = jobs.new(4)
    for rank in present:
        job.start(rank, lambda me: wrapped(me, usual(throw), barrier_timeout=2))
    raised = job.wait().raised
    assert [
        raised[rank].startswith("TimeoutError") and named in raised[rank] for rank in present
    ] == [True] * 2


def test_master_variables_are_required(run):
    job = run(usual(throw), size=2, env={"MASTER_PORT": ""})
    assert ["needs both MASTER_ADDR and MASTER_PORT" in t for t in job.raised.values()] == [
        True
    ] * 2


@pytest.mark.parametrize("master", ["localhost", "::1", "[::1]", socket.gethostname()])
def test_forms_of_master_addr(run, master):
    job = run(usual(die, victim=0), env={"MASTER_ADDR": master, "LOCAL_WORLD_SIZE": 3})
    assert job.completed([1, 2])


def test_listens_only_on_the_chosen_interface_and_ports(run):
    first = free_port()

    def train(me, call):
        me.log("listening", at=listening())
        me.strike(call, throw)
        call.store.wait(["never"] * (call.iteration == 0))

    job = run(train, interface="lo", port_range=(first, first + 20))
    assert len(job.returned) == 3
    for address, port in (at for event in job.events("listening") for at in event["at"]):
        assert address == "127.0.0.1"
        assert first <= port <= first + 20 or port == job.port


def test_unknown_interface_lists_the_known(run):
    assert "Choose from lo" in run(usual(throw), size=1, interface="nope0").raised[0]


@pytest.mark.parametrize("store", ["file", "other port", "shared"])
def test_other_stores_for_the_first_meeting(jobs, store):
    port = free_port()

    def main(me):
        options = {}
        if store == "file":
            options = {"store_factory": inprocess.store.FileStore}
            options["store_kwargs"] = {"file_name": str(me.folder / "meeting")}
        elif store == "other port":
            options["store_kwargs"] = {"port": port, "timeout": timedelta(seconds=30)}
        else:
            me.kept.append(dist.TCPStore("127.0.0.1", port, 3, me.rank == 0))
        return wrapped(me, usual(die, victim=0), **options)

    job = jobs.spawn(main, env={"MASTER_PORT": port if store == "shared" else 1})
    assert job.wait().completed([1, 2])


def test_rendezvous_file_with_an_impossible_port_is_refused(tmp_path):
    JobAddress("job", 0, (Peer(0, "a", "a", "127.0.0.1", 99999, 1),), 30).write(tmp_path / "file")
    with pytest.raises(ValueError, match="99999 is not a port"):
        read_address(tmp_path / "file")
