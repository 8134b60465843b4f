"""Whether a job that keeps restarting is getting anywhere."""

from collections.abc import Mapping

from msgspec.structs import replace

from inprocess._membership.protocol import messages as m
from inprocess._membership.protocol.rules import Rules

SAME_EXCEPTION_LIMIT = 3
_EARLY_HANG = "early hang"
"""The signature of an attempt that hung before any rank had got going."""


class ProgressTracker:
    """Ends a job whose attempts gain nothing, or keep failing in the same way."""

    def __init__(self, rules: Rules, score: m.Score) -> None:
        self.score = self.next_score = score
        self._rules = rules
        self._streaks: Mapping[str, int] = {}
        """How many attempts in a row each exception has ended."""
        self._next_streaks = self._streaks

    def judge(self, cause: m.Cause, reports: Mapping[int, m.Report], lost: bool) -> m.End | None:
        """Word of progress, where there is any, settles it. Nothing counts until `accept`."""
        searching = cause.kind != "loss" and any(report.searching for report in reports.values())
        rules, planned = self._rules, cause.kind in ("planned", "numerics") or searching
        before = next((report.score for report in reports.values()), self.score)
        score = _score(before, reports, lost or planned, rules)
        self.next_score = score = replace(score, planned=before.planned + planned)
        streaks = {} if score.best != before.best and not score.without_progress else self._streaks
        self._next_streaks = {key: streaks.get(key, 0) + 1 for key in _signatures(cause, reports)}
        if searching or cause.kind == "numerics":  # These experiments have bounds of their own.
            self._next_streaks = dict(streaks)
        if 0 < rules.most_without_progress <= score.without_progress:
            count = score.without_progress
            text = f"{count} attempts in a row made no progress past step {score.best}"
            return m.End("stop", f"{text}; in the last, {cause.text}")
        tracked = rules.most_without_progress and any(r.step is not None for r in reports.values())
        bugs = [key for key, count in self._next_streaks.items() if count >= SAME_EXCEPTION_LIMIT]
        if bugs and rules.end_on_same_exception and not tracked:
            how = "hung at their start" if bugs[0] == _EARLY_HANG else "ended in the same way"
            text = f"{SAME_EXCEPTION_LIMIT} attempts in a row {how}"
            return m.End("abort", f"{text}: {cause.text}", signature=bugs[0])
        return None

    def accept(self) -> None:
        self.score, self._streaks = self.next_score, self._next_streaks


def _score(
    before: m.Score, reports: Mapping[int, m.Report], extended: bool, rules: Rules
) -> m.Score:
    """An `excused` attempt is not held against the job, nor one with no word of its progress."""
    step = max((r.step for r in reports.values() if r.step is not None), default=None)
    firsts = [report.first_step for report in reports.values() if report.first_step is not None]
    base = min(firsts, default=step) if before.best is None else before.best
    if base is None or (step is None and rules.steps_from_file):
        return before
    best = base if step is None else max(base, step)
    gained = best - base >= rules.least_gain
    return m.Score(best, 0 if gained else before.without_progress + (not extended))


def _signatures(cause: m.Cause, reports: Mapping[int, m.Report]) -> list[str]:
    def raised(rank: int, report: m.Report) -> bool:
        return m.slot(rank) in cause.culprits or report.kind in ("raised", "late")

    signatures = [
        report.signature
        for rank, report in reports.items()
        if (report.kind == "timed out" and cause.kind != "loss")
        or (cause.kind == "exception" and raised(rank, report))
    ]
    early = cause.kind == "hang" and not any(report.got_going for report in reports.values())
    return signatures + [_EARLY_HANG] * early
