"""The loop's side of the protocol: what the function's thread says, and what it waits for."""

import contextlib
import functools
import importlib
import logging
import os
import time
from collections.abc import Callable

import attrs

from inprocess import _text
from inprocess._membership.protocol import messages as m
from inprocess._membership.transport.rendezvous import is_dead
from inprocess._membership.transport.session import Session, Snapshot
from inprocess._reporting.reporter import Reporter
from inprocess._reporting.status import StatusFile
from inprocess._restart.attempt import Attempt
from inprocess._torch.stores import StoreHost
from inprocess.exception import InternalError, JobStopped, RestartAbort, RestartError, TimeoutError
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
_log = logging.getLogger("inprocess")


@attrs.define(kw_only=True)
class Membership:
    """This worker's place in the job, from one roster to the next."""

    _me: m.Peer
    _session: Session
    _store_host: StoreHost
    _reporter: Reporter
    _status_file: StatusFile
    _policy_keys: Callable[[State, Keys], Keys]
    """Asks the rank policies what the coordinator must know of this worker."""
    _sickness: Callable[[], Exception | None]
    _disconnect: Callable[[], None]
    _collect: Callable[[], None]
    _keys: Keys = ()

    @property
    def verdict(self) -> m.Verdict | None:
        """How the job has ended for this worker, if it has."""
        return self._session.snapshot.verdict

    def agree(
        self, state: State, last: Attempt | None, probe: Callable[[Callable[[], bool]], object]
    ) -> tuple[m.Plan, m.Start] | None:
        """Waits for the next roster. Returns `None` if it turns out that all had returned."""
        if not self.verdict:
            probe(self._is_first_of_host)
            if self._session.snapshot.applying and (error := self._sickness()):
                raise error
            self._keys = self._policy_keys(state, self._keys)
            if agreed := self._arrive(
                m.Arrive(last.report() if last else m.Report(), self._keys, time.monotonic())
            ):
                return agreed
        self._obey_verdict(last)
        return None

    def all_returned(self, state: State) -> bool:
        """Waits for the end of an attempt in which this worker has done its part."""
        if state.mode is Mode.ACTIVE:
            self._session.say(m.Returned())
        elif not self._session.wait(_ending, _WARM_UP_AFTER):
            # Torch's first optimizer or DDP imports this, which would add seconds to a promotion.
            with contextlib.suppress(Exception):  # The function may never need it.
                importlib.import_module("torch._dynamo")
            self._collect()
        return isinstance(self._session.wait(_ending), m.Release)

    def completed(self) -> None:
        """Tells the launcher. A replacement may have come too late for any attempt."""
        applying = self._session.snapshot.applying
        self._status_file.update(outcome="ended" if applying else "completed")

    def say_why_leaving(self, error: BaseException, last: Attempt | None) -> None:
        if self.verdict:
            return
        if isinstance(error, KeyboardInterrupt | RestartAbort):
            self._session.say(m.Quit(f"raised {_text.exception(error)}"))
            self._session.wait(lambda snapshot: snapshot.verdict, _QUIT_PATIENCE)
        else:
            first = last is None or not last.scope.stopping or isinstance(error, SystemExit)
            loss = m.Loss(f"left after {_text.exception(error)}", primary=first)
            self._session.say(m.Leave(loss, last.report() if last else m.Report()))

    def leave(self, state: State) -> bool:
        """Leaves a job that has not completed. Returns whether this rank speaks for its end."""
        if verdict := self.verdict:
            self.close(state)
        if isinstance(verdict, m.End):
            self._status_file.update(outcome="ended")
        elif isinstance(verdict, m.Out) and verdict.for_good:
            self._status_file.update(outcome="refused")
        return isinstance(verdict, m.End) and self._coordinates()

    def close(self, state: State) -> None:
        """Records the job's end. From here on the others go on without this worker."""
        if isinstance(verdict := self.verdict, m.Release | m.End) and self._coordinates():
            self._reporter.job_ended(state.iteration, verdict)
        self._disconnect()

    def _arrive(self, arrival: m.Arrive) -> tuple[m.Plan, m.Start] | None:
        answered = self._session.snapshot.plan
        self._session.say(arrival)
        while news := self._session.wait(functools.partial(_news, answered)):
            if news.verdict or not (answered := news.plan):
                break
            if news.start:
                if answered.rank != 0:
                    self._store_host.close()
                return answered, news.start
            self._session.say(m.Ready(answered.serial, self._store_host.open()))
        return None

    def _obey_verdict(self, last: Attempt | None) -> None:
        if isinstance(verdict := self.verdict, m.Out):
            kind = TimeoutError if verdict.kind == "isolated" else RankDiscarded
            raise self._sickness() or kind(f"{self._me} {verdict.text}.")
        if isinstance(verdict, m.End):
            if last and verdict.signature and last.report().signature == verdict.signature:
                raise last.error or InternalError(verdict.text)
            if verdict.kind == "stop" and self._coordinates():  # Python prints no SystemExit.
                _log.error("inprocess: the job ends with code 93: %s.", verdict.text.rstrip("."))
            raise _ENDINGS[verdict.kind](f"The job ends: {verdict.text}")

    def _coordinates(self) -> bool:
        return self._session.snapshot.leader == self._me

    def _is_first_of_host(self) -> bool:
        me, snapshot = self._me, self._session.snapshot
        if not snapshot.mates:
            return snapshot.applying or os.environ.get("LOCAL_RANK", "").strip() in ("", "0")
        return all(is_dead(p) for p in snapshot.mates if p.host == me.host and p.rank < me.rank)


def _ending(snapshot: Snapshot) -> m.Message | None:
    return snapshot.verdict or snapshot.stop


def _news(answered: m.Plan | None, snapshot: Snapshot) -> Snapshot | None:
    must_host = snapshot.plan and snapshot.plan is not answered and snapshot.plan.rank == 0
    return snapshot if snapshot.verdict or snapshot.start or must_host else None
