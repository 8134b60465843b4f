"""The options that the protocol reads, and the arithmetic of leases in docs/network.md."""

import math

import attrs

from inprocess._membership.protocol.health import Thresholds
from inprocess.rank_assignment._groups import ReplicaGroups
from inprocess.rank_assignment._roster import Chain, Roster

PROBE = 1
"""The kernel probes a link this often, from each end."""

SKEW = 2.0 * PROBE
"""One end of a link had its last answer no later than this after the other end's last contact.

An answer is the reply to one's own probe. A contact is that, or a probe that arrived: loss can take
all the probes of one end and spare those of the other.
"""

PAUSE = 1.5
"""A process that has not read its links for this long was stopped, or held the GIL."""


@attrs.frozen
class Timing:
    """The options that the protocol reads, in seconds. Infinity means never."""

    heartbeat: float
    barrier: float
    completion: float
    grace: float

    @property
    def silence(self) -> float:
        """When the kernel gives a link up. An outage can begin and end between two probes."""
        return self.heartbeat + SKEW

    @property
    def notice(self) -> float:
        """The other end knows that a link broke within this of the last contact here."""
        return self._finite_heartbeat + 2 * SKEW

    @property
    def search(self) -> float:
        """The least time that a rank has to find a new coordinator with a quorum."""
        return max(5.0, self._finite_heartbeat / 3)

    @property
    def lease(self) -> float:
        """Counts from the coordinator's last answer, so those who learn early wait for the rest."""
        return self.notice + self.search

    @property
    def fence(self) -> float:
        """Once both ends know that a link broke, its rank has a new lease or is dead after this."""
        return SKEW + self.search + self.grace

    @property
    def patience(self) -> float:
        """For how long a rank may follow a coordinator that froze, where that has a limit."""
        return self.barrier if math.isfinite(self.barrier) else 0.0

    @property
    def beat(self) -> float:
        return min(self.barrier, self.completion, 120.0) / 4

    @property
    def _finite_heartbeat(self) -> float:
        return self.heartbeat if math.isfinite(self.heartbeat) else 30.0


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
    evicts_stragglers: bool = False
    groups: ReplicaGroups | None = None
    most_attempts: float = math.inf
    """Of each of those groups. In a job without them, the `RetryController` counts by itself."""

    def suffices(self, roster: Roster) -> bool:
        """Whether the `RetryController` would let an attempt run on it."""
        return len(roster.healthy) >= self.least_ranks and len(roster.active) >= self.least_active
