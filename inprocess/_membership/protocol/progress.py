"""Whether a job that keeps restarting is getting anywhere."""

from collections import Counter
from collections.abc import Mapping

from msgspec.structs import replace

from inprocess._membership.protocol import messages as m
from inprocess._membership.protocol.rules import Rules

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
            failed_at = _failed_at(cause, reports) if score.best is None else ""
            repeats = before.repeats * (failed_at == before.failed_at) + 1 if failed_at else 0
            score = replace(score, failed_at=failed_at, repeats=repeats)
        recycling = _recycling(before.recycling, reports)
        self.next_score = replace(
            score, planned=before.planned + planned, streaks=streaks, recycling=recycling
        )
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


def _failed_at(cause: m.Cause, reports: Mapping[int, m.Report]) -> str:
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
            return f"{last - first} steps after resuming from {position}"
        return f"after step {last}" + (f", having resumed from step {first}" if first else "")
    early = cause.kind == "exception" and not any(report.got_going for report in counted)
    return "before the first step" if early and blamed else ""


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
