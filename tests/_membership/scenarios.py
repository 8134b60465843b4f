"""Families of seeded fault schedules, each with what it may assume of the outcome."""

import random

from inprocess.rank_assignment import FilterCountGroupedByKey, MaxActiveWorldSize
from tests._membership.groups import groups_at_every_step as groups_at_every_step
from tests._membership.groups import groups_fail_alone as groups_fail_alone
from tests._membership.groups import groups_in_chaos as groups_in_chaos
from tests._membership.groups import groups_lose_a_host as groups_lose_a_host
from tests._membership.simulation import DEFAULTS, KILLS, SPLITS, TIMING, World

SEEDS = {
    "chaos": 1500,
    "rejoins": 150,
    "each_is_replaced": 200,
    "kills": 1000,
    "host_is_killed": 200,
    "minority_fails": 700,
    "hosts_one_by_one": 150,
    "coordinators_host": 300,
    "frozen_in_a_split": 200,
    "splits_in_a_row": 300,
    "flapping": 200,
    "heavy_loss": 200,
    "short_outages": 150,
    "groups_in_chaos": 300,
    "groups_fail_alone": 260,
    "groups_lose_a_host": 40,
    "groups_at_every_step": 1400,
}

# The worst cases of docs/network.md, from the fault to the next attempt.
SILENT_HOST = {TIMING: 15, DEFAULTS: 51}
ROUND_TRIPS = 0.5


def _world(seed, trace, hosts=(2, 5), discards=False, **rules):
    dice = random.Random(f"layout {seed}")
    layout = [host for host in range(dice.randint(*hosts)) for _ in range(dice.randint(1, 2))]
    policies = [MaxActiveWorldSize(dice.randint(1, len(layout)))] if dice.random() < 0.4 else []
    if discards and dice.random() < 0.3:
        pair = FilterCountGroupedByKey(lambda state: state.initial_rank // 2, lambda n: n == 2)
        policies.insert(0, pair)
    return World(seed, layout, policies, trace, **rules)


def _ranks_on(world, hosts):
    return [process.rank for process in world.processes if process.host in hosts]


def chaos(seed, trace=False):
    """Anything at any time: the job may end, but it must do so safely."""
    world = _world(seed, trace, discards=True)
    dice = world.random
    world.work = lambda: dice.choice([0.01, 0.5, 30])
    world.unwinding = lambda process: dice.choice([0, 0, 0.01, 0.01, 2, 25, 100])
    if dice.random() < 0.9:
        world.settle()
    for _ in range(dice.randint(1, 6)):
        world.wait_a_little()
        kind = dice.choice(["raise", "raise", *KILLS, "pause", "split", "split"])
        if kind == "split":
            hosts = dice.sample(world.hosts, len(world.hosts))
            size = dice.randrange(1, len(hosts))
            others = (
                hosts[size : dice.randint(size + 1, len(hosts))] if dice.random() < 0.3 else None
            )
            seconds = dice.choice([None, dice.uniform(0, 25)])
            world.split(hosts[:size], dice.choice(SPLITS), others, seconds)
        else:
            world.strike(dice.choice([world.processes[0], *world.processes]), kind)
    world.finish()


def rejoins(seed, trace=False):
    """Replacements come in, on any host, while the network splits and coordinators die."""
    world = _world(seed, trace, hosts=(2, 4), grow=seed % 2 == 0)
    dice = world.random
    world.work = lambda: 200
    world.unwinding = lambda process: dice.choice([0, 0.01, 2, 100])
    world.settle()
    for _ in range(dice.randint(1, 3)):
        lost = dice.sample(world.live, dice.randint(0, max(len(world.live) - 2, 0)))
        for process in lost:
            world.strike(process, "kill")
        world.run_for(dice.choice([0, 1, 1]))
        host = dice.choice(world.hosts)
        for process in [*lost, dice.choice(world.processes)]:
            world.replace(process, dice.choice([host, host, None]))
        for _ in range(dice.randint(0, 2)):
            world.wait_a_little()
            if dice.random() < 0.6:
                side = dice.sample(world.hosts, dice.randrange(1, len(world.hosts)))
                world.split(side, dice.choice(SPLITS), seconds=dice.choice([None, 20]))
            else:
                world.strike(dice.choice(world.processes), dice.choice(["raise", *KILLS]))
    world.finish()


def each_is_replaced(seed, trace=False):
    """No first process is left in the end, and the job is as large as it began."""
    dice = random.Random(f"layout {seed}")
    world = World(seed, [0] * dice.randint(2, 5), trace=trace, grow=True)
    world.work = lambda: 30
    world.settle()
    for first in dice.sample(world.processes, world.size):
        world.strike(first, "kill")
        new = world.replace(first)
        world.run(steps=dice.randrange(8 * world.size))
        world.strike(dice.choice(world.live), "raise")
        world.run(until=lambda new=new: new.training)
    assert world.finish() == [process.rank for process in world.processes[world.size :]]
    assert world.rosters[max(world.rosters)][2] == world.size


def kills(seed, trace=False):
    """Deaths on one host are always known, so whoever is left completes the job."""
    dice = random.Random(f"layout {seed}")
    size = dice.randint(2, 7)
    spares = [MaxActiveWorldSize(size - 1)] if dice.random() < 0.3 else []
    world = World(seed, [0] * size, spares, trace)
    world.settle()
    for victim in dice.sample(range(size), dice.randrange(1, size)):
        world.run(steps=dice.randrange(8 * size))
        world.strike(dice.choice(world.processes), "raise")
        world.strike(world.processes[victim], dice.choice(KILLS))
    assert world.finish() == [p.rank for p in world.processes if p.outcome != "killed"]


def host_is_killed(seed, trace=False):
    """The coordinator's processes die at any step of a restart, and nobody waits for a lease."""
    dice = random.Random(f"layout {seed}")
    layout = [0] * dice.randint(2, 4) + [1 + rank // 2 for rank in range(dice.randint(1, 5))]
    world = World(seed, layout, trace=trace, timing=dice.choice([TIMING, DEFAULTS]))
    world.work = lambda: 20
    world.settle()
    world.run_for(1)
    world.strike(dice.choice(world.processes), "raise")
    victims = _ranks_on(world, [0])
    for rank in dice.sample(victims, len(victims)):
        world.run(steps=dice.choice([0, dice.randrange(2 * world.size)]))
        world.strike(world.processes[rank], "kill")
    world.run_for(2)
    assert all(p.node.member.start and not p.node.member.stop for p in world.live), "too slow"
    assert world.finish() == list(range(len(victims), world.size))


def minority_fails(seed, trace=False):
    """Whatever befalls a minority of the hosts, the connected majority completes the job."""
    world = _world(seed, trace, hosts=(3, 5))
    dice, minority = world.random, []
    for host in dice.sample(world.hosts, len(world.hosts)):
        if 2 * len(_ranks_on(world, [*minority, host])) < len(world.processes):
            minority.append(host)
    majority = [host for host in world.hosts if host not in minority]
    world.work = lambda: 60
    world.settle()
    for fault in dice.sample(["split", "raise", dice.choice(KILLS), "raise"], 4):
        world.wait_a_little()
        if fault == "split":
            seconds = dice.choice([None, dice.uniform(0, 25)])
            world.split(minority, dice.choice(SPLITS[:4]), seconds=seconds)
        elif fault == "raise":
            world.strike(dice.choice(world.processes), fault)
        else:
            world.strike(world.processes[dice.choice(_ranks_on(world, minority))], fault)
    assert set(world.finish()) >= set(_ranks_on(world, majority))


def hosts_one_by_one(seed, trace=False):
    """Each loss leaves a quorum, so the job goes on, and within the published time."""
    world = _world(seed, trace, hosts=(3, 6), timing=[TIMING, DEFAULTS][seed % 2])
    dice = world.random
    world.work = lambda: 500
    world.settle()
    for host in dice.sample(world.hosts, len(world.hosts)):
        world.run_for(dice.uniform(0.2, 2))
        lost, live = _ranks_on(world, [host]), [process.rank for process in world.live]
        lead = len(live) - 2 * len(lost)
        mode, world.last_fault = dice.choice([*SPLITS[:4], "kill"]), world.clock.now
        if mode == "kill" and lost != live:
            for rank in lost:
                world.strike(world.processes[rank], "kill")
            world.run_for(2 * ROUND_TRIPS)
        elif lead > 0 or (lead == 0 and min(live) not in lost):
            world.split([host], mode)
            longer = {"drop": 0, "reject": 1}.get(mode, world.timing.notice)
            world.run_for(SILENT_HOST[world.timing] + longer + ROUND_TRIPS)
        else:
            continue
        assert [process.rank for process in world.live] == [r for r in live if r not in lost]
        assert all(p.node.member.start and not p.node.member.stop for p in world.live), "too slow"
    survivors = [process.rank for process in world.live]
    assert world.finish() == survivors


def coordinators_host(seed, trace=False):
    """It is cut off, perhaps piecemeal, and more goes wrong while its ranks are slow to unwind."""
    dice = random.Random(f"layout {seed}")
    layout = [0] * dice.randint(1, 3) + [host // 2 for host in range(2, dice.randint(5, 10))]
    spares = [MaxActiveWorldSize(dice.randint(1, len(layout)))] if dice.random() < 0.5 else []
    timing = dice.choice([TIMING, DEFAULTS])
    world = World(seed, layout, spares, trace, timing, grow=dice.random() < 0.5)
    world.work = lambda: 200
    world.unwinding = lambda process: 100 if process.host == 0 else 0
    world.settle()
    world.run_for(dice.choice([0, 0.05, 2]))
    others = dice.sample(world.hosts[1:], len(world.hosts) - 1)
    late = dice.choice([0, 0, 1, 2])

    def split(hosts):
        seconds = dice.choice([None, None, dice.uniform(0, timing.lease)])
        world.split([0], dice.choice(["drop", *SPLITS]), hosts, seconds)

    def replace():
        if dead := [process for process in world.processes if process.outcome]:
            world.replace(dice.choice(dead), dice.choice(world.hosts))

    def later(action, *args):
        noticed = timing.silence + dice.uniform(-1.5, 1.5)
        delay = dice.choice([noticed, dice.uniform(0, timing.lease)])
        world.clock.at(world.clock.now + delay, action, *args)

    split(others[late:])
    if late:
        later(split, others[:late])
    for _ in range(dice.randint(0, 3)):
        victim = dice.choice([world.processes[0], dice.choice(world.processes)])
        later(world.strike, victim, dice.choice([*KILLS, "raise", "pause"]))
    if dice.random() < 0.3:
        later(replace)
    world.last_fault = world.clock.now + timing.lease
    world.finish()


def frozen_in_a_split(seed, trace=False):
    """The coordinator freezes before it has noticed a split, and the ranks left with it run on."""
    dice = random.Random(f"layout {seed}")
    layout = [host for host in range(dice.randint(2, 6)) for _ in range(dice.randint(1, 3))]
    timing = dice.choice([TIMING, DEFAULTS])
    world = World(seed, layout, trace=trace, timing=timing)
    side = [0, *dice.sample(world.hosts[1:], dice.randint(0, (len(world.hosts) - 1) // 2))]
    world.work = lambda: 400
    world.unwinding = lambda process: 300 if process.host in side else 0
    world.settle()
    world.run_for(dice.uniform(0.1, timing.beat))
    freezes = dice.uniform(-timing.notice, timing.notice)
    seconds = dice.choice([dice.uniform(0, 2 * timing.barrier), 300])
    world.clock.at(world.clock.now + max(freezes, 0), world.processes[0].pause, seconds)
    world.run_for(max(-freezes, 0))
    if dice.random() < 0.2:
        world.strike(dice.choice(world.processes[1:]), "kill")
        world.run_for(0.5)
    world.split(side, dice.choice(["drop", *SPLITS]))
    world.last_fault = world.clock.now + 300
    world.finish()


def splits_in_a_row(seed, trace=False):
    """While the majority waits out a lease, some of it goes over to the minority, unnoticed."""
    dice = random.Random(f"layout {seed}")
    few, some, most = dice.choice([(1, 1, 2), (1, 2, 3), (2, 1, 2), (2, 2, 3), (3, 1, 3)])
    world = World(seed, range(few + some + most), trace=trace)
    hosts = dice.sample(world.hosts, len(world.hosts))
    if dice.random() < 0.7:
        hosts.sort(key=bool)  # The coordinator's is cut off.
    minority, movers, rest = hosts[:few], hosts[few:-most], hosts[-most:]
    slow = dice.sample(minority, dice.randint(0, 1))
    world.work = lambda: 60
    world.unwinding = lambda process: 100 if process.host in slow else 0
    world.settle()
    world.run_for(1)
    wait = dice.uniform(TIMING.notice, TIMING.lease)
    mode = dice.choice(["drop", "drop", "reject"])
    world.split(minority, mode, rest)
    world.split(minority, mode, movers, seconds=wait - dice.random())
    world.run_for(wait)
    away = dice.choice([None, dice.uniform(1, TIMING.silence)])
    world.split(movers, dice.choice(["outbound reject"] * 5 + [*SPLITS]), rest, away)
    if away:  # They may be back before they are missed.
        world.run_for(away - dice.random())
        world.split(movers, dice.choice(["outbound reject"] * 5 + [*SPLITS]), minority)
    if dice.random() < 0.3:
        world.run_for(dice.uniform(0, TIMING.heartbeat))
        world.strike(world.processes[dice.choice(movers)], dice.choice([*KILLS, "pause"]))
    world.last_fault = world.clock.now
    world.finish()


def flapping(seed, trace=False):
    """The network is divided anew every few seconds, so that rivals come and go within a lease."""
    dice = random.Random(f"layout {seed}")
    layout = [host for host in range(dice.randint(3, 6)) for _ in range(dice.choice([1, 1, 1, 2]))]
    world = World(seed, layout, trace=trace)
    slow = dice.sample(world.processes, dice.randint(1, 2))
    world.work = lambda: 60
    world.unwinding = lambda process: 100 if process in slow else 0
    world.settle()
    world.run_for(1)
    side = {dice.choice([0, dice.choice(world.hosts)]), slow[0].host}
    for _ in range(dice.randint(2, 7)):
        seconds = dice.uniform(0.5, dice.choice([TIMING.silence, TIMING.lease]))
        mode = dice.choice(["drop", "reject", "outbound reject", "outbound reject"])
        others = [host for host in world.hosts if host not in side]
        world.split(*dice.choice([(sorted(side), mode, others), (others, mode, sorted(side))]))
        world.run_for(seconds)
        if dice.random() < 0.2:
            world.strike(dice.choice(world.processes), dice.choice(KILLS))
        world.network.heal(list(world.network.cuts))
        side ^= set(dice.sample(world.hosts, dice.randint(1, 2)))
    world.split(sorted(side))
    world.last_fault = world.clock.now
    world.finish()


def heavy_loss(seed, trace=False):
    """A split opens for moments, in one direction or both, so that only some probes get through."""
    dice = random.Random(f"layout {seed}")
    layout = [host for host in range(dice.randint(3, 5)) for _ in range(dice.choice([1, 1, 2]))]
    world = World(seed, layout, trace=trace, timing=dice.choice([TIMING, TIMING, DEFAULTS]))
    side = [dice.choice([0, dice.choice(world.hosts)])]
    world.work = lambda: 60 + 2 * world.timing.lease
    world.unwinding = lambda process: 300 if process.host in side else 0
    world.settle()
    world.run_for(dice.choice([0, 1, 1]))
    for _ in range(dice.randint(1, 5)):
        world.split(side)
        world.run_for(dice.uniform(0.5, world.timing.silence))
        if dice.random() < 0.1:
            world.strike(dice.choice(world.processes), dice.choice(["raise", *KILLS]))
        cuts = list(world.network.cuts)
        world.network.heal(dice.choice([cuts, cuts, dice.sample(cuts, len(cuts) // 2)]))
        world.run_for(dice.uniform(0.05, 0.9))
    world.split(side)
    world.last_fault = world.clock.now
    world.finish()


def short_outages(seed, trace=False):
    """Silence for less than `heartbeat_timeout` evicts nobody, and restarts nothing."""
    world = _world(seed, trace)
    world.work = lambda: 12
    world.settle()
    for _ in range(3):
        side = world.random.sample(world.hosts, world.random.randrange(1, len(world.hosts)))
        world.split(side, "drop", seconds=world.random.uniform(0, TIMING.heartbeat))
        world.run_for(TIMING.heartbeat + 1.1)
    assert len(world.finish()) == len(world.processes)
    assert list(world.rosters) == [0]
