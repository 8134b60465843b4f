"""Decides from every rank's report why an attempt ended, and whether the job gets anywhere."""

import math
import statistics
from collections import Counter
from collections.abc import Mapping, Set
from typing import Literal

from msgspec.structs import replace

from inprocess._membership.protocol import messages as m
from inprocess._membership.protocol.reasons import Loss
from inprocess._membership.protocol.rules import Rules

MOST_CULPRITS = 16

Kind = Literal["exception", "hang", "loss", "planned"]


class FaultAnalysis:
    """The evidence on one attempt."""

    def __init__(self) -> None:
        self.reports: dict[int, m.Report] = {}
        self.losses: dict[int, Loss] = {}
        self.first: int | None = None
        """The rank whose fault was heard of first."""
        self.failing = False
        """Some rank has said that it is sure to raise."""
        self.cut_short = ""
        """Which rank a signal has made exit."""
        self.unnoticed = 0.0
        """For how long a lost rank had been silent."""
        self.left_at: dict[int, float] = {}
        """When each rank had left the attempt, by the coordinator's clock."""
        self.stopped_at = math.inf
        """When the first had stopped it. `conclude` finds that."""

    def add_report(self, rank: int, report: m.Report) -> None:
        """A fresh process reports for the one before it, in case that told another coordinator."""
        others = (other for other in self.reports if other != rank)
        if not report.who or m.slot(rank) not in map(m.slot, others):
            self.reports[rank] = report

    def conclude(self, attempt: int, peers: Mapping[int, m.Peer]) -> tuple[m.Cause, set[int]]:
        """Returns the cause and all its culprits."""
        self.reports = {
            rank: report for rank, report in self.reports.items() if report.attempt == attempt
        }
        kind, culprits = self._weigh()
        if kind == "planned":
            return m.Cause(attempt, kind, (), self._planned(), "", *self._outage()), set()
        culprits.sort(key=lambda rank: (rank != self.first, rank))
        if not culprits:
            hung = kind == "hang"
            text = "all ranks were waiting in collectives" if hung else "a connection was lost"
            if self.reports and all(r.who and r.kind == "none" for r in self.reports.values()):
                text = "every process was lost"
        else:
            deed = self._deed(kind, culprits[0])
            likewise = f", as did {m.named(culprits[1:])}" if culprits[1:] else ""
            who = self.reports.get(culprits[0], m.Report()).who or peers[culprits[0]]
            text = f"{who} {deed.removesuffix('.') if likewise else deed}{likewise}"
        if others := [rank for rank in self.losses if kind != "loss" or rank not in culprits]:
            more = f", and {m.named(others[1:])} went too" if others[1:] else ""
            text += f"; {peers[others[0]]} {self.losses[others[0]].text}{more}"
        named = tuple(sorted(map(m.slot, culprits))[:MOST_CULPRITS])
        return m.Cause(attempt, kind, named, text, self._places(), *self._outage()), set(culprits)

    def add_to(self, census: m.Census, culprits: Set[int], peers: Mapping[int, m.Peer]) -> m.Census:
        reports = self.reports.values()
        ordered = sorted(culprits, key=lambda rank: (rank != self.first, rank))
        traces = (self.reports[rank].trace for rank in ordered if rank in self.reports)
        return replace(
            census,
            culprits={m.slot(rank): peers[rank].host for rank in ordered},
            trace=next(filter(None, traces), ""),
            step=max((report.step for report in reports if report.step is not None), default=None),
        )

    def _outage(self) -> tuple[float, float, bool]:
        """The last fields of a `Cause`. The median passes over a rank that seldom pings."""
        reports = self.reports.values()
        left = [
            (self.left_at[r], report) for r, report in self.reports.items() if r in self.left_at
        ]
        self.stopped_at = min((at - report.unwinding for at, report in left), default=math.inf)
        progressed = [at - r.unwinding - r.idle for at, r in left if r.idle is not None]
        idle = self.stopped_at - statistics.median_high(progressed) if progressed else 0.0
        # A report that was slow to arrive shifts the times above, but not a rank's own measure.
        idle = max(idle, min((r.idle for r in reports if r.idle is not None), default=0.0))
        noticing = max(idle, self.unnoticed, *(report.unnoticed for report in reports))
        aborting = max((at - self.stopped_at for at, _ in left), default=0.0)
        return noticing, aborting, any(report.has_optimizer for report in reports)

    def _places(self) -> str:
        """After a timeout: "7 ranks in all_reduce at train.py:88; rank 3 in read at data.py:41"."""
        if not any(report.stalled for report in self.reports.values()):
            return ""
        groups: dict[str, list[int]] = {}
        for rank, report in sorted(self.reports.items()):
            if report.place:
                groups.setdefault(report.place, []).append(rank)
        parts = [
            f"{m.named(ranks) if len(ranks) < 3 else f'{len(ranks)} ranks'} in {place}"
            for place, ranks in sorted(groups.items(), key=lambda group: -len(group[1]))
        ]
        if len(parts) > 8:  # The commonest and the rarest say most.
            parts[4:-4] = [f"others in {len(parts) - 8} more places"]
        return "; ".join(parts)

    def _weigh(self) -> tuple[Kind, list[int]]:
        """From the surest cause to the likeliest mere effect."""
        if lost := [rank for rank, loss in self.losses.items() if loss.primary]:
            return "loss", lost
        if self._planned():
            return "planned", []
        if raised := self._of_kind("raised"):
            return "exception", raised
        stalled = any(r.stalled or r.kind == "timed out" for r in self.reports.values())
        if stalled and (suspects := self._suspects("idle")):
            return "hang", suspects
        if late := self._of_kind("late"):
            return "exception", late
        if stalled and (suspects := self._suspects("busy") or self._suspects("returned")):
            return "hang", suspects
        if self.losses:
            return "loss", list(self.losses)
        waiters = self._of_kind("broken") + self._of_kind("timed out")
        # A stalled rank's abort breaks the others' waits, and their word may be read before its.
        if self.first in waiters and not any(r.stalled for r in self.reports.values()):
            return "exception", [self.first]
        return "hang" if stalled else "loss", []

    def _planned(self) -> str:
        return next((report.planned for report in self.reports.values() if report.planned), "")

    def _of_kind(self, kind: str) -> list[int]:
        return [rank for rank, report in self.reports.items() if report.kind == kind]

    def _suspects(self, how: str) -> list[int]:
        return [rank for rank, report in self.reports.items() if report.suspect == how]

    def _deed(self, kind: Kind, rank: int) -> str:
        if kind == "loss":
            return self.losses[rank].text
        report = self.reports[rank]
        if kind == "exception":
            return f"raised {report.text}"
        hung = f"hung, under {report.limit}" if report.limit else "hung"
        hung = "polled, and no rank did any work" if report.polled else hung
        deeds = {"idle": hung, "returned": "returned while others were waiting for it"}
        return deeds.get(report.suspect, "kept the others waiting")


SAME_EXCEPTION_LIMIT, _MOST_STREAKS = 3, 16
_EARLY_HANG = "early hang"
"""The signature of an attempt that hung before any rank had got going."""


class ProgressTracker:
    """Ends a job whose attempts gain nothing, or keep failing in the same way."""

    def __init__(self, rules: Rules, score: m.Score) -> None:
        self.score = self.next_score = score
        self._rules = rules

    def judge(self, cause: m.Cause, reports: Mapping[int, m.Report], lost: bool) -> m.End | None:
        """Word of progress, where there is any, settles it. Nothing counts until `accept`."""
        searching = cause.kind != "loss" and any(report.searching for report in reports.values())
        rules, planned = self._rules, cause.kind in ("planned", "numerics") or searching
        before = next((report.score for report in reports.values()), self.score)
        reentry = any(report.reentry for report in reports.values())
        score = _score(before, reports, lost or planned or reentry, rules)
        streaks = before.streaks if score.best == before.best or score.without_progress else {}
        if not searching and cause.kind != "numerics":  # Those have bounds of their own.
            counts = Counter({key: streaks.get(key, 0) + 1 for key in _signatures(cause, reports)})
            streaks = (streaks if reentry else {}) | dict(counts.most_common(_MOST_STREAKS))
        if not planned and not reentry:
            failed_at = _failed_at(cause, reports) if score.best is None else None
            repeats = before.repeats * (failed_at == before.failed_at) + 1 if failed_at else 0
            score = replace(score, failed_at=failed_at, repeats=repeats)
        recycling = _recycling(before.recycling, reports)
        restarts = before.restarts | {cause.kind: before.restarts.get(cause.kind, 0) + 1}
        score = replace(score, restarts=restarts, streaks=streaks, recycling=recycling)
        self.next_score = replace(score, planned=before.planned + planned)
        if cause.attempt + 1 - self.next_score.planned >= rules.most_attempts:
            text = f"all {rules.most_attempts} attempts of max_iterations are used up"
            return m.End("abort", f"{text}; in the last, {cause.text}")
        return self._end(cause, any(report.step is not None for report in reports.values()))

    def accept(self) -> None:
        self.score = self.next_score

    def _end(self, cause: m.Cause, has_steps: bool) -> m.End | None:
        score, most = self.next_score, self._rules.most_without_progress
        if 0 < most <= score.without_progress:
            count = score.without_progress
            text = f"{count} attempts in a row made no progress past step {score.best}"
            return m.End("stop", f"{text}; in the last, {cause.text}")
        bugs = [key for key, count in score.streaks.items() if count >= SAME_EXCEPTION_LIMIT]
        if bugs and self._rules.end_on_same_exception and not (most and has_steps):
            how = "hung at their start" if bugs[0] == _EARLY_HANG else "ended in the same way"
            text = f"{SAME_EXCEPTION_LIMIT} attempts in a row {how}"
            return m.End("abort", f"{text}: {cause.text}", signature=bugs[0])
        if most and score.repeats >= max(most, 2):
            text = f"{score.repeats} attempts in a row failed {score.failed_at}"
            return m.End("stop", f"{text}; in the last, {cause.text}")
        return None


def _recycling(before: int, reports: Mapping[int, m.Report]) -> int:
    """Each attempt that one process spoils uses up the fresh ones, so a second round takes all."""
    if failures := {report.reentry for report in reports.values()} - {""}:
        return 2 if before else int("twice" in failures)
    return 0 if any(report.got_going for report in reports.values()) else before


def _failed_at(cause: m.Cause, reports: Mapping[int, m.Report]) -> m.FailedAt | None:
    """Where a script that reports no steps failed. A checkpoint that it read shows in that.

    It may resume from files that we cannot see, so a change in either number counts as progress.
    """
    counted = [report for report in reports.values() if report.counted]
    blamed = [r for rank, r in reports.items() if r.counted and m.slot(rank) in cause.culprits]
    if steps := [report.step for report in counted if report.step is not None]:
        last = min((r.step for r in blamed if r.step is not None), default=max(steps))
        first = max(report.first_step or 0 for report in counted)
        # A script that repeats its last epoch saves newer weights each time, at the same place.
        if position := max(report.position for report in counted):
            return m.FailedAt(last - first, position=position)
        return m.FailedAt(last, first)
    early = cause.kind == "exception" and not any(report.got_going for report in counted)
    return m.FailedAt() if early and blamed else None


def _score(
    before: m.Score, reports: Mapping[int, m.Report], excused: bool, rules: Rules
) -> m.Score:
    """An `excused` attempt is not held against the job, nor one with no word of its progress."""
    if not rules.steps_from_file:
        reports = {rank: report for rank, report in reports.items() if not report.counted}
    step = max((r.step for r in reports.values() if r.step is not None), default=None)
    firsts = [report.first_step for report in reports.values() if report.first_step is not None]
    base = min(firsts, default=step) if before.best is None else before.best
    if base is None or (step is None and rules.steps_from_file):
        return before
    best = base if step is None else max(base, step)
    gained = best - base >= rules.least_gain
    barren = 0 if gained else before.without_progress + (not excused)
    return replace(before, best=best, without_progress=barren)


def _signatures(cause: m.Cause, reports: Mapping[int, m.Report]) -> list[str]:
    def raised(rank: int, report: m.Report) -> bool:
        return m.slot(rank) in cause.culprits or report.kind in ("raised", "late")

    signatures = [
        report.signature
        for rank, report in reports.items()
        if (report.kind == "timed out" and cause.kind != "loss")
        or (cause.kind == "exception" and raised(rank, report) and not report.reentry)
    ]
    early = cause.kind == "hang" and not any(report.got_going for report in reports.values())
    return signatures + [_EARLY_HANG] * early
