"""Makes sure that no restore uses the weights of a replica that has drifted from the others."""

from inprocess._membership.protocol import messages as m
from inprocess._membership.protocol.ladder import MOST_SUSPECTS
from inprocess.config import FaultToleranceConfig
from inprocess.memory._capture.cache import SnapshotCache
from inprocess.memory._numerics.replays import Replays
from inprocess.memory._replication.peers import Peers
from inprocess.memory._replication.survey import Survey


class DriftChecker:
    """Acts on one attempt's comparisons of replicas. The restore that follows is the repair."""

    def __init__(
        self, config: FaultToleranceConfig, peers: Peers, cache: SnapshotCache, replays: Replays
    ) -> None:
        self._interval, self._patience = config.replica_check_interval, config.max_failed_probes
        self._peers, self._cache, self._replays = peers, cache, replays
        self._agreed = -1
        """The last step at which the replicas were alike."""

    def is_due(self, step: int, checkpoint: bool) -> bool:
        """A checkpoint is checked too, so that it is a state on which all agreed."""
        return self._interval is not None and (checkpoint or step % self._interval == 0)

    def is_drift(self, step: int, survey: Survey) -> bool:
        """Ranks that were never replicas differ by the end of the first step.

        A replay outvotes even with no interval: a bad weight would follow its rank, as data does.
        """
        outvotes = self._replays.is_replaying(step) and bool(survey.outvoted)
        return (self._interval is not None or outvotes) and step > 1 and not survey.alike

    def agreed(self, step: int, after_training: bool) -> None:
        self._agreed = step
        if after_training:
            self._replays.outvoted = 0

    def drop(self, step: int, survey: Survey) -> None:
        """Ends the attempt. All ranks call it, with no copy under way."""
        cache, replays, outvoted = self._cache, self._replays, survey.outvoted
        cache.forget_sums()
        if outvoted:
            cache.drop_weights(lambda held, share: share in outvoted.get(held.rank, ()))
        else:
            cache.drop_weights(lambda held, share: held.generation.step > self._agreed)
            cache.dropped = f"the replicas differed at step {step}, with no majority"
        replays.compared(step, self._peers.rank in outvoted)  # After the gather, any rank may stop.
        answers = self._peers.gather((replays.process, replays.outvoted), tuple[int, int])
        repeated = [rank for rank in outvoted if answers[rank][1] >= self._patience]
        named = repeated or list(outvoted)
        ranks = {rank: answers[rank][0] for rank in named[:MOST_SUSPECTS]}
        kind: m.CheckKind = "repeated drift" if repeated else "drift"
        replays.conclude(m.Check(step, kind, ranks, len(named) - len(ranks)))
