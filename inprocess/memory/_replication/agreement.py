"""Compares replicas' checksums at every step, in the messages of a barrier that is due anyway."""

from collections import Counter
from collections.abc import Mapping, Sequence

from inprocess.memory._capture.records import Share
from inprocess.memory._replication.peers import Peers

_NONE = -(1 << 32)


class Agreement:
    """A barrier for ranks that hold these `shares`, one list for each."""

    def __init__(self, peers: Peers, shares: Sequence[Sequence[Share]]) -> None:
        holders = Counter(share for held in shares for share in held)
        self._peers, self._shares = peers, [share for share, n in holders.items() if n > 1]

    def reach(self, sums: Mapping[Share, int], flag: bool) -> tuple[bool, bool]:
        """Returns whether any replicas' `sums` differ, and whether any rank raised `flag`."""
        mine = [sign * sums[s] if s in sums else _NONE for s in self._shares for sign in (1, -1)]
        *bounds, raised = self._peers.maxima([*mine, flag])
        pairs = zip(bounds[::2], bounds[1::2], strict=True)
        return any(highest > -negated_lowest for highest, negated_lowest in pairs), bool(raised)
