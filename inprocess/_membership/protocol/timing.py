"""The arithmetic of leases. docs/faults.md publishes it."""

import math

import attrs

SKEW = 2.0
"""The two ends of a silent link give it up within this of each other: each probes once a second."""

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
        """Once one end of a link is closed, the other knows within this."""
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
    def beat(self) -> float:
        return min(self.barrier, self.completion, 120.0) / 4

    @property
    def _finite_heartbeat(self) -> float:
        return self.heartbeat if math.isfinite(self.heartbeat) else 30.0
