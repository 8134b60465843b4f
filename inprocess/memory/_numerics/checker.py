"""Keeps a bad step from being applied, and finds the ranks on which it arose."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from inprocess._membership.protocol import messages as m
from inprocess._membership.protocol.attempts.ladder import MOST_SUSPECTS
from inprocess._torch import optimizers
from inprocess.config import FaultToleranceConfig
from inprocess.exception import RestartAbort
from inprocess.memory._capture.cache import SnapshotCache
from inprocess.memory._capture.objects import Objects
from inprocess.memory._numerics import gradients
from inprocess.memory._numerics.gradients import (
    GradientHooks,
    gradients_are_finite,
    hold_nan,
    parameters,
)
from inprocess.memory._numerics.replays import Replays
from inprocess.memory._replication.peers import Peers
from inprocess.memory._replication.survey import Survey

_NOT_FINITE = "had gradients that were not finite"
_MOST_TOTALS = 1 << 14


class _Answer(NamedTuple):
    """What one rank knows of a step."""

    process: int
    arose: str
    """What went wrong before the reduction."""
    problem: str
    may_skip: bool
    spoiled: bool


class StepChecker:
    """Checks the steps of one attempt.

    The gradients that an optimizer is about to apply decide whether a step is bad. The sums of this
    rank's own are read only then, to tell where it arose. The ranks vote before a step's first
    update and, if the step has a copy to go back to, again before its commit.
    """

    def __init__(
        self,
        objects: Objects,
        peers: Peers,
        replays: Replays,
        has_copies: Callable[[], bool],
        check_attempt: Callable[[], None],
        settle: Callable[[], None],
    ) -> None:
        """`check_attempt` raises if the attempt is ending. `settle` completes its copies."""
        self._objects, self._peers, self._replays = objects, peers, replays
        self._has_copies, self._check_attempt, self._settle = has_copies, check_attempt, settle
        self._sees_updates = any(map(optimizers.takes_hooks, objects.optimizers.values()))
        self._totals: list[Tensor] = []
        self._problem, self._voted = "", False
        self._hooks = GradientHooks(self._see)

    def start(self) -> None:
        self._hooks.watch(parameters(self._objects))
        for module in self._objects.modules.values():
            self._hooks.watch_unsharded(module)

    def close(self) -> None:
        self._hooks.remove()

    def reject(self, reason: str) -> None:
        self._condemn(f"was rejected ({reason})")

    def before_update(self, optimizer: Any, step: int) -> None:
        scaled = getattr(optimizer, "found_inf", None) is not None  # A fused one skips by itself.
        if not scaled and not gradients_are_finite(optimizers.parameters(optimizer)):
            self._condemn(_NOT_FINITE)
        if not self._voted:
            self._vote(step, is_last=not self._has_copies())

    def before_commit(self, step: int) -> None:
        """An optimizer that made no update, as after a scaler's overflow, has applied nothing."""
        if not self._sees_updates and not self._all_are_finite():
            self._condemn(_NOT_FINITE)
        if not self._voted:
            self._vote(step, is_last=not self._has_copies())
        if self._has_copies():
            self._vote(step, is_last=True)
        self._totals, self._voted = [], False

    def _see(self, gradient: Tensor) -> None:
        if not self._problem or not self._voted:  # After a bad update, every rank's are bad.
            self._totals.append(gradients.total(gradient))
        if len(self._totals) > _MOST_TOTALS:
            self._totals = gradients.merged(self._totals)

    def _all_are_finite(self) -> bool:
        return gradients.are_finite(self._totals) and gradients_are_finite(
            parameters(self._objects)
        )

    def _condemn(self, problem: str) -> None:
        self._check_attempt()  # An aborted collective leaves garbage.
        if self._voted and not self._has_copies():
            raise RestartAbort(
                f"A step {problem} after its update had begun, which cannot be undone. Call "
                "reject() before optimizer.step(), or pass snapshot=True to remember()."
            )
        self._problem = self._problem or problem

    def _vote(self, step: int, is_last: bool) -> None:
        is_first, self._voted = not self._voted, True
        if self._peers.any(bool(self._problem)) or (is_last and self._replays.is_replaying(step)):
            self._settle()
            answers = self._peers.gather(self._answer(is_first), _Answer)
            self._replays.conclude(_check(step, answers))

    def _answer(self, is_first: bool) -> _Answer:
        """The step's first vote precedes its updates, unless those are made by hand."""
        arose = "" if gradients.are_finite(self._totals) else _NOT_FINITE
        if self._problem not in ("", _NOT_FINITE):
            arose = self._problem
        spoiled = is_first and self._sees_updates and hold_nan(parameters(self._objects))
        self._check_attempt()
        return _Answer(self._replays.process, arose, self._problem, self._replays.may_skip, spoiled)


def _check(step: int, answers: list[_Answer]) -> m.Check:
    """If it arose on no rank, it did in the reduction or after, and all that have it are named."""
    problems = {rank: answer.problem for rank, answer in enumerate(answers) if answer.problem}
    if not problems:
        return m.Check(step)
    found = {rank: answer.arose for rank, answer in enumerate(answers) if answer.arose} or problems
    ranks = {rank: answers[rank].process for rank in list(found)[:MOST_SUSPECTS]}
    may_skip, spoiled = all(a.may_skip for a in answers), any(a.spoiled for a in answers)
    more = len(found) - len(ranks)
    return m.Check(step, "bad", ranks, more, found[min(found)], may_skip, spoiled)


class DriftChecker:
    """Acts on one attempt's comparisons of replicas. The restore that follows is the repair."""

    def __init__(
        self, config: FaultToleranceConfig, peers: Peers, cache: SnapshotCache, replays: Replays
    ) -> None:
        self._interval, self._patience = config.replica_check_interval, config.max_failed_probes
        self._peers, self._cache, self._replays = peers, cache, replays
        self._agreed = -1
        """The last step at which the replicas were alike."""

    def is_due(self, step: int, checkpoint: bool) -> bool:
        """A checkpoint is checked too, so that it is a state on which all agreed."""
        return self._interval is not None and (checkpoint or step % self._interval == 0)

    def is_drift(self, step: int, survey: Survey) -> bool:
        """Ranks that were never replicas differ by the end of the first step.

        A replay outvotes even with no interval: a bad weight would follow its rank, as data does.
        """
        outvotes = self._replays.is_replaying(step) and bool(survey.outvoted)
        return (self._interval is not None or outvotes) and step > 1 and not survey.alike

    def agreed(self, step: int, after_training: bool) -> None:
        self._agreed = step
        if after_training:
            self._replays.outvoted = 0

    def drop(self, step: int, survey: Survey) -> None:
        """Ends the attempt. All ranks call it, with no copy under way."""
        cache, replays, outvoted = self._cache, self._replays, survey.outvoted
        cache.forget_sums()
        if outvoted:
            cache.drop_weights(lambda held, share: share in outvoted.get(held.rank, ()))
        else:
            cache.drop_weights(lambda held, share: held.generation.step > self._agreed)
            cache.dropped = f"the replicas differed at step {step}, with no majority"
        replays.compared(step, self._peers.rank in outvoted)  # After the gather, any rank may stop.
        answers = self._peers.gather((replays.process, replays.outvoted), tuple[int, int])
        repeated = [rank for rank in outvoted if answers[rank][1] >= self._patience]
        named = repeated or list(outvoted)
        ranks = {rank: answers[rank][0] for rank in named[:MOST_SUSPECTS]}
        kind: m.CheckKind = "repeated drift" if repeated else "drift"
        replays.conclude(m.Check(step, kind, ranks, len(named) - len(ranks)))
