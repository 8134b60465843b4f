"""Runs the real protocol code under seeded faults, and checks its promises at every step.

Replay a seed with its trace: python -m tests._membership.simulation chaos 1234
"""

import itertools
import math
import random
import sys

from inprocess._launch.variables import MOST_RANKS
from inprocess._membership.protocol import messages as m
from inprocess._membership.protocol.member import Contacts, Local
from inprocess._membership.protocol.node import Node
from inprocess._membership.protocol.rules import PAUSE, Rules, Timing
from inprocess.rank_assignment._roster import Chain
from inprocess.state import State
from tests._membership.network import Clock, Network

TIMING = Timing(heartbeat=3, barrier=40, completion=40, grace=1)
DEFAULTS = Timing(heartbeat=30, barrier=120, completion=120, grace=5)
SPLITS = "drop", "reject", "inbound", "outbound", "outbound reject"
KILLS = "kill", "kill while sending"


class Process:
    """Stands in for the wrapper: trains, unwinds, arrives, and is killed by its fence."""

    def __init__(self, world, rank, host):
        self.world, self.rank, self.host = world, rank, host
        self.peer = m.Peer(rank, f"host{host}", f"machine{host}", f"10.0.0.{host}", 1, 100 + rank)
        self.ends, self.backlog, self.mail_at = {}, [], {}
        self.node = self.training = self.outcome = self.paused_at = None
        self.state, self.pauses = "arrived", []
        self.was_frozen_with_its_leader = False
        self.sends_left = math.inf
        self.answered = self.parked = None
        self.timer = self.fence = math.inf

    @property
    def listening(self):
        return self.outcome is None

    @property
    def is_bound(self):
        """Whether the promise of one roster covers it now. docs/network.md has the exception."""
        is_unwinding_late = self.was_frozen_with_its_leader and self.node.member.stop
        return self.paused_at is None and not is_unwinding_late

    def boot(self, contacts):
        world, slot, size = self.world, m.slot(self.rank), self.world.size
        terms = {"WORLD_SIZE": str(size)}
        local = Local(self.peer, terms, lambda p: bool(world.by_rank[p.rank].outcome), self._idle)
        self.node = Node(local, contacts, world.timing, world.rules, self, world.clock.now)
        state = State(rank=slot, world_size=size, initial_rank=slot, initial_world_size=size)
        self.keys = world.rules.chain.keys(state)
        self.do(self._arrive, m.Report())

    def dial(self, peer):
        end = self.world.network.dial(self, self.world.by_rank[peer.rank])
        self.ends[end.number] = end
        return end.number

    def send(self, link, message):
        if link in self.ends and self.sends_left > 0:
            self.sends_left -= 1
            self.world.note(self, "sends", self.ends[link].other.process.rank, message)
            self.world.network.send(self.ends[link], message)

    def drop(self, link):
        if link in self.ends and self.sends_left > 0:
            self.world.network.close(self.ends.pop(link), "reset")

    def deliver(self, end, what):
        if what is None:
            self.ends[end.number] = end
        elif not isinstance(what, str):
            self.mail_at[end.number] = self.world.clock.now
        self.do(self._receive, end, what)

    def do(self, action, *args):
        if self.outcome:
            return
        if self.paused_at is not None:
            self.backlog.append((action, args))
            return
        self.node.awake = self.world.clock.now
        action(*args)
        self._react()

    def pause(self, seconds):
        if self.paused_at is None and not self.outcome:
            self.world.note(self, "pauses", seconds)
            self.paused_at = self.world.clock.now
            self.pauses.append((self.paused_at, self.paused_at + seconds))
            self.world.clock.at(self.paused_at + seconds, self._resume)

    def exit(self, outcome, how="closed"):
        if not self.outcome:
            self.world.note(self, "ends:", outcome, self.node.member.verdict)
            self.outcome, self.training, self.ended_at = outcome, None, self.world.clock.now
            for end in self.ends.values():
                self.world.network.close(end, how)

    def fault(self):
        if self.state == "training":
            self._unwind(self._report("raised", "E", str(self.world.clock.now)))
            self.node.say(m.AttemptFailed(), self.world.clock.now)

    def _resume(self):
        """The session reads its links, then looks at its deadlines, then lets user code run."""
        backlog, self.backlog = self.backlog, []
        self.node.awake, self.paused_at = self.paused_at, None
        if self.outcome:
            return
        if (leader := self.node.member.leader) and leader != self.peer:
            pauses = self.world.by_rank[leader.rank].pauses
            self.was_frozen_with_its_leader |= any(end > self.node.awake for _, end in pauses)
        for action, args in backlog:
            if action == self._receive:
                action(*args)
        if self.node.due() <= self.world.clock.now < self.node.member.fence_at:
            self._tick(self.timer)
        self._react()
        if self.training:
            self.world.check_training(self)
        for action, args in backlog:
            if action != self._receive:
                self.do(action, *args)

    def _receive(self, end, what):
        now = self.world.clock.now
        if end.number not in self.ends:
            return
        if what is None:
            self.node.opened(end.number, now)
        elif isinstance(what, str):
            self.world.note(self, "loses", end.other.process.rank, what)
            self._renew()
            del self.ends[end.number]
            self.node.lost(end.number, what, now, self.world.network.answer_and_contact(end)[1])
        else:
            self.node.received(end.number, what, now, now - self.mail_at[end.number])

    def _react(self):
        member, clock = self.node.member, self.world.clock
        if self.sends_left <= 0:
            return self.exit("killed")
        if member.fence_at <= clock.now:
            return self.exit("fenced")
        if self.state == "arrived" and not member.verdict:
            self._take_seat(member)
        if self.state == "training" and (target := member.counter.target) is not self.parked:
            self.parked = target
            if target and target.action:
                self.node.say(m.Parked(target.serial), clock.now)
        if member.stop and self.state in ("training", "returned"):
            self._unwind(self._report(planned=member.stop.planned))
        if member.verdict and self.state in ("arrived", "returned"):
            released = isinstance(member.verdict, m.Release)
            self.world.finished |= released
            if not self.node.lingering:
                how = "closed" if isinstance(member.verdict, m.Out) else "reset"
                return self.exit("completed" if released else "failed", how)
        if member.fence_at != self.fence:
            self.fence = member.fence_at
            if self.fence < math.inf:
                clock.at(self.fence, self._check_fence)
        if (due := self.node.due()) < self.timer:
            self.timer = due
            clock.at(due, self.do, self._tick, due)
        return None

    def _idle(self):
        return 0.0 if self.state == "training" else math.inf

    def _check_fence(self):
        if self.fence <= self.world.clock.now:
            self.exit("fenced")

    def _tick(self, due):
        if due == self.timer:
            self.timer = math.inf
            self._renew()
            self.node.tick(self.world.clock.now)

    def _renew(self):
        for link in self.node.member.timed_links:
            if end := self.ends.get(link):
                self.node.member.renew(link, *self.world.network.answer_and_contact(end))

    def _take_seat(self, member):
        world, plan = self.world, member.plan
        if plan and plan.rank == 0 and plan is not self.answered and not member.start:
            self.answered = plan
            self.node.say(m.Ready(plan.serial, next(world.ports)), world.clock.now)
        if member.start:
            assert member.stop or not world.finished, "a finished job ran again"
            self.was_frozen_with_its_leader = False
            world.check_roster(self, plan, member.start)
            self.state = "returned"
            if plan.rank < plan.active_world_size and not member.stop:
                self.state, self.training = "training", (plan.attempt, member.start)
                world.check_training(self)
                self._work()

    def _work(self):
        world = self.world
        world.clock.at(world.clock.now + world.work(), self.do, self._return, self.training)

    def _report(self, *fields, **more):
        plan = self.node.member.plan
        return m.Report(plan.attempt, *fields, group=plan.group, **more)

    def _return(self, training):
        if self.training is training and self.state == "training":
            self.state, self.training = "returned", None
            self.node.say(m.Returned(), self.world.clock.now)

    def _unwind(self, report):
        """It counts as training until it has unwound, which an atomic block can delay."""
        self.state = "unwinding"
        delay = self.world.unwinding(self) if self.training else 0
        self.world.clock.at(self.world.clock.now + delay, self.do, self._arrive, report)

    def _arrive(self, report):
        self.state, self.training = "arrived", None
        self.node.say(m.Arrive(report, self.keys), self.world.clock.now)


class World:
    PROCESS = Process

    def __init__(self, seed, hosts, policies=(), trace=False, timing=TIMING, **rules):
        self.timing = timing
        self.random, self.clock, self.trace = random.Random(seed), Clock(), trace
        latency = self.random.choice([0.0002, 0.002, 0.02])
        self.network = Network(self.clock, self.random, timing, latency)
        self.processes = [self.PROCESS(self, rank, host) for rank, host in enumerate(hosts)]
        self.by_rank, self.size = dict(enumerate(self.processes)), len(hosts)
        self.hosts, self.rules = sorted(set(hosts)), Rules(Chain(tuple(policies)), **rules)
        self.ports = itertools.count(1000)
        self.rosters, self.placements, self.holders = {}, {}, {}
        self.finished = False
        self.last_fault = self.started_at = 0.0
        self.work = lambda: self.random.choice([0.01, 0.05, 0.5])
        self.unwinding = lambda process: self.random.choice([0, 0.002, 0.02])
        for process in self.processes:
            process.boot(Contacts((self.processes[0].peer,)))

    def replace(self, lost, host=None, line=None):
        """Starts a new process for the launch rank of `lost`, which need not be dead."""
        rank = m.slot(lost.rank) + MOST_RANKS * self.random.randrange(1, 1 << 30)
        line = line or self.random.choice(self.live or [lost]).node.member.contacts.line
        process = self.by_rank[rank] = self.PROCESS(self, rank, lost.host if host is None else host)
        self.note(process, "replaces", lost.rank, "on host", process.host)
        self.processes.append(process)
        process.boot(Contacts(line, running=True))
        return process

    @property
    def live(self):
        return [process for process in self.processes if not process.outcome]

    def note(self, process, *words):
        if self.trace:
            print(f"{self.clock.now:9.4f}", getattr(process, "rank", "-"), *map(_short, words))

    def check_roster(self, process, plan, start):
        roster = start, plan.world_size, plan.active_world_size
        if plan.attempt not in self.rosters:
            self.started_at = self.clock.now
        assert self.rosters.setdefault(plan.attempt, roster) == roster, (
            "two rosters for one attempt"
        )
        placed = self.placements.setdefault((plan.attempt, plan.rank), process.rank)
        assert placed == process.rank, "two rosters for one attempt"
        holder = self.holders.setdefault((plan.attempt, m.slot(process.rank)), process.rank)
        assert holder == process.rank, "two processes hold one launch rank"

    def check_training(self, process):
        if not process.is_bound:
            return
        for other in self.processes:
            if other.training and other.is_bound:
                assert other.training == process.training, "two rosters train at once"
        assert process.training[0] == max(self.rosters), "two rosters train at once"

    def run(self, steps=math.inf, until=lambda: False):
        while steps > 0 and not until() and self.live and self.clock.step():
            steps -= 1
            assert self.clock.now < self.last_fault + 1000, "the job neither ends nor goes on"

    def run_for(self, seconds):
        deadline = self.clock.now + seconds
        self.clock.at(deadline, lambda: None)
        self.run(until=lambda: self.clock.now >= deadline)

    def settle(self):
        """Runs until every live rank is in the newest attempt."""

        def placed(process):
            member = process.node.member
            return member.start and not member.stop and process.state != "arrived"

        self.run(until=lambda: all(map(placed, self.live)))

    def finish(self):
        self.run()
        assert not self.live, "the job neither ends nor goes on"
        return [process.rank for process in self.processes if process.outcome == "completed"]

    def split(self, side, mode="drop", others=None, seconds=None):
        others = [host for host in self.hosts if host not in side] if others is None else others
        pairs = [(a, b) for a in side for b in others]
        if mode == "inbound":
            pairs = [pair[::-1] for pair in pairs]
        elif mode in ("drop", "reject"):
            pairs += [pair[::-1] for pair in pairs]
        self.note(None, "split", side, others, mode, seconds)
        self.network.cut(pairs, "reject" if "reject" in mode else "drop")
        if seconds:
            self.clock.at(self.clock.now + seconds, self.network.heal, pairs)

    def wait_a_little(self):
        """Mostly counts steps, so that faults land inside the protocol's rounds."""
        if self.random.random() < 0.7:
            self.run(steps=self.random.randrange(6 * len(self.processes)))
        else:
            self.run_for(self.random.uniform(0, 2 * self.timing.silence))
        self.last_fault = self.clock.now

    def strike(self, process, kind):
        if kind == "raise":
            process.do(process.fault)
        elif kind == "kill":
            process.exit("killed")
        elif kind == "kill while sending":
            process.sends_left = self.random.randrange(1, 3 * len(self.processes))
        elif kind == "pause":
            process.pause(self.random.choice([0.3, PAUSE + 1, 10, 30, 60, 120]))


def _short(word):
    return str(word)[:150] if not isinstance(word, m.Join) else f"Join({word.started}, {word.gone})"


if __name__ == "__main__":
    from tests._membership import scenarios

    getattr(scenarios, sys.argv[1])(int(sys.argv[2]), trace=True)
