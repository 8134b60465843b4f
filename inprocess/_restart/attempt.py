"""One attempt on one worker: how it is run, and what its end means."""

import os
import time
from collections.abc import Callable
from typing import Any

import attrs
import msgspec

from inprocess._diagnostics import errors
from inprocess._diagnostics.blame import Evidence, is_secondary
from inprocess._membership.protocol import messages as m
from inprocess._membership.transport.session import Session
from inprocess._os import clock
from inprocess._reporting.reporter import Reporter
from inprocess._restart.entry import Entry
from inprocess._restart.steps import StepTracker
from inprocess._watchdog.scope import CancelScope
from inprocess.exception import RestartAbort
from inprocess.state import State


@attrs.define(kw_only=True)
class Attempt:
    """Runs the entry and the function, and tells a fault from a reason to leave the job."""

    scope: CancelScope
    ended: bool = False
    cut_short: str = ""
    """How the function exited, if a signal was the cause."""
    _state: State
    _score: m.Score
    _entry: Entry
    _evidence: Evidence
    _session: Session
    _reporter: Reporter
    _detach: Callable[[], None]
    """Takes the attempt from the protocol's observer, and ends its timeout extensions."""
    _collect: Callable[[], None]
    _steps: StepTracker
    _add_replays: Callable[[m.Report], m.Report]
    _amend_exit: Callable[[SystemExit], str]
    _soft_timeout: float | None
    _began: float = attrs.Factory(clock.now)
    _result: Any = None
    _exit: SystemExit | None = None
    _report: m.Report | None = None
    reported_at: float = 0.0
    """The report's durations end here, before the hooks that follow an attempt."""

    @property
    def error(self) -> BaseException | None:
        """The exception that says most about this rank's part in the fault."""
        return self._evidence.error

    def run(self) -> bool:
        """Returns whether this rank did its part. What it raises, the rank must leave for."""
        pid = os.getpid()
        try:
            self._result = self._entry.run()
        except BaseException as error:
            if os.getpid() != pid or not self._can_restart_after(error):
                raise
            if not self._exit:
                self._evidence.caught(error, self.scope)
                if not self.scope.stopping:
                    self._session.say(m.Fault())
                return False
            self.cut_short = self._amend_exit(self._exit)
            if self.cut_short and self._state.active_rank is None:  # Nobody waits for a spare.
                raise
        if self._state.active_rank is not None and not self.scope.stopping:
            self._evidence.returned()
        return not self.scope.stopping

    def end(self, abort: bool) -> bool:
        """Waits until any abort is complete, and returns whether there was one."""
        self.ended = True
        if abort:
            self.scope.stop()
        self.scope.close()
        self._detach()
        self._evidence.release_frames()
        self._reporter.attempt_ended(self._evidence.seconds_since_stop())
        return self.scope.stopping

    def report(self) -> m.Report:
        """How the attempt went on this rank, for the coordinator."""
        if not self._report:
            self.reported_at = time.monotonic()
            progress, stop = self.scope.progress, self._session.snapshot.stop
            first_step, step = self._reporter.steps(*progress.steps())
            self._report = msgspec.structs.replace(
                self._add_replays(self._steps.add_to(self._evidence.report(self.scope), progress)),
                first_step=first_step,
                step=step,
                got_going=self._got_going(),
                score=self._score,
                planned=stop.planned if stop else "",
                trace=self._evidence.trace() if self._reporter.keeps_journal else "",
            )
        return self._report

    def own_fault(self, state: State) -> State:
        """`state` for the hooks, with what is sure before the coordinator's finding comes."""
        report, stop = self.report(), self._session.snapshot.stop
        sure = not (stop and stop.loss)
        raised = sure and report.kind == "raised"
        hung = sure and report.stalled and report.suspect == "idle"
        if raised:
            self._evidence.explain()
        faults = state.fault_count + (raised or hung)
        return attrs.evolve(state, fn_exception=self.error if raised else None, fault_count=faults)

    def conclude(self, plan: m.Plan) -> None:
        """Acts on the finding in the next plan, and drops what was kept in case of none."""
        if plan.blamed:
            self._evidence.explain(hung=bool(plan.cause and plan.cause.kind == "hang"))
        held = self._evidence.forget() or self._result is not None or self._exit
        self._result = self._exit = None
        if held:
            self._collect()

    def outcome(self) -> Any:
        """What the function returned. If it exited, so does this."""
        if self._exit:
            raise self._exit
        return self._result

    def _got_going(self) -> bool:
        progress = self.scope.progress
        lasted = clock.now() - self._evidence.seconds_since_stop() - self._began
        going = progress.pings or progress.updates or lasted > 2 * (self._soft_timeout or 0)
        return self._state.active_rank is not None and bool(going)

    def _can_restart_after(self, error: BaseException) -> bool:
        chain = self._evidence.history(error)
        for link in chain:
            if isinstance(link, KeyboardInterrupt | RestartAbort):
                raise link
        if self._entry.unhealthy:
            return False
        if is_secondary(chain[0]):
            return True
        # A `finally` block that failed on the broken group does not undo an exit.
        if exit := next((link for link in chain if isinstance(link, SystemExit)), None):
            if exit.code not in (0, None):
                raise exit
            self._exit = exit if exit is error else None
            return True
        return isinstance(error, Exception) or errors.is_checkpoint_error(error) or self.scope.begun
