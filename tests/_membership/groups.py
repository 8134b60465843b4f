"""The simulation of a job with replica groups, whose ranks hold rounds, and its fault schedules."""

import random

from inprocess._membership.protocol import messages as m
from inprocess.rank_assignment import ReplicaGroups, Role
from tests._membership.simulation import DEFAULTS, KILLS, SPLITS, TIMING, Process, World


class Replica(Process):
    """Holds a few rounds in each attempt, and then returns."""

    waits_for = None

    def _work(self):
        self.left, self.waits_for = self.world.rounds(self.node.member.plan.group), None
        self._later(self._ask)

    def _later(self, action):
        delay, training = self.world.work(), self.training

        def if_still_training():
            if self.training is training and self.state == "training":
                action()

        self.world.clock.at(self.world.clock.now + delay, self.do, if_still_training)

    def _ask(self):
        if not self.left:
            return self._return(self.training)
        member, kind = self.node.member, self.left.pop()
        last = member.rounds.past.get(kind)
        self.waits_for, self.before = "round", member.rounds.current
        return self.node.say(m.Enter(kind, last.round.serial if last else 0), self.world.clock.now)

    def _exit(self):
        known, self.waits_for = self.node.member.rounds.current, "outcome"
        self.world.exits.setdefault(known.round, set()).update([self] * (not known.failure))
        self.node.say(m.Exit(known.round.serial, known.failure), self.world.clock.now)

    def _react(self):
        super()._react()
        known = self.node.member.rounds.current
        if self.outcome or self.state != "training" or not known:
            return
        if self.waits_for == "round" and known.round != (self.before and self.before.round):
            self.waits_for = None
            self.world.check_round(self, known.round)
            self._later(self._exit)
        elif self.waits_for == "outcome" and known.is_over:
            self.waits_for = None
            self.world.check_outcome(self, known)
            self._later(self._ask)


class Groups(World):
    PROCESS = Replica

    def __init__(self, seed, hosts, plan, trace=False, timing=TIMING, **rules):
        self.sizes = [role.size for role in plan.roles for _ in range(role.groups)]
        self.roles = [role.name for role in plan.roles for _ in range(role.groups)]
        self.exits, self.outcomes, self.seen, self.crews = {}, {}, {}, {}
        self.rounds = lambda group: [m.RoundKind()] * 2
        super().__init__(seed, hosts, (), trace, timing, groups=plan, **rules)

    def attempts(self, group):
        return sorted(attempt for number, attempt in self.rosters if number == group)

    def check_roster(self, process, plan, start):
        """A number may be used again only if no process is left that has seen it."""
        key = plan.group, plan.attempt
        if self.rosters.setdefault(key, start) != start:
            is_unknown = all(process.outcome for process in self.crews.pop(key).values())
            assert is_unknown, "two rosters for one attempt"
            self.rosters[key] = start
        assert plan.active_world_size == self.sizes[plan.group], "a group of another size"
        placed = self.crews.setdefault(key, {}).setdefault(plan.rank, process)
        assert placed is process, "two rosters for one attempt"

    def check_training(self, process):
        if not process.is_bound:
            return
        group = process.node.member.plan.group
        for other in self.processes:
            if other.training and other.is_bound and other.node.member.plan.group == group:
                assert other.training == process.training, "two rosters of a group train at once"

    def check_round(self, process, said):
        plan = process.node.member.plan
        assert (plan.group, plan.attempt) in said.members, "in a round that does not list it"
        assert all(said.kind.takes(self.roles[number]) for number, _ in said.members)

    def check_outcome(self, process, known):
        if not known.failure:
            ranks = sum(self.sizes[number] for number, _ in known.round.members)
            assert len(self.exits[known.round]) == ranks, "completed, though a rank did not finish"
        self.outcomes.setdefault(known.round, {})[process] = not known.failure

    def finish(self):
        completed = super().finish()
        for outcomes in self.outcomes.values():
            found = {ok for process, ok in outcomes.items() if process.outcome == "completed"}
            assert len(found) < 2, "survivors disagree on a round"
        return completed

    def settle(self):
        def are_up():
            return len({group for group, _ in self.rosters}) == len(self.sizes) and all(
                len(crew) == self.sizes[group] for (group, _), crew in self.crews.items()
            )

        self.run(until=are_up)

    def group_of(self, process):
        plan = process.node.member.plan
        return plan and plan.group


def _world(seed, trace, hosts, spares, minimum=None, **options):
    dice = random.Random(f"layout {seed}")
    least = dice.randint(0, 2) if minimum is None else minimum
    plan = ReplicaGroups(
        Role("a", dice.choice([1, 1, 2]), minimum=min(least, 1)),
        Role("b", dice.choice([1, 1, 1, 2]), groups=2, minimum=least),
    )
    size = sum(role.size * role.groups for role in plan.roles) + spares
    layout = sorted(dice.randrange(hosts) for _ in range(size))
    world = Groups(
        seed, layout if dice.random() < 0.7 else dice.sample(layout, size), plan, trace, **options
    )
    everyone, narrow = m.RoundKind(), m.RoundKind(("b",))
    if dice.random() < 0.3:
        world.rounds = lambda group: [everyone, *[narrow] * bool(group), everyone]
    return world


def groups_in_chaos(seed, trace=False):
    """Anything at any time: the job may end, but it must do so safely."""
    dice = random.Random(f"schedule {seed}")
    world = _world(
        seed, trace, dice.randint(2, 4), dice.choice([0, 1, 1, 2]), replacement_wait=seed % 2 * 9
    )
    slow = dice.choice([0.01, 0.5, 10])
    world.work = lambda: dice.choice([0.001, slow])
    world.unwinding = lambda process: dice.choice([0, 0, 0.01, 0.01, 2, 25, 100])
    if dice.random() < 0.9:
        world.settle()
    for _ in range(dice.randint(1, 5)):
        world.wait_a_little()
        kind = dice.choice(["raise", *KILLS, *KILLS, "pause", "split", "split", "replace"])
        if kind == "split" and len(world.hosts) > 1:
            side = dice.sample(world.hosts, dice.randrange(1, len(world.hosts)))
            world.split(side, dice.choice(SPLITS), seconds=dice.choice([None, dice.uniform(0, 25)]))
        elif kind == "replace":
            for lost in [process for process in world.processes if process.outcome][:2]:
                world.replace(lost, dice.choice(world.hosts))
        else:
            world.strike(dice.choice([*world.live[:1], *world.processes]), kind)
    world.finish()


def groups_fail_alone(seed, trace=False):
    """With spares enough, the job completes, and no group restarts for another's fault."""
    dice = random.Random(f"schedule {seed}")
    world = _world(seed, trace, 1, spares := dice.choice([1, 2, 2, 3]))
    world.work = lambda: dice.choice([0.001, 0.001, 0.05])
    world.settle()
    struck = set()
    for _ in range(spares):
        world.run(steps=dice.randrange(10 * world.size))
        if victims := [process for process in world.live if not process.node.member.verdict]:
            victim = dice.choice([victims[0], dice.choice(victims)])
            world.strike(victim, dice.choice(["raise", *KILLS]))
            struck.add(victim)
    assert world.finish() == [p.rank for p in world.processes if p.outcome != "killed"]
    touched = {world.group_of(process) for process in struck}
    for group in set(range(3)) - touched:
        assert world.attempts(group) == [0], "an untouched group restarted"
    assert all(p.node.member.has_completed or not p.node.member.plan for p in world.live)


def groups_lose_a_host(seed, trace=False):
    """A host falls silent, perhaps the coordinator's, and the groups elsewhere run on."""
    dice = random.Random(f"schedule {seed}")
    plan = ReplicaGroups(Role("a", size := dice.randint(1, 2), groups=3))
    layout = [host for host in range(4) for _ in range(size)]
    world = Groups(seed, layout, plan, trace, dice.choice([TIMING, DEFAULTS]))
    world.work = lambda: dice.choice([0.01, 20])
    world.settle()
    world.run_for(dice.uniform(0.2, 30))
    world.split([host := dice.choice([0, 0, 1, 3])], dice.choice(SPLITS[:4]))
    world.last_fault = world.clock.now
    assert set(world.finish()) >= {p.rank for p in world.processes if p.host != host}
    assert all(world.attempts(group) == [0] for group in range(3) if group != host)


def groups_at_every_step(seed, trace=False):
    """The smallest job that can fail over, so that many seeds cover its interleavings densely."""
    dice = random.Random(f"schedule {seed}")
    world = Groups(seed, [0, 0, 0], ReplicaGroups(Role("a", 1, groups=2)), trace)
    world.work = lambda: dice.choice([0.0005, 0.005])
    world.rounds = lambda group: [m.RoundKind()] * (1 + seed % 2)
    world.settle()
    struck = []
    for kinds in [KILLS, ("raise", *KILLS)][: dice.randint(1, 2)]:
        world.run(steps=dice.randrange(30))
        if len(world.live) > 1:
            struck.append(dice.choice([world.live[0], dice.choice(world.live)]))
            world.strike(struck[-1], dice.choice(kinds))
    assert world.finish() == [p.rank for p in world.processes if p.outcome != "killed"]
    for group in {0, 1} - {world.group_of(process) for process in struck}:
        assert world.attempts(group) == [0], "an untouched group restarted"
