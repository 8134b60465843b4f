"""Finds out, with the other ranks, which of them are replicas of each other."""

from typing import NamedTuple

from inprocess.memory._capture.records import Family, Share
from inprocess.memory._capture.snapshot import Snapshot
from inprocess.memory._replication.peers import Peers


class Survey(NamedTuple):
    """What all ranks have learned."""

    shares: list[list[Share]]
    """What each rank holds."""
    alike: bool
    """Whether the ranks that hold one share have the same values of it."""
    needs_copies: bool
    """Whether any rank does."""


def survey(peers: Peers, snapshot: Snapshot, needs_copies: bool) -> Survey:
    part = peers.rank % snapshot.metadata.generation.parts
    own = {Share(Family(part)): 0} | snapshot.sum_up()
    answers = peers.gather((list(own.items()), needs_copies), tuple[list[tuple[Share, int]], bool])
    sums = {pair for pairs, _ in answers for pair in pairs}
    return Survey(
        [[share for share, _ in pairs] for pairs, _ in answers],
        len(sums) == len({share for share, _ in sums}),
        any(needs for _, needs in answers),
    )
