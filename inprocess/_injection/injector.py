"""Fires this rank's faults when their triggers come."""

import contextlib
import functools
import itertools
import math
import os
import random
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import attrs
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from inprocess._injection import faults
from inprocess._restart.attempt import Function
from inprocess._restart.worker import Setup, Worker, log
from inprocess._text.fault_plan import Fault, parse
from inprocess.call import CallWrapper
from inprocess.exception import HealthCheckError
from inprocess.state import State

_FROM_ANY_THREAD = {*faults.SIGNALS, "segfault", "health"}
_FATAL = {"kill", "term", "stop", "segfault", "abort", "gil"}
_fired: dict[int, set[str]] = {}
"""By pid. A fault fires once, also in a script with several wrapped calls."""


class Injector:
    def __init__(self, setup: Setup) -> None:
        self._me, self._size = setup.launch.rank, setup.launch.world_size
        faults = parse(setup.config.inject or "", self._size)
        if (
            gpu := [f for f in faults if f.kind.startswith("gpu")]
        ) and not torch.cuda.is_available():
            raise ValueError(f"inject={gpu[0].text!r}: there is no GPU.")
        self._fired = _fired.setdefault(os.getpid(), set())
        self._faults = [fault for fault in faults if fault.rank in (None, self._me)]
        self._due: list[Fault] = []
        """These wait for the function's thread."""
        self._closing, self._lock = threading.Event(), threading.Lock()
        self._clock = threading.Thread(target=self._keep_time, name="inprocess-inject", daemon=True)
        self._iteration = self._pings = self._updates = 0
        self._in_function = False

    def with_hooks(self, setup: Setup) -> Setup:
        hooks = dict(setup.hooks)
        for name in "abort", "finalize", "health_check", "initialize":
            hooks[name] = functools.partial(self._at_phase, name.replace("_", "-")), *hooks[name]
        return attrs.evolve(setup, hooks=hooks)

    @contextlib.contextmanager
    def running(self, rank: Worker) -> Iterator[None]:
        self._rank, self._restarting = rank, False
        if rank.rendezvous.me.rank != self._me:  # A replacement is spared what struck the first.
            self._faults = [fault for fault in self._faults if fault.rate]
        with contextlib.ExitStack() as stack:
            if any(fault.step is not None for fault in self._faults):
                stack.enter_context(register_optimizer_step_post_hook(self._count_update))
            try:
                yield
            finally:
                self._closing.set()
                if self._clock.is_alive():
                    self._clock.join()
                self._report_unfired("never fired")

    def around(self, function: Function) -> Function:
        def rehearsed(call: CallWrapper) -> Any:
            vars(call)["ping"] = functools.partial(self._ping, call.ping)
            self._in_function = True
            try:
                return function(call)
            finally:
                self._in_function = False

        return rehearsed

    def _waiting(self) -> list[Fault]:
        return [fault for fault in self._faults if fault.text not in self._fired]

    def _ping(self, ping: Callable[[int | None], None], step: int | None = None) -> None:
        ping(step)
        self._pings += 1
        self._at_step(self._pings if step is None else step)

    def _count_update(self, *arguments: object) -> None:
        self._updates += 1
        if not self._pings and self._in_function:
            self._at_step(self._updates)

    def _at_step(self, step: int) -> None:
        for fault in self._waiting():
            if fault.step is not None and step >= fault.step:
                self._fire(fault)
        self._fire_due()

    def _at_phase(self, phase: str, state: State) -> None:
        self._iteration = state.iteration
        self._restarting |= phase == "abort"
        if phase == "initialize" and not self._clock.ident:
            self._clock.start()
        for fault in self._waiting() if self._restarting else ():
            if fault.phase == phase:
                self._fire(fault)

    def _keep_time(self) -> None:
        began, interrupter = time.monotonic(), self._rank.guard.interrupter
        times = {fault: self._times(fault) for fault in self._waiting()}
        ahead = {fault: next(found, math.inf) for fault, found in times.items()}
        while self._due or any(at < math.inf for at in ahead.values()):
            wait = min(began + min(ahead.values()) - time.monotonic(), 0.02 if self._due else 60)
            if self._closing.wait(max(wait, 0)):
                return
            for fault in [fault for fault, at in ahead.items() if began + at <= time.monotonic()]:
                ahead[fault] = next(times[fault], math.inf)
                if fault.kind in _FROM_ANY_THREAD:
                    self._fire(fault)
                elif fault not in self._due:
                    self._due.append(fault)
            if self._due:
                interrupter.run_when_safe(self._fire_due)

    def _times(self, fault: Fault) -> Iterator[float]:
        """All ranks draw the same times and victims, so none needs to ask another."""
        if fault.time is not None:
            yield fault.time
        if fault.rate:
            dice = random.Random(f"{fault.kind} {fault.seed}")
            for at in itertools.accumulate(iter(lambda: dice.expovariate(fault.rate or 1), None)):
                if fault.rank is not None or dice.randrange(self._size) == self._me:
                    yield at

    def _fire_due(self) -> None:
        attempt = self._rank.attempt
        if self._due and self._in_function and attempt and not attempt.stopping:
            self._fire(self._due.pop(0))

    def _fire(self, fault: Fault) -> None:
        rank = self._rank
        self._fired.add(fault.text)
        log.warning("inprocess: injecting %r into %s.", fault.text, rank.rendezvous.me)
        rank.reporter.injected(self._iteration, self._me, fault.text)
        if fault.kind in _FATAL and not fault.duration:
            self._report_unfired("has not fired, and this rank may now be lost")
        if fault.kind == "health":
            rank.health.condemn(HealthCheckError(f"injected by {fault.text}"))
        else:
            faults.inject(fault, self._iteration)

    def _report_unfired(self, verdict: str) -> None:
        for fault in self._waiting():
            if fault.rank is not None:
                log.warning("inprocess: the injected fault %r %s.", fault.text, verdict)
