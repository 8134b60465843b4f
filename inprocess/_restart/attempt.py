"""One attempt on one worker: how it is run, and what its end means."""

import os
import time
from collections.abc import Callable
from typing import Any, Literal

import attrs
import msgspec

from inprocess._diagnostics import errors
from inprocess._diagnostics.blame import Evidence, is_secondary
from inprocess._membership.protocol import messages as m
from inprocess._membership.transport.session import Session
from inprocess._os import clock
from inprocess._reporting.reporter import Reporter
from inprocess._restart.entry import Entry
from inprocess._restart.recycling import Recycling
from inprocess._restart.steps import StepTracker
from inprocess._restart.termination import Termination
from inprocess._watchdog.scope import CancelScope
from inprocess.exception import RestartAbort
from inprocess.state import State

_USAGE, _QUIT_PATIENCE = 2, 5.0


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
    _termination: Termination
    _recycling: Recycling
    _remembers: Callable[[], bool]
    _keeps_size: bool
    _soft_timeout: float | None
    _began: float = attrs.Factory(clock.now)
    _result: Any = None
    _exit: SystemExit | None = None
    _failing_exit: SystemExit | None = None
    _reentry: Literal["", "once", "twice"] = ""
    _remembered: bool = False
    _report: m.Report | None = None
    reported_at: float = 0.0
    """The report's durations end here, before the hooks that follow an attempt."""

    @property
    def error(self) -> BaseException | None:
        """The exception that says most about this rank's part in the fault."""
        return self._failing_exit or self._evidence.error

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
                self._note_entry(self._evidence.history(error))
                if not self.scope.stopping:
                    self._session.say(m.Fault())
                return False
            self.cut_short = self._termination.amend(self._exit)
            if self.cut_short and self._state.active_rank is None:  # Nobody waits for a spare.
                raise
        self._note_entry([])
        if self._state.active_rank is not None and not self.scope.stopping:
            self._evidence.returned()
        return not self.scope.stopping

    def end(self, abort: bool) -> bool:
        """Waits until any abort is complete, and returns whether there was one."""
        self.ended, self._remembered = True, self._remembers()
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
                got_going=self._got_going() and not (stop and stop.idle),
                polled=bool(stop and stop.idle),
                reentry=self._reentry,
                remembers=self._remembered,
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
        return attrs.evolve(
            state, fn_exception=self._evidence.error if raised else None, fault_count=faults
        )

    def conclude(self, plan: m.Plan) -> None:
        """Acts on the finding in the next plan, and drops what was kept in case of none."""
        if plan.blamed:
            self._evidence.explain(hung=bool(plan.cause and plan.cause.kind == "hang"))
        held = self._evidence.forget() or self._result is not None or self._exit
        self._result = self._exit = self._failing_exit = None
        if held:
            self._collect()

    def outcome(self) -> Any:
        """What the function returned. If it exited, so does this."""
        if self._exit:
            raise self._exit
        return self._result

    def _note_entry(self, chain: list[BaseException]) -> None:
        if (progress := self.scope.progress).began:
            stepped = bool(progress.got_going)
            self._reentry = self._recycling.ended(chain, stepped, quick=not self._got_going())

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
                if not self._stands_for_exception(exit, chain):
                    raise exit
                self._failing_exit = exit
                return True
            self._exit = exit if exit is error else None
            return True
        return isinstance(error, Exception) or errors.is_checkpoint_error(error) or self.scope.begun

    def _stands_for_exception(self, exit: SystemExit, chain: list[BaseException]) -> bool:
        """Whether an exit with an error code is a fault of the attempt, and not a rank that leaves.

        It is if a handler made it, as Hydra's does. It also is ahead of the first step of a script
        whose rank would be replaced, since the new process would most likely exit there too.
        """
        if self._termination.was_signalled() or not self.scope.progress.began:
            return False
        is_early = not self.scope.progress.got_going
        if self._keeps_size and is_early and exit.code == _USAGE and not self._state.iteration:
            self._session.say(m.Quit(f"exited with code {_USAGE}, as after a wrong argument"))
            self._session.wait(lambda news: news.verdict, _QUIT_PATIENCE)
            return False
        return isinstance(chain[0], Exception) or (self._keeps_size and is_early)
