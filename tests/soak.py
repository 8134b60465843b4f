"""Faults of every kind at random moments, also inside restarts, on real processes.

make soak ARGS="--faults 1000 --seed 0"

It fails on a wrong collective result, a job that does not recover, the loss of a rank that no
fatal fault was meant for, or descriptors or threads that pile up. A seed fixes the plan of faults;
where they land is up to the scheduler.
"""

import argparse
import collections
import faulthandler
import multiprocessing
import random
import signal
import sys
import tempfile
import time

import psutil
import torch
import torch.distributed as dist

from inprocess.rank_assignment import FillGaps, MaxActiveWorldSize
from tests.harness import Jobs, hold_gil, throw, until

RANKS, ACTIVE = 6, 4
OPTIONS = {"soft_timeout": 1.5, "hard_timeout": 4, "barrier_timeout": 20}
# A rank that is about to be killed first prints its stacks.
OPTIONS |= {"rank_termination_signal": signal.SIGUSR2, "termination_grace_time": 0.2}


def spin():
    while True:
        pass


# Name: weight, whether it is fatal, where it strikes, and what it does. Signals come from outside.
FAULTS = {
    "raise": (50, False, "step", throw),
    "raise at entry": (5, False, "entry", throw),
    "raise in initialize": (5, False, "initialize", throw),
    "sleep": (3, False, "step", lambda: time.sleep(3600)),
    "spin": (2, False, "step", spin),
    "gil": (1, True, "step", hold_gil),
    "exit": (3, True, "step", lambda: sys.exit(3)),
    "raise in finalize": (2, True, "finalize", throw),
    "unhealthy": (2, True, "health_check", throw),
    "SIGKILL": (20, True, None, signal.SIGKILL),
    "SIGTERM": (2, True, None, signal.SIGTERM),
    "SIGSEGV": (2, True, None, signal.SIGSEGV),
    "SIGSTOP": (1, True, None, signal.SIGSTOP),
}
NAMES = list(FAULTS)


class Board:
    """Shared memory between the driver and the ranks."""

    def __init__(self):
        def column():
            return multiprocessing.RawArray("q", RANKS)

        self.order, self.steps, self.world, self.fds, self.threads = (column() for _ in range(5))
        self.over = multiprocessing.RawValue("q")

    def reach(self, rank, point):
        if self.order[rank] and (fault := FAULTS[NAMES[self.order[rank] - 1]])[2] == point:
            self.order[rank] = 0
            fault[3]()


def trainer(board):
    def train(me, call):
        board.reach(me.rank, "entry")
        me.up(call)
        members = me.events("up", me.rank)[-1]["members"]
        rank, size, group = dist.get_rank(), dist.get_world_size(), dist.new_group()
        for step in range(10**9):
            call.ping()
            board.reach(me.rank, "step")
            salt, length = 100 * call.iteration + step, [1, 1000, 1 << 20][step % 3]
            total, copy, passed = (torch.full([length], me.rank + salt) for _ in range(3))
            works = [dist.all_reduce(total, async_op=True)]
            works += [dist.broadcast(copy, step % size, group=group, async_op=True)]
            if size > 1:
                works += [dist.isend(passed.clone(), (rank + 1) % size)]
                dist.recv(passed, (rank - 1) % size if step % 2 else None)
            for work in works:
                work.wait()
            expected = (
                sum(members) + size * salt,
                members[step % size] + salt,
                members[rank - 1] + salt,
            )
            if not all(t.eq(n).all() for t, n in zip((total, copy, passed), expected, strict=True)):
                me.log("wrong", step=step)
            dist.all_reduce(over := torch.tensor([board.over.value]))
            if over.item():
                return
            process = psutil.Process()
            board.fds[me.rank], board.threads[me.rank] = process.num_fds(), process.num_threads()
            board.world[me.rank] = size
            board.steps[me.rank] += 1

    return train


class Run:
    """One job, struck until two ranks or fewer are left."""

    def __init__(self, jobs, dice, tally):
        self.dice, self.tally, self.board = dice, tally, Board()
        self.live, self.history = list(range(RANKS)), []
        policy = [FillGaps()] * dice.randrange(2) + [MaxActiveWorldSize(ACTIVE)]
        env = {"TORCH_GLOO_LAZY_INIT": int(dice.random() < 0.2)}
        self.job = jobs.wrap(
            trainer(self.board), RANKS, env, self.hooks, rank_assignment=policy, **OPTIONS
        )

    def hooks(self, me):
        faulthandler.register(signal.SIGUSR2)
        points = "initialize", "finalize", "health_check"
        return {point: lambda state, at=point: self.board.reach(me.rank, at) for point in points}

    def play(self):
        self.recover()
        while len(self.live) > 2:
            for _ in range(self.dice.choice([1, 2, 2, 3])):
                self.strike(self.dice.choices(NAMES, [fault[0] for fault in FAULTS.values()])[0])
                time.sleep(self.dice.uniform(0, 0.06))
            self.recover()
        self.board.over.value = 1
        if len(self.live) > 1 and self.dice.random() < 0.5:
            time.sleep(self.dice.uniform(0, 0.03))
            self.strike("SIGKILL")
        self.job.wait()
        assert self.job.returned.keys() >= set(self.live), "a healthy rank did not complete"
        assert not self.job.events("wrong"), "a collective gave a wrong result"

    def strike(self, name):
        _, fatal, point, action = FAULTS[name]
        able = [rank for rank in self.live if not point or self.board.steps[rank]]
        able = [rank for rank in able if not self.board.order[rank]]
        if not able or (fatal and len(self.live) == 1):
            return
        victim = self.dice.choice([able[0], *able])  # The coordinator twice as often.
        self.history.append((name, victim))
        self.tally[name] += 1
        if fatal:
            self.live.remove(victim)
        if point:
            self.board.order[victim] = NAMES.index(name) + 1
        else:
            self.job.signal(victim, action)

    def recover(self):
        board = self.board
        while self.waiting_orders():
            self.await_steps(lambda: not self.waiting_orders())
            if self.waiting_orders():  # They are for a hook or for entry, so they need a restart.
                self.strike("raise") if self.live_and_idle() else self.cancel_orders()
        self.job.wait(set(range(RANKS)) - set(self.live), limit=30)
        size = min(len(self.live), ACTIVE)
        for rank in self.await_steps(lambda: False, size):
            # A few groups may be on their way out, but not one for each restart.
            assert board.fds[rank] < 90 and board.threads[rank] < 30, f"rank {rank} leaks"

    def waiting_orders(self):
        return [
            rank for rank in range(RANKS) if self.board.order[rank] and rank not in self.job.poll()
        ]

    def live_and_idle(self):
        return any(self.board.steps[rank] and not self.board.order[rank] for rank in self.live)

    def cancel_orders(self):
        for rank in self.waiting_orders():
            self.tally[NAMES[self.board.order[rank] - 1]] -= 1
            self.board.order[rank] = 0
            self.live = sorted({*self.live, rank})

    def await_steps(self, done, size=None):
        before = list(self.board.steps)

        def advanced():
            lost = self.job.poll() & set(self.live)
            assert not lost, f"the healthy ranks {lost} were lost"
            ranks = [r for r in range(RANKS) if self.board.steps[r] >= before[r] + 3]
            ranks = [r for r in ranks if size in (None, self.board.world[r])]
            return ranks if len(ranks) >= (size or 1) else done()

        return until(advanced, 30, "the job to recover")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    tally, restarts, began = collections.Counter(), 0, time.monotonic()
    for seed in range(args.seed, 10**9):
        with tempfile.TemporaryDirectory(prefix="soak-") as folder:
            jobs = Jobs(folder)
            run = Run(jobs, random.Random(seed), tally)
            try:
                run.play()
            except BaseException:
                print(f"seed {seed} failed after {run.history}")
                jobs.close()
                raise
            run.job.close()
            restarts += run.job.last["iteration"]
        if tally.total() >= args.faults:
            break
    print(f"{tally.total()} faults, {restarts} restarts, {time.monotonic() - began:.0f} s:")
    print(", ".join(f"{name} {count}" for name, count in tally.most_common()))


if __name__ == "__main__":
    main()
