"""Decides by experiment why a step was bad: chance, a process's hardware, or the data.

The step is replayed as it was, and then with each suspect's rank given to another process. The
ladder's state is a `Replay`, which goes out with each plan and comes back in each report. So any
coordinator can take it up, and deciding twice from the same reports gives the same result.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from inprocess import _text
from inprocess._membership.protocol import messages as m
from inprocess._membership.protocol.reasons import Loss

MOST_SUSPECTS = 8
"""A failure that arises on more ranks than this is taken for no one process's fault."""
MOST_REPLAYS, MOST_ROLLBACKS = 32, 3
"""How often a job may fail without getting further: at all, and with replicas that disagree."""


class Decision(NamedTuple):
    """What follows from an attempt. Without a `text`, something other than a check ended it."""

    replay: m.Replay = m.Replay()
    text: str = ""
    culprits: tuple[int, ...] = ()
    verdict: m.DiagnosisKind | None = None
    ends_job: bool = False

    @property
    def evicted(self) -> tuple[int, ...]:
        return self.culprits if self.verdict == "hardware" else ()

    @property
    def diagnosis(self) -> m.Diagnosis | None:
        ranks = tuple(map(m.slot, self.culprits))
        return self.verdict and m.Diagnosis(self.verdict, self.replay.step, ranks, self.text)

    def amend(self, cause: m.Cause, losses: Mapping[int, Loss]) -> m.Cause:
        lost = [rank for rank in losses if rank not in self.evicted]
        text = self.text + (f"; {m.named(lost)} went too" if lost else "")
        ranks = tuple(sorted(map(m.slot, self.culprits)))
        return replace(cause, kind="numerics", culprits=ranks, text=text, diagnosis=self.diagnosis)


def decide(
    reports: Mapping[int, m.Report],
    peers: Mapping[int, m.Peer],
    active: Sequence[int],
    spares: Sequence[int],
) -> Decision:
    """`active` and `spares` are the processes that could take a suspect's rank."""
    newest = max(reports.values(), key=_recency, default=m.Report())
    replay, check = newest.replay, newest.check
    if not check:
        return Decision(replay)
    if not ends_attempt(replay, check):
        return Decision(_closed(replay))
    count = replay.count + 1 if check.step <= replay.furthest else 1
    fresh = m.Replay(check.step, count=count, furthest=max(check.step, replay.furthest))
    if check.kind in ("drift", "repeated drift"):
        decision = _after_drift(fresh, check, peers)
    else:
        others = [*spares, *(who for who in active if who not in check.ranks.values())]
        decision = _after_step(replay, fresh, check, peers, others, len(active))
    if count > MOST_REPLAYS and not decision.ends_job and not decision.evicted:
        text = f"{MOST_REPLAYS} replays got no further; in the last, {describe(check, peers)}"
        return Decision(fresh, text, ends_job=True)
    return decision


def fitted(replay: m.Replay, order: Sequence[int], active: int) -> m.Replay:
    """Calls a replay off if the roster gives a suspect other data, since it would prove nothing."""
    in_place = all(order[rank : rank + 1] == [who] for rank, who in replay.suspects.items())
    present = replay.stand_in is None or replay.stand_in in order
    return replay if in_place and present and replay.size in (0, active) else _closed(replay)


def exchange(replay: m.Replay) -> tuple[int, int] | None:
    """The two processes that change places for it."""
    if replay.stand_in is None:
        return None
    return replay.suspects[min(replay.suspects)], replay.stand_in


def ends_attempt(replay: m.Replay, check: m.Check) -> bool:
    """A step that is clean on a stand-in is not applied: the suspect may have had a part in it."""
    return check.kind != "clean" or replay.stage == "moved"


def transient(replay: m.Replay, check: m.Check) -> m.Diagnosis | None:
    """The verdict that the ranks reach by themselves, since it needs no restart."""
    if replay.stage != "again" or not _is_about(replay, check) or _recurs(replay, check):
        return None
    ranks = tuple(map(m.slot, replay.suspects.values()))
    text = f"step {check.step} passed its replay on {m.named(ranks)}, so the fault was transient"
    return m.Diagnosis("transient", check.step, ranks, text)


def describe(check: m.Check, peers: Mapping[int, m.Peer] | None = None) -> str:
    who = _named(list(check.ranks.values()), peers) if peers else _text.ranks(check.ranks)
    who += f" and {check.more} more" if check.more else ""
    if check.kind == "bad":
        return f"step {check.step} {check.text} on {who}"
    if check.ranks:
        return f"the weights of {who} differed from the majority's at step {check.step}"
    return f"the replicas differed at step {check.step}, with no majority"


def _recency(report: m.Report) -> tuple[int, int, int, bool]:
    """Reports differ, and a check means something only beside the replay that it was made in.

    A rank may have missed the start of the last attempt, or have joined the job since. One that
    was interrupted early may know only that the replay passed.
    """
    replay, check = report.replay, report.check or m.Check(-1)
    return replay.furthest, replay.count, check.step, check.kind != "clean"


def _after_step(
    replay: m.Replay,
    fresh: m.Replay,
    check: m.Check,
    peers: Mapping[int, m.Peer],
    others: list[int],
    size: int,
) -> Decision:
    what, arose = describe(check, peers), tuple(check.ranks.values())
    if replay.stage == "moved" and _is_about(replay, check):
        rank, suspect = min(replay.suspects.items())
        if rank not in check.ranks and not check.more:
            text = f"step {check.step} failed twice on {peers[suspect]} and passed on another "
            return Decision(fresh, f"{text}process, so it is evicted", (suspect,), "hardware")
        left = {r: who for r, who in replay.suspects.items() if r != rank and r in check.ranks}
        if not left:
            why = "whichever process ran it"
            return _blame_data(fresh, check, f"{describe(check)}, {why}", (suspect,))
        return Decision(replace(replay, suspects=left, count=fresh.count), f"{what} as well", arose)
    if replay.stage == "again" and _is_about(replay, check) and _recurs(replay, check):
        if check.spoiled:
            why = "since the weights hold a NaN, and there is no finite checkpoint to go back to"
            return Decision(fresh, f"{describe(check)}, {why}", ends_job=True)
        if check.more or replay.more or not others:
            why = "also in a replay, and no other process can be tried"
            return _blame_data(fresh, check, f"{describe(check)}, {why}", arose)
        twice = {rank: who for rank, who in replay.suspects.items() if rank in check.ranks}
        moved = replace(fresh, stage="moved", suspects=twice, stand_in=others[0], size=size)
        return Decision(moved, f"{what} again, so another process tries it", arose)
    # The processes of an exchange are about to go back, so their ranks would name others.
    suspects = {} if replay.stage == "moved" else check.ranks
    again = replace(fresh, stage="again", suspects=suspects, more=check.more, size=size)
    return Decision(again if suspects else fresh, f"{what}, and is replayed", arose)


def _blame_data(fresh: m.Replay, check: m.Check, text: str, who: tuple[int, ...]) -> Decision:
    if check.may_skip:
        return Decision(
            replace(fresh, stage="skip"), f"{text}, so its data is skipped", who, "data"
        )
    way_out = "To go on without its batch, give the loader skip_after"
    return Decision(fresh, f"{text}. {way_out}", who, "data", ends_job=True)


def _after_drift(fresh: m.Replay, check: m.Check, peers: Mapping[int, m.Peer]) -> Decision:
    what, outvoted = describe(check, peers), tuple(check.ranks.values())
    if check.kind == "repeated drift":
        return Decision(
            fresh, f"{what}, as they keep doing, so it is evicted", outvoted, "hardware"
        )
    if outvoted:
        return Decision(fresh, f"{what}, and are replaced", outvoted, "drift")
    if fresh.count > MOST_ROLLBACKS:
        text = f"{what}, also after going back {MOST_ROLLBACKS} times"
        return Decision(fresh, text, verdict="drift", ends_job=True)
    return Decision(fresh, what, verdict="drift")


def _is_about(replay: m.Replay, check: m.Check) -> bool:
    return check.step == replay.step and check.kind in ("clean", "bad")


def _recurs(replay: m.Replay, check: m.Check) -> bool:
    many = check.more or (replay.more and check.ranks)
    return bool(many or replay.suspects.keys() & check.ranks.keys())


def _closed(replay: m.Replay) -> m.Replay:
    return m.Replay(replay.step, count=replay.count, furthest=replay.furthest)


def _named(processes: list[int], peers: Mapping[int, m.Peer]) -> str:
    return str(peers[processes[0]]) if len(processes) == 1 else m.named(processes)
