"""The loop of attempts on one rank, from the rendezvous to completion or departure."""

import contextlib
import functools
import importlib
import os
import time
from typing import Any

import attrs
import msgspec

from inprocess import _text
from inprocess._membership.protocol import messages as m
from inprocess._membership.protocol.member import Member
from inprocess._membership.transport.rendezvous import TooLate
from inprocess._os import addresses
from inprocess._reporting.status import StatusFile
from inprocess._restart.attempt import Attempt, Function, raise_unhealthy
from inprocess._restart.worker import Setup, Worker, log
from inprocess._torch.stores import Server
from inprocess.exception import InternalError, JobStopped, RestartAbort, RestartError, TimeoutError
from inprocess.health_check._leftovers import Leftovers
from inprocess.rank_assignment import RankDiscarded
from inprocess.rank_assignment._chain import Keys
from inprocess.state import Mode, State

_QUIT_PATIENCE = 5.0
_WARM_UP_AFTER = 3.0
_ENDINGS = {
    "abort": RestartAbort,
    "stop": JobStopped,
    "error": RestartError,
    "timeout": TimeoutError,
}


def run(setup: Setup, function: Function) -> Any:
    pid, status_file, stack = os.getpid(), StatusFile(), contextlib.ExitStack()
    status_file.update(calls=status_file.status.calls + 1, outcome="")
    try:
        if not setup.config.inject:
            return _Job(Worker(setup, status_file, stack), function).run()
        from inprocess._injection.injector import Injector

        injector = Injector(setup)
        rank = Worker(injector.with_hooks(setup), status_file, stack)
        stack.enter_context(injector.running(rank))
        return _Job(rank, injector.around(function)).run()
    except TooLate:
        return None  # As a spare would have.
    finally:
        if os.getpid() == pid:  # A child that the function forked may exit through here.
            stack.close()


class _Job:
    def __init__(self, rank: Worker, function: Function) -> None:
        launch = rank.setup.launch
        self._rank, self._function, self._session = rank, function, rank.session
        self._state = State(
            rank=launch.rank,
            world_size=launch.world_size,
            initial_rank=launch.rank,
            initial_world_size=launch.world_size,
        )
        self._attempt: Attempt | None = None
        self._leftovers: Leftovers | None = None
        self._faults = 0
        self._keys: Keys = ()
        if launch.world_size == 1 and not os.environ.get("LOCAL_RANK"):
            rank.environment.set({"LOCAL_RANK": 0})

    def run(self) -> Any:
        pid = os.getpid()
        try:
            attempt = self._run_attempts()
        except BaseException as error:
            if os.getpid() == pid:
                self._depart(error)
            raise
        self._record_end()
        self._rank.disconnect()
        self._rank.run_hooks("completion", self._state)
        if attempt and attempt.exit:
            raise attempt.exit
        return attempt.result if attempt else None

    def _run_attempts(self) -> Attempt | None:
        """Returns the last one. A replacement may have come too late for any."""
        report = m.Report()
        self._screen()
        while start := self._arrive(report):
            began = self._rank.reporter.attempt_began
            on_entry = functools.partial(began, *start, time.monotonic())
            self._close_inquiry(start[0])
            attempt = self._begin(*start)
            if attempt.run(self._function, on_entry) and self._all_returned():
                break
            report = self._recover(attempt)
        self._rank.status_file.update(
            outcome="ended" if self._session.member.applying else "completed"
        )
        if self._attempt and self._leftovers:
            self._attempt.end(aborted=False)
            self._leftovers.report_children()
        return self._attempt

    def _screen(self) -> None:
        """A rank that is sick from the start still arrives: the rendezvous needs them all."""
        try:
            self._run_health_hooks()
        except RestartError as error:
            self._rank.health.condemn(error)

    def _run_health_hooks(self) -> None:
        try:
            self._rank.run_hooks("health_check", self._state)
        except Exception as error:
            raise_unhealthy(error)

    def _check_hardware(self) -> None:
        rank = self._rank
        rank.health.before_attempt(rank.is_first_of_host)
        rank.status_file.update(seen=tuple(sorted(rank.seen)))
        if rank.health.error and self._session.member.applying:
            raise rank.health.error

    def _arrive(self, report: m.Report) -> tuple[m.Plan, m.Start] | None:
        """Returns `None` if it turns out that all had returned."""
        rank, member = self._rank, self._session.member
        if member.verdict:
            self._obey_verdict()
            return None
        self._check_hardware()
        chain = rank.setup.rules.chain
        ask = functools.partial(chain.keys, self._state, self._keys)
        self._keys = rank.call_alone("rank_assignment", ask)
        answered = member.plan
        self._session.say(m.Arrive(report, self._keys))
        while True:
            news = self._session.wait(functools.partial(_news, answered))
            if isinstance(news, m.Start) and member.plan:
                if member.plan.rank != 0:
                    rank.close_server()
                return member.plan, news
            if not isinstance(news, m.Plan):
                self._obey_verdict()
                return None
            answered = news
            rank.close_server()  # Some may have started on the last plan, and left keys in it.
            ports = rank.setup.config.port_range
            rank.server = Server(addresses.listen(rank.rendezvous.me.address, ports))
            self._session.say(m.Ready(news.serial, rank.server.port))

    def _begin(self, plan: m.Plan, start: m.Start) -> Attempt:
        before, active = self._state, plan.rank < plan.active_world_size
        self._state = attrs.evolve(
            before,
            rank=plan.rank,
            world_size=plan.world_size,
            active_rank=plan.rank if active else None,
            active_world_size=plan.active_world_size,
            iteration=plan.attempt,
            mode=Mode.ACTIVE if active else Mode.INACTIVE,
            fault_count=self._faults,
            planned_restarts=plan.score.planned,
            speaks=plan.rank == 0,
            speaker_was_lost=plan.speaker_was_lost,
        )
        if self._attempt:
            self._rank.torch.reenter(before, self._state)
        self._leftovers = Leftovers(self._rank.setup.config, self._rank.cache.kept_bytes)
        self._attempt = Attempt(self._rank, self._state, plan, start)
        return self._attempt

    def _close_inquiry(self, plan: m.Plan) -> None:
        """Acts on the coordinator's finding, and lets go of the last attempt's exception."""
        if self._attempt is None:
            return
        if plan.blamed:
            self._faults += 1
            self._attempt.evidence.explain(hung=bool(plan.cause and plan.cause.kind == "hang"))
        self._state = attrs.evolve(self._state, fn_exception=None)
        self._attempt.let_go()

    def _all_returned(self) -> bool:
        if self._state.mode is Mode.ACTIVE:
            self._session.say(m.Returned())
        elif not self._session.wait(_ending, _WARM_UP_AFTER):
            # Torch's first optimizer or DDP imports this, which would add seconds to a promotion.
            with contextlib.suppress(Exception):  # The function may never need it.
                importlib.import_module("torch._dynamo")
            self._rank.collector.collect()
        return isinstance(self._session.wait(_ending), m.Release)

    def _recover(self, attempt: Attempt) -> m.Report:
        attempt.end(aborted=True)
        member, report = self._session.member, self._report(attempt)
        if member.verdict:
            return report
        # The coordinator's finding comes with the next roster; this much is sure already.
        sure = not (member.stop and member.stop.loss)
        raised = sure and report.kind == "raised"
        hung = sure and report.stalled and report.suspect == "idle"
        if raised:
            attempt.evidence.explain()
        self._state = attrs.evolve(
            self._state,
            fn_exception=attempt.evidence.error if raised else None,
            fault_count=self._faults + (raised or hung),
        )
        self._rank.run_hooks("finalize", self._state)
        if self._leftovers:
            self._leftovers.await_gpu_memory()
            self._leftovers.report_children()
        self._run_health_hooks()
        return report

    def _report(self, attempt: Attempt) -> m.Report:
        unwinding = time.monotonic() - (attempt.stopped_at or time.monotonic())
        trace = attempt.evidence.trace() if self._rank.reporter.journal.enabled else ""
        return msgspec.structs.replace(attempt.report(), trace=trace, unwinding=unwinding)

    def _record_end(self) -> None:
        verdict = self._session.member.verdict
        if isinstance(verdict, m.Release | m.End) and self._rank.coordinates:
            self._rank.reporter.job_ended(self._state.iteration, verdict)

    def _obey_verdict(self) -> None:
        verdict = self._session.member.verdict
        if isinstance(verdict, m.Out):
            if self._rank.health.error:
                raise self._rank.health.error
            error = TimeoutError if verdict.kind == "isolated" else RankDiscarded
            raise error(f"{self._rank.rendezvous.me} {verdict.text}.")
        if isinstance(verdict, m.End):
            attempt = self._attempt
            if attempt and verdict.signature and attempt.report().signature == verdict.signature:
                raise attempt.evidence.error or InternalError(verdict.text)
            if verdict.kind == "stop" and self._rank.coordinates:  # Python prints no SystemExit.
                log.error("inprocess: the job ends with code 93: %s.", verdict.text.rstrip("."))
            raise _ENDINGS[verdict.kind](f"The job ends: {verdict.text}")

    def _depart(self, error: BaseException) -> None:
        rank, attempt = self._rank, self._attempt
        self._say_farewell(error)
        if attempt:
            attempt.end(aborted=True)
        if verdict := self._session.member.verdict:
            self._record_end()
            rank.disconnect()
        if isinstance(verdict, m.End):
            rank.status_file.update(outcome="ended")
        elif isinstance(verdict, m.Out) and verdict.for_good:
            rank.status_file.update(outcome="refused")
        try:
            speaks = isinstance(verdict, m.End) and self._rank.coordinates
            state = attrs.evolve(self._state, mode=Mode.TERMINATED, speaks=speaks)
            rank.run_hooks("terminate", state)
        except Exception:
            log.exception("inprocess: a terminate hook failed on %s.", rank.rendezvous.me)

    def _say_farewell(self, error: BaseException) -> None:
        attempt, session = self._attempt, self._session
        if session.member.verdict:
            return
        if isinstance(error, KeyboardInterrupt | RestartAbort):
            session.say(m.Quit(f"raised {_text.exception(error)}"))
            session.wait(lambda member: member.verdict, _QUIT_PATIENCE)
        else:
            first = attempt is None or not attempt.scope.stopping or isinstance(error, SystemExit)
            loss = m.Loss(f"left after {_text.exception(error)}", primary=first)
            session.say(m.Leave(loss, self._report(attempt) if attempt else m.Report()))


def _ending(member: Member) -> m.Message | None:
    return member.verdict or member.stop


def _news(answered: m.Plan | None, member: Member) -> m.Message | None:
    if member.verdict or member.start:
        return member.verdict or member.start
    must_host = member.plan and member.plan is not answered and member.plan.rank == 0
    return member.plan if must_host else None
