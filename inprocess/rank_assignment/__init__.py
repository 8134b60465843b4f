"""Policies that decide who runs the next attempt, and under which rank."""

from inprocess.rank_assignment._basic import (
    ActivateAllRanks,
    ActiveWorldSizeDivisibleBy,
    FillGaps,
    FilterCountGroupedByKey,
    MaxActiveWorldSize,
    ShiftRanks,
)
from inprocess.rank_assignment._roster import RankAssignment, RankDiscarded, Roster

__all__ = [
    "ActivateAllRanks",
    "ActiveWorldSizeDivisibleBy",
    "FillGaps",
    "FilterCountGroupedByKey",
    "MaxActiveWorldSize",
    "RankAssignment",
    "RankDiscarded",
    "Roster",
    "ShiftRanks",
]
