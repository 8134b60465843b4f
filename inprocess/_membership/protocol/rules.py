"""What the user's options and hooks ask of whichever rank coordinates."""

import attrs

from inprocess._membership.protocol.health import Thresholds
from inprocess.rank_assignment._chain import Chain
from inprocess.rank_assignment._roster import Roster


@attrs.frozen
class Rules:
    """The policies and limits that the coordinator applies."""

    chain: Chain = Chain()
    end_on_same_exception: bool = True
    most_without_progress: int = 0
    least_gain: int = 1
    steps_from_file: bool = False
    census: bool = False
    thresholds: Thresholds = Thresholds()
    grow: bool = False
    warm_spares: bool = False
    replacement_wait: float = 0.0
    respawns: bool = False
    """The launchers replace lost processes, and the job is to wait for that."""
    least_ranks: int = 1
    least_active: int = 1

    def suffices(self, roster: Roster) -> bool:
        """Whether the `RetryController` would let an attempt run on it."""
        return len(roster.healthy) >= self.least_ranks and len(roster.active) >= self.least_active
