"""Replica groups that fail alone, and the rounds between them, on Gloo."""

import itertools
import json
import os
import random
import signal
import subprocess
import sys
import time

import pytest
import torch
import torch.distributed as dist

import inprocess
from inprocess.exception import PeerLost
from inprocess.initialize import RetryController
from inprocess.rank_assignment import MaxActiveWorldSize, ReplicaGroups, Role
from tests.harness import SHORT, die, freeze, hold_gil, throw, until, wrapped

SOAK = pytest.mark.soak


def enter(me, call):
    dist.init_process_group("gloo")
    group = str(call.replica_group)
    me.log("entered", group=group, rank=dist.get_rank(), iteration=call.iteration)
    return group


def one_round(me, call, inside=lambda: None, **which):
    """Each group adds its own power of ten, so that the sum says who took part."""
    names = [str(group) for group in call._context.setup.rules.groups._groups]
    own = torch.tensor([10 ** names.index(str(call.replica_group)) * (call.state.rank + 1)])
    try:
        with call.peers(**which) as peers:
            inside()
            dist.all_reduce(own, group=peers.group)
    except PeerLost as lost:
        me.log("lost", text=str(lost))
        return None
    members = list(map(str, peers.members))
    assert own.item() == sum(10 ** names.index(name) for name in members) * (call.state.rank + 1)
    me.log("round", members=members, joined=list(map(str, peers.joined)), group=id(peers.group))
    return peers


def until_rejoined(fault, victims, in_block):
    """Holds rounds until one has taken a restarted group in. `victims` are launch ranks."""

    def train(me, call):
        enter(me, call)
        for step in itertools.count():

            def strike(step=step):
                if me.rank in victims and (step, call.iteration) == (3, 0):
                    me.log("fault")
                    fault()

            None if in_block else strike()
            dist.all_reduce(torch.ones(1))
            peers = one_round(me, call, strike if in_block else lambda: None)
            call.ping()
            if peers and (peers.returned or (peers.joined and len(peers.members) > 1)):
                return str(call.replica_group)
            time.sleep(0.01)

    return train


def entries(job):
    return sorted((e["group"], e["iteration"], e["rank"], e["who"]) for e in job.events("entered"))


def attempts(job, group):
    return sorted({iteration for name, iteration, *_ in entries(job) if name == group})


def sleep():
    time.sleep(1000)


@pytest.mark.parametrize("in_block", [True, False])
@pytest.mark.parametrize(
    ("fault", "victims"),
    [
        (throw, {2, 3}),
        (die, {0}),
        (die, {3}),
        (sleep, {2}),
        pytest.param(die, {2, 3}, marks=SOAK),
        pytest.param(sleep, {0}, marks=SOAK),
        pytest.param(freeze, {3}, marks=SOAK),
        pytest.param(freeze, {0}, marks=SOAK),
        pytest.param(hold_gil, {0}, marks=SOAK),
    ],
)
def test_fault_restarts_its_group_and_never_takes_the_other_out(jobs, fault, victims, in_block):
    train, size = until_rejoined(fault, victims, in_block), 4 + len(victims) * (fault is not throw)
    job = jobs.wrap(train, size, replica_groups="replica:2x2", **SHORT).wait()
    struck, spared = ("replica-0", "replica-1")[:: 1 if 0 in victims else -1]
    assert not job.raised
    assert (attempts(job, struck), attempts(job, spared)) == ([0, 1], [0])
    for who in (2, 3) if 0 in victims else (0, 1):
        assert job.returned[who] == spared
        assert len(job.events("lost", who)) == in_block
        last = job.events("round", who)[-1]
        assert (last["members"], last["joined"]) == (["replica-0", "replica-1"], [struck])
    assert job.output().count(f"attempt 0 of {struck} ended") == 1


def test_the_group_is_built_again_only_when_the_members_change(jobs):
    def train(me, call):
        enter(me, call)
        groups = [one_round(me, call).group for _ in range(3)]
        assert groups[0] is groups[1] is groups[2]
        with pytest.raises(inprocess.exception.RestartError, match="outside the block"):
            inprocess.groups.broadcast(torch.ones(1), 0, groups[0])
        if call.replica_group == ("a", 0):
            peers = one_round(me, call)
            assert (peers.members, peers.group.size()) == ([("a", 0)], 1)
            until(lambda: one_round(me, call).returned == [("a", 1)])
        return call.replica_group

    job = jobs.wrap(train, 3, rank_assignment=ReplicaGroups(Role("a", 1, groups=2))).wait()
    assert job.returned == {0: ["a", 0], 1: ["a", 1], 2: None}


def test_groups_of_two_sizes_and_a_narrow_round(jobs):
    def train(me, call):
        enter(me, call)
        if call.replica_group.role == "generator":
            assert len(one_round(me, call, roles="generator").members) == 2
        weights = torch.full((2,), float(me.rank))
        with call.peers() as peers:
            inprocess.groups.broadcast(weights, 0, peers.group)
            dist.all_gather_object(found := [0] * peers.group.size(), me.rank, group=peers.group)
            dist.barrier(peers.group)
        return os.environ["WORLD_SIZE"], found, weights[0].item()

    job = jobs.wrap(train, 4, env={"INPROCESS_REPLICA_GROUPS": "trainer:2, generator:2x1"}).wait()
    first = [0, 2, 3], 0
    assert job.returned == {0: ["2", *first], 1: ["2", [1], 1], 2: ["1", *first], 3: ["1", *first]}


@pytest.mark.parametrize("fatal", [(0, 0), (1, 1)])
def test_collectives_of_the_own_group_inside_the_block_stay_in_step(jobs, fatal):
    """Only the trainer's rank 0 has the lost peer, and rank 1 waits for it in their own group."""

    def train(me, call):
        group, lost = enter(me, call), 0
        for step in range(3):
            try:
                with call.peers() as peers:
                    for part in range(3):
                        if group == "generator-0" and (step, part) == fatal:
                            die()
                        dist.all_reduce(torch.ones(1), group=peers.group)
                        if group == "trainer-0":
                            dist.all_reduce(total := torch.tensor([10 * step + part]))
                            assert total.item() == 2 * (10 * step + part)
            except PeerLost:
                lost += 1
        return lost

    job = jobs.wrap(train, 3, replica_groups="trainer:2, generator:1:min=0").wait()
    assert job.returned == {0: 1, 1: 1}
    assert attempts(job, "trainer-0") == [0]
    assert "the job completes without generator-0" in job.output()


def test_a_step_that_only_some_ranks_made_in_a_failed_block_restarts_their_group(jobs):
    def train(me, call):
        group = enter(me, call)
        optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))])
        with call.peers() as peers:
            if group == "b-0":
                me.await_event("stepped")
                die()
            dist.all_reduce(torch.ones(1), group=peers.group)
            optimizer.step()
            me.log("stepped")
        return call.last_restart.description

    job = jobs.wrap(train, 3, replica_groups="a:2, b:1:min=0").wait()
    assert job.returned == dict.fromkeys([0, 1], "a lost peer left its ranks out of step")


def test_a_round_in_which_all_wait_is_ended_and_restarts_nobody(jobs):
    def train(me, call):
        with pytest.raises(PeerLost, match="all of its ranks were waiting"), call.peers() as peers:
            inprocess.groups.recv(torch.ones(1), 1 - me.rank, peers.group)
        return len(one_round(me, call).members), call.iteration

    job = jobs.wrap(train, 2, replica_groups="a:2x1", **SHORT).wait()
    assert job.returned == {0: [2, 0], 1: [2, 0]}


@pytest.mark.parametrize("in_block", [True, pytest.param(False, marks=SOAK)])
def test_waiting_for_a_group_that_works_is_no_hang(jobs, in_block):
    def train(me, call):
        def work():
            for _ in range(25 * (me.rank == 1)):
                time.sleep(0.1)
                call.ping()

        call.ping()
        None if in_block else work()
        return len(one_round(me, call, work if in_block else lambda: None).members), call.iteration

    job = jobs.wrap(train, 2, replica_groups="a:2x1", rank_heartbeat_timeout=1, **SHORT).wait()
    assert job.returned == {0: [2, 0], 1: [2, 0]}


def counter(me, call, steps, at=lambda step: None, **options):
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    memory = call.remember(model=model, snapshot=True, **options)
    me.log("resumed", step=memory.step, group=str(call.replica_group))
    while memory.step < steps:
        at(memory.step)
        dist.barrier()
        model.weight.data += 1 + call.replica_group.index
        memory.commit()
    return model.weight.item()


def test_a_group_lends_its_survivor_which_forgets_what_it_remembered(jobs):
    """Ranks 1 and 3 die. Rank 2 then serves the first group, with that group's state."""

    def train(me, call):
        enter(me, call)

        def at(step):
            if not call.iteration and (me.rank, step) in ((1, 3), (3, 7)):
                me.await_event("fault") if me.rank == 1 else me.log("fault")
                die()

        return counter(me, call, 10, at, checkpoint_dir=me.folder / "saved", checkpoint_every=5)

    job = jobs.wrap(train, 4, replica_groups="a:2x2").wait()
    assert job.returned == {0: 10, 2: 10}
    assert entries(job)[2:4] == [("a-0", 1, 0, 0), ("a-0", 1, 1, 2)]
    assert [event["step"] for event in job.events("resumed", 2)] == [0, 3]
    assert sorted(path.name for path in (job.folder / "saved").iterdir()) == ["a-0", "a-1"]
    assert "a-1 waits for a replacement, after rank 3" in job.output()


def test_a_spare_never_starts_a_lost_groups_training_over(jobs):
    def train(me, call):
        enter(me, call)
        return counter(me, call, 10, lambda step: die() if (me.rank, step) == (1, 3) else None)

    job = jobs.wrap(train, 3, replica_groups="a:2x1").wait()
    assert job.raised[2].startswith("RestartAbort")
    assert job.returned == {0: 10}
    assert "a-1 is given up" in job.output()
    assert not job.events("resumed", 2)


def test_a_replica_that_exits_after_sigterm_is_replaced_alone(jobs):
    def terminate():
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        signal.raise_signal(signal.SIGTERM)

    job = jobs.wrap(until_rejoined(terminate, {1}, False), 3, replica_groups="a:2x1").wait()
    assert job.returned == {0: "a-0", 2: "a-1"}
    assert attempts(job, "a-0") == [0]


def test_a_survivor_that_remembers_is_lent_only_once_no_replacement_has_come(jobs):
    def train(me, call):
        enter(me, call)

        def at(step):
            if not call.iteration and step == 3 and me.rank in (1, 3):
                me.log("fault")
                me.await_event("fault", 2)
                die()

        return counter(me, call, 10, at)

    job = jobs.wrap(train, 4, replica_groups="a:2x2", replacement_timeout=1).wait()
    assert job.returned == {0: 10, 2: 10}
    assert job.events("entered")[-1]["t"] > job.events("fault")[0]["t"] + 1


def test_the_job_ends_when_a_role_is_below_its_minimum(jobs):
    def train(me, call):
        die() if me.rank == 2 else sleep()

    job = jobs.wrap(train, 3, replica_groups="a:1, b:2x1 min=2", replacement_timeout=0.5).wait()
    assert sorted(job.raised) == [0, 1]
    assert "no spare is left to make b-1 whole, after rank 2" in job.raised[0]
    assert "waiting up to 0.5 s for replacements" in job.output()


@pytest.mark.parametrize("limit", [None, RetryController(max_iterations=2)])
def test_a_group_that_keeps_failing_is_given_up_alone(jobs, limit):
    def train(me, call):
        if enter(me, call) == "a-1":
            raise ValueError("always")
        until(lambda: "a-1 is given up" in (me.folder / "0.out").read_text())
        return len(one_round(me, call).members)

    job = jobs.wrap(train, 2, replica_groups="a:2x1", initialize=limit).wait()
    assert job.returned == {0: 1, 1: None}
    assert attempts(job, "a-1") == ([0, 1] if limit else [0, 1, 2])


def test_rounds_that_wait_for_each_other_are_an_error(jobs):
    def train(me, call):
        with call.peers(["a", "b"] if me.rank == 0 else None):
            pass

    job = jobs.wrap(train, 3, replica_groups="a:1, b:1, c:1").wait()
    assert all("wait for each other, since they call peers(" in job.raised[who] for who in range(3))


def test_failed_health_check_and_injection_know_of_groups(jobs):
    train = until_rejoined(None, (), False)
    plan = {"inject": "health:group=a-1,rank=1,step=3", "journal_dir": jobs.new(0).folder}
    job = jobs.wrap(train, 5, replica_groups="a:2x2", **plan).wait()
    assert list(job.raised) == [3]
    assert entries(job)[-2:] == [("a-1", 1, 0, 2), ("a-1", 1, 1, 4)]
    assert attempts(job, "a-0") == [0]
    command = [sys.executable, "-m", "inprocess", "report", plan["journal_dir"]]
    first, second = subprocess.check_output(command, text=True).split("Job ")[1:]
    assert "group a-0" in first and "Completed" in first and "0 restarts" in first
    assert "group a-1" in second and "1 restart (1 loss)" in second


@pytest.mark.parametrize("victim", [0, pytest.param(1, marks=SOAK)])
def test_status_and_a_drain_that_takes_one_group_out(jobs, victim):
    train = until_rejoined(None, (), False)
    job = jobs.wrap(
        train, 3, env=lambda rank: {"INPROCESS_NODE_NAME": f"n{rank}"}, replica_groups="a:2x1"
    )
    job.await_event("round", 2)

    def command(*words):
        full = [sys.executable, "-m", "inprocess", *words, "--pid", str(job.pids[2])]
        return subprocess.check_output(full, text=True)

    status = json.loads(command("status", "--json"))
    assert [(g["name"], g["phase"]) for g in status["groups"]] == [
        ("a-0", "running"),
        ("a-1", "running"),
    ]
    assert [row["group"] for row in status["ranks"]] == ["a-0", "a-1", None]
    command("drain", f"n{victim}")
    assert job.wait().returned == {1 - victim: f"a-{1 - victim}", 2: f"a-{victim}"}
    assert attempts(job, f"a-{1 - victim}") == [0]
    assert not job.events("lost")


def test_a_spare_warms_up_and_a_later_call_has_groups_again(jobs):
    def main(me):
        @inprocess.Wrapper(replica_groups="a:2x1", warm_spares=True)
        def train(call: inprocess.CallWrapper, fails):
            for _ in range(3):
                with call.peers() as peers:
                    dist.all_reduce(torch.ones(1), group=peers.group)
                me.log("warm") if call.warming_up else None
                call.ping()
            if fails and me.rank == 1:
                me.await_event("warm")
                die()
            return str(call.replica_group)

        return train(True), train(False)

    job = jobs.spawn(main, 3).wait()
    assert job.returned == {0: ["a-0"] * 2, 2: ["a-1"] * 2}


def test_without_the_option_a_round_has_this_group_alone(jobs):
    def train(me, call):
        with call.peers() as peers:
            dist.all_reduce(one := torch.ones(1), group=peers.group)
        return peers.members, one.item()

    assert jobs.wrap(train, 2).wait().returned[1] == [[["default", 0]], 1]


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"replica_groups": "trainer"}, "'trainer', which is no role"),
        ({"replica_groups": "a:2, A:2"}, "names a role twice"),
        ({"replica_groups": "a:0"}, "size=0 is not a whole number of 1 or more"),
        ({"replica_groups": "a:2x2:min=3"}, "The minimum of a is 3"),
        ({"replica_groups": "a:99999x1"}, "more than 4096 groups"),
        ({"replica_groups": "a:2", "elastic": True}, "cannot go with elastic"),
        ({"rank_assignment": [ReplicaGroups("a:1"), MaxActiveWorldSize(1)]}, "MaxActiveWorldSize"),
        ({"replica_groups": "a:2"}, "has 2 ranks, but WORLD_SIZE is 1"),
    ],
)
def test_a_wrong_plan_is_refused_before_the_job_starts(options, problem):
    with pytest.raises(ValueError, match=problem):
        inprocess.Wrapper(**options)(pytest.fail)()


@pytest.mark.parametrize(
    "typed",
    ["t:4,g:3x2", " 't = 4; g = 3 X 2' ", "t:1x4\ng:3*2 min 1,", ["t:4", Role("g", 2, groups=3)]],
)
def test_a_plan_is_read_as_people_type_it(typed):
    plan = inprocess.FaultToleranceConfig(replica_groups=typed).replica_groups
    assert ReplicaGroups(plan).roles == (Role("t", 4), Role("g", 2, groups=3))


@pytest.mark.parametrize("count", [12, pytest.param(500, marks=SOAK)])
def test_random_faults_lose_no_request_on_an_untouched_group(jobs, count):
    """A group's requests live in the function's variables, and so last as long as its attempt."""
    faults = {"throw": throw, "die": die} | (
        {"sleep": sleep, "freeze": freeze} if count > 100 else {}
    )

    def serve(me, call):
        group, order = enter(me, call), me.folder / f"{call.replica_group}.{call.iteration}"
        names = [f"a-{index}" for index in range(3)]

        def obey(place):
            if order.exists() and (said := order.read_text().split())[1:] == [str(rank), place]:
                me.log("obeyed", group=group, iteration=call.iteration)
                faults[said[0]]()

        rank, is_back = call.state.rank, False
        for step in itertools.count():
            obey("outside")
            dist.all_reduce(token := torch.tensor([step]))
            assert token.item() == 2 * step
            own = torch.tensor([10 ** names.index(group), (me.folder / "done").exists()])
            try:
                with call.peers() as peers:
                    obey("inside")
                    dist.all_reduce(own, group=peers.group)
            except PeerLost:
                continue
            assert own[0].item() == sum(10**index for _, index in peers.members)
            call.ping()
            if len(peers.members) == 3 and not is_back and not rank:
                is_back = True
                me.log("serving", group=group, iteration=call.iteration)
            dist.all_reduce(own[1:])
            if own[1].item():
                return group
            time.sleep(0.005)

    job, dice = jobs.new(7), random.Random(count)
    options = {"rendezvous_file": job.folder / "address", "max_replacements": 1000, **SHORT}

    def main(me):
        return wrapped(me, serve, replica_groups="a:3x2", replacement_timeout=30, **options)

    def replace_the_dead():
        for rank in list(job.poll()):
            assert job.codes.pop(rank) == -signal.SIGKILL
            job.start(rank, main)

    def logged(kind):
        return {(event["group"], event["iteration"]) for event in job.events(kind)}

    def all_serve():
        """An attempt that is only beginning when the coordinator dies may never serve."""
        replace_the_dead()
        serving = dict(sorted(logged("serving")))
        return len(serving) == 3 and faulted.isdisjoint(serving.items()) and serving

    for rank in range(7):
        job.start(rank, main)
    faulted = set()
    while (serving := until(all_serve)) and len(faulted) < count:
        for group in dice.sample(sorted(serving), dice.choice([1, 1, 2])):
            kind = dice.choices(list(faults), [10, 10, 1, 1][: len(faults)])[0]
            (draft := job.folder / "draft").write_text(
                f"{kind} {dice.randrange(2)} {dice.choice(['inside', 'outside'])}"
            )
            draft.rename(job.folder / f"{group}.{serving[group]}")
            faulted.add((group, serving[group]))
    (job.folder / "done").touch()
    until(lambda: len(list(filter(None, job.returned.values()))) == 6)  # A spare may come too late.
    assert not job.raised
    assert logged("serving") - serving.items() == logged("obeyed") == faulted
    assert dict(sorted(logged("entered"))) == serving
