"""Runs the wrapped function as `inprocess verify` plans: records it, fails it and stops it."""

import json
import os
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn

import attrs
import msgspec

from inprocess._injection import faults
from inprocess._membership.protocol.rules import Rules
from inprocess._text import fault_plan
from inprocess._torch.steps import StepListener
from inprocess._verification import records
from inprocess._verification.records import Plan
from inprocess._verification.reference import Reference
from inprocess.call import CallWrapper
from inprocess.compose import Step
from inprocess.config import FaultToleranceConfig
from inprocess.health_check import FaultCounter
from inprocess.initialize import RetryController
from inprocess.rank_assignment._layout import Layout
from inprocess.rank_assignment._roster import Chain, RankAssignment, Roster
from inprocess.state import State

if TYPE_CHECKING:
    from inprocess._restart.setup import Setup

Function = Callable[[CallWrapper], Any]

_REAL_JOBS = (
    *("attribution_endpoint", "checkpoint_dir", "checkpoint_iteration_file", "cycle_info_dir"),
    *("inject", "rendezvous_file", "rendezvous_service"),
)
"""The options through which a run would reach the real job's files and services, or add faults."""


class Verifier:
    """Changes what the script gave to `Wrapper`, so that the run follows the plan."""

    def __init__(self, plan: str) -> None:
        self._plan = msgspec.json.decode(plan, type=Plan)

    def amend(self, setup: "Setup") -> "Setup":
        if setup.rules.groups:
            raise ValueError(
                "inprocess verify cannot judge a job with replica_groups, whose results depend on "
                "who takes part in each round. Rehearse it with inprocess run --inject."
            )
        return attrs.evolve(
            setup,
            config=self._config(setup.config),
            hooks=self._hooks(setup.hooks),
            rules=self._rules(setup.rules),
            checkpoint_dir=Path(self._plan.folder, "checkpoints"),
        )

    def around(self, function: Function) -> Function:
        return lambda call: _VerifiedCall(self._plan, call).run(function)

    def _config(self, config: FaultToleranceConfig) -> FaultToleranceConfig:
        changes: dict[str, Any] = dict.fromkeys(_REAL_JOBS)
        return attrs.evolve(config, **changes | {"journal_dir": str(self._plan.journal)})

    def _hooks(self, given: Mapping[str, tuple[Step, ...]]) -> dict[str, tuple[Step, ...]]:
        """The plan's faults count against none of the script's limits."""
        hooks = {
            name: tuple(s for s in steps if not isinstance(s, RetryController | FaultCounter))
            for name, steps in given.items()
        }
        hooks["initialize"] = self._stop_if_unplanned, *hooks["initialize"]
        return hooks

    def _rules(self, rules: Rules) -> Rules:
        layouts = [p for p in rules.chain.policies if isinstance(p, Layout)]  # For `remember`.
        chain = Chain((*layouts, WithOneSpare(rules.chain, self._plan.nproc)))
        return Rules(chain, end_on_same_exception=False, census=True, thresholds=rules.thresholds)

    def _stop_if_unplanned(self, state: State) -> None:
        """The command reads of this restart in the journal, and ends the run."""
        if state.iteration > len(self._plan.faults):
            _await_end()


class _VerifiedCall(StepListener):
    """One call of the function on one rank."""

    breaks_graphs = True

    def __init__(self, plan: Plan, call: CallWrapper) -> None:
        self._plan, self._call = plan, call
        self._rank, self._size = call.state.rank, call.state.active_world_size or 0
        self._reference = Reference(Path(plan.reference), self._rank, self._size, plan.tolerance)
        self._step: int | None = None
        """The one in flight, once the function has called `remember`."""
        self._found: tuple[list[records.Difference], float] = [], 0.0
        self._updates = 0

    def run(self, function: Function) -> Any:
        """Only a call that does not use `remember` returns, so that the script can go on."""
        call, pid = self._call, os.getpid()
        self._tell(records.Entered)
        call._context.steps.listen(self)
        try:
            result = function(call)
        except SystemExit as exit:
            if self._step and not exit.code and os.getpid() == pid:
                self._stop("returned")
            raise
        finally:
            call._context.steps.dismiss(self)
        return self._stop("returned") if self._step else result

    def remembered(self, step: int) -> None:
        self._step, self._updates = step + 1, 0
        self._tell(records.Remembered)

    def updating(self, optimizer: object) -> None:
        self._strike("exception", "kill")

    def updated(self, optimizer: object) -> None:
        self._strike("update")
        self._updates += 1
        if self._updates >= records.IDLE_UPDATES:
            self._stop("idle")

    def committing(self) -> None:
        self._strike("exception", "kill", "update")  # If no optimizer of torch's has stepped.
        leaves = self._call._context.memory.objects().comparable()
        with self._call.disable_hang_protection():
            if self._plan.is_reference:
                self._reference.store(self._step or 0, leaves)
            else:
                self._found = self._reference.compare(self._step or 0, leaves)

    def committed(self) -> None:
        step, (differences, rounding) = self._step or 0, self._found
        self._step, self._updates = step + 1, 0
        self._tell(records.Committed, step=step, differences=differences, rounding=rounding)
        if step >= self._plan.commits:
            self._stop("enough")

    def _strike(self, *kinds: str) -> None:
        attempt, planned = self._call.iteration, self._plan.faults
        if not self._step or attempt >= len(planned):
            return
        fault = planned[attempt]
        if (
            fault.kind in kinds
            and self._step >= fault.step
            and self._rank == fault.victim(self._size)
        ):
            self._tell(records.Fired)
            kind = "kill" if fault.kind == "kill" else "exception"
            faults.inject(fault_plan.Fault(kind, kind), attempt)

    def _stop(self, why: str) -> NoReturn:
        self._tell(records.Stopped, why=why)
        with self._call.disable_hang_protection():
            _await_end()

    def _tell(self, kind: type[records.Event], **fields: Any) -> None:
        event = kind(attempt=self._call.iteration, rank=self._rank, size=self._size, **fields)
        records.append(self._plan, event)


def _await_end() -> NoReturn:
    """Waits for the command to kill this process. Were the command killed, the kernel would."""
    while True:
        time.sleep(1)


@attrs.frozen
class WithOneSpare(RankAssignment):
    """Lets the script's policies place the first `nproc` processes, and then only fills gaps.

    They never see the process that `verify` adds, nor the loss, after which they might drop a
    whole group of ranks.
    """

    keys_are_fixed: ClassVar[bool] = True

    script: Chain
    nproc: int

    def keys(self, state: State) -> tuple[str, ...]:
        if state.initial_rank == self.nproc:
            return ()
        without = attrs.evolve(state, world_size=self.nproc, initial_world_size=self.nproc)
        return (json.dumps(self.script.keys(without)),)

    def __call__(self, roster: Roster) -> Roster:
        if not roster.previous:
            return roster.seat(self._first(roster))
        spares = sorted(set(roster.healthy) - set(roster.previous))
        if len(spares) < len(roster.lost.intersection(roster.previous)):
            raise ValueError("more ranks were lost than there are spares")
        return roster.seat(spares.pop() if who in roster.lost else who for who in roster.previous)

    def _first(self, roster: Roster) -> tuple[int, ...]:
        theirs = [who for who in range(self.nproc) if who not in roster.lost]
        keys = {who: tuple(map(tuple, json.loads(roster.keys[who][0]))) for who in theirs}
        hosts = {who: roster.hosts[who] for who in theirs}
        return self.script.assign(Roster(theirs, hosts=hosts), keys).active
