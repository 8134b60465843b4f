"""Decides from each rank's record of a failed attempt which batch is skipped. No I/O.

With gradient accumulation, any batch since the last commit may be why a step failed. So they are
left out one at a time, the likeliest first, until the step passes.
"""

import msgspec
from msgspec.structs import replace

BEFORE_ANY = -1


class Skips(msgspec.Struct):
    """One rank's record of the batches that ended attempts."""

    attempt: int = -1
    """The one in which the ranks agreed on this."""
    skipped: list[int] = []
    suspect: int | None = None
    strikes: int = 0
    candidates: list[int] = []
    """While a skip is on trial: the batches that may be to blame, the likeliest first."""
    trial: int = 0
    """The index of the candidate that is skipped."""
    evident: bool = False
    """Whether that one was seen to spoil the numbers, so that it stays if another does so too."""
    news: str = ""
    in_hand: int | None = None
    uncommitted: list[int] = []
    """The batches since the last commit, but for that in hand."""
    commits: int | None = None
    """How many steps were committed when that was handed out."""
    tainted: int | None = None
    """The batch since which the gradients or the parameters have not been finite."""
    culprit: bool = False

    @property
    def is_on_trial(self) -> bool:
        """Whether a failure now would show that the wrong candidate was skipped."""
        held, another = [*self.uncommitted, self.in_hand], self.evident and self.tainted is not None
        got_further = len(held) > len(self.candidates)
        return not another and not got_further and any(batch in held for batch in self.candidates)


def judge(views: list[Skips], limit: int) -> Skips:
    """Bystanders may be a step behind or ahead, so a culprit that lives is believed first.

    A `limit` of 0 says that replays have already shown the data to be at fault.
    """
    last = max(views, key=lambda view: (view.attempt, not view.candidates))
    past = replace(last, news="", in_hand=None, uncommitted=[], tainted=None)
    held = [view for view in views if view.in_hand is not None]
    tainted = min((view.tainted for view in held if view.tainted is not None), default=None)
    if not held or tainted == BEFORE_ANY:
        return past
    witness = max(held, key=lambda view: (view.culprit, view.in_hand))
    witness = replace(witness, tainted=tainted, candidates=past.candidates)
    if witness.is_on_trial and tainted is None:
        return _try_next(past)
    if witness.is_on_trial:
        return _skip(witness, set(past.skipped) - {past.candidates[past.trial]}, limit)
    strikes = past.strikes + 1 if witness.in_hand == past.suspect else 1
    if strikes < limit:
        return Skips(skipped=past.skipped, suspect=witness.in_hand, strikes=strikes)
    return _skip(witness, set(past.skipped), limit)


def _skip(witness: Skips, skipped: set[int], limit: int) -> Skips:
    batches = witness.tainted, witness.in_hand, *reversed(witness.uncommitted)
    candidates = [batch for batch in dict.fromkeys(batches) if batch is not None]
    why = f"ended {limit} attempts in a row" if limit else "fails on any process"
    return Skips(
        skipped=sorted({*skipped, candidates[0]}),
        candidates=candidates if candidates[1:] else [],
        evident=witness.tainted is not None,
        news=f"skipping the batch of step {candidates[0]}, which {why}",
    )


def _try_next(past: Skips) -> Skips:
    """If no one batch is to blame, it goes back to the likeliest, and counts anew."""
    cleared, trial = past.candidates[past.trial], (past.trial + 1) % len(past.candidates)
    batch = past.candidates[trial]
    return Skips(
        skipped=sorted({*past.skipped, batch} - {cleared}),
        candidates=past.candidates if trial else [],
        trial=trial,
        news=f"skipping the batch of step {batch} instead of {cleared}, which did not help",
    )
