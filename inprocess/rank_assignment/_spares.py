"""The policy behind the option `spares`."""

import attrs

from inprocess.compose import Step
from inprocess.config import FaultToleranceConfig
from inprocess.exception import RestartAbort
from inprocess.rank_assignment._basic import ActivateAllRanks, FillGaps, ShiftRanks
from inprocess.rank_assignment._hot_spares import HotSpares
from inprocess.rank_assignment._roster import RankAssignment, Roster


@attrs.frozen
class Spares(RankAssignment):
    """Keeps `spares` of the launched processes waiting, and gives each lost rank to one of them."""

    spares: int

    def __call__(self, roster: Roster) -> Roster:
        size, healthy = len(roster.hosts) - self.spares, set(roster.healthy)
        if len(healthy) < size:
            raise RestartAbort(f"no spare is left to keep the world size at {size}")
        kept = {rank: who for rank, who in enumerate(roster.previous[:size]) if who in healthy}
        stays = set(kept.values())
        waiting = (who for who in roster.healthy if who not in stays)
        return roster.seat(kept[rank] if rank in kept else next(waiting) for rank in range(size))


def configure(policies: tuple[Step, ...], config: FaultToleranceConfig) -> tuple[Step, ...]:
    """It comes before the code's policies, and in place of those that only close gaps."""
    if not config.spares:
        return policies
    if any(isinstance(policy, HotSpares) for policy in policies):
        raise ValueError("spares and HotSpares (or min_nodes) both choose the spares. Keep one.")
    undoing = ActivateAllRanks, FillGaps, ShiftRanks
    return Spares(config.spares), *(p for p in policies if not isinstance(p, undoing))
