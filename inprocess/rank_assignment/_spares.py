"""The policy behind the options `spares` and `elastic`."""

import attrs

from inprocess.compose import Step
from inprocess.config import FaultToleranceConfig
from inprocess.exception import RestartAbort
from inprocess.rank_assignment._basic import ActivateAllRanks, FillGaps, ShiftRanks
from inprocess.rank_assignment._hot_spares import HotSpares
from inprocess.rank_assignment._roster import RankAssignment, Roster


class TooFewRanks(RestartAbort):
    """The world cannot keep its size."""

    ADVICE = (
        "Launch more processes and set the option spares (INPROCESS_SPARES), or set elastic "
        "(INPROCESS_ELASTIC=1) to go on with fewer ranks"
    )


@attrs.frozen
class Spares(RankAssignment):
    """Keeps `spares` of the launched processes waiting, and gives each lost rank to one of them."""

    spares: int
    elastic: bool = False

    def __call__(self, roster: Roster) -> Roster:
        size, healthy = len(roster.hosts) - self.spares, set(roster.healthy)
        if len(healthy) < size and self.elastic:
            return roster.seat(roster.healthy)
        if len(healthy) < size:
            raise TooFewRanks(f"no spare is left to keep the world size at {size}")
        kept = {rank: who for rank, who in enumerate(roster.previous[:size]) if who in healthy}
        stays = set(kept.values())
        waiting = (who for who in roster.healthy if who not in stays)
        return roster.seat(kept[rank] if rank in kept else next(waiting) for rank in range(size))


def keeps_size(config: FaultToleranceConfig, is_script: bool) -> bool:
    """Whether the job waits for lost processes to be replaced, and does not shrink."""
    if config.elastic is not None:
        return not config.elastic
    return is_script and not config.min_nodes and bool(config.spares or not config.grow)


def configure(
    policies: tuple[Step, ...], config: FaultToleranceConfig, fixed: bool
) -> tuple[Step, ...]:
    """It comes before the code's policies, and in place of those that only close gaps."""
    has_hot_spares = any(isinstance(policy, HotSpares) for policy in policies)
    if not config.spares and (has_hot_spares or not fixed):
        return policies
    if has_hot_spares:
        raise ValueError("spares and HotSpares (or min_nodes) both choose the spares. Keep one.")
    undoing = ActivateAllRanks, FillGaps, ShiftRanks
    first = Spares(config.spares, bool(config.elastic))
    return first, *(p for p in policies if not isinstance(p, undoing))
