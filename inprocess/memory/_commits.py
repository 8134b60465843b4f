"""What `remember` does in one attempt: the restore, and then each update and commit."""

import contextlib
import functools
import logging
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Protocol

from inprocess import _text
from inprocess._torch import optimizers, streams
from inprocess._torch.steps import StepTracker, before_update
from inprocess.config import FaultToleranceConfig
from inprocess.exception import RestartAbort, RestartError
from inprocess.memory._audit import Audit
from inprocess.memory._capture.cache import Destination
from inprocess.memory._capture.capturer import Capturer
from inprocess.memory._capture.records import Share
from inprocess.memory._checkpoints.directory import Owner
from inprocess.memory._checkpoints.saver import Saver
from inprocess.memory._numerics.checker import DriftChecker, StepChecker
from inprocess.memory._numerics.replays import Replays
from inprocess.memory._options import Options
from inprocess.memory._preamble import Preamble
from inprocess.memory._recorders import Recording, ShardRecorder, choose
from inprocess.memory._replication.replicator import Replicator
from inprocess.memory._replication.survey import Agreement, Survey, survey
from inprocess.memory._restore import choice
from inprocess.memory._restore.restore import Restore, dismiss_spares

if TYPE_CHECKING:
    from torch.utils.hooks import RemovableHandle

_SURVEYED = frozenset(10**power for power in range(10))

_log = logging.getLogger("inprocess")


class Call(Protocol):
    """What the memory uses of the attempt's `CallWrapper`."""

    @property
    def warming_up(self) -> bool: ...
    def ping(self, step: int | None = None) -> None: ...
    def safe_point(self) -> None: ...
    def disable_hang_protection(self) -> AbstractContextManager[None]: ...


class Commits:
    """Restores the objects, and then has the recorder of their mode keep each step.

    Surveys find out which ranks are replicas of each other, and so choose that mode.
    """

    def __init__(
        self,
        call: Call,
        steps: StepTracker,
        recording: Recording,
        options: Options,
        config: FaultToleranceConfig,
        owner: Owner,
        replays: Replays,
    ) -> None:
        r = self._r = recording
        placement, cache, peers, objects = r.placement, r.cache, r.peers, r.objects
        self._call, self._steps, self.objects = call, steps, objects
        self._saver = Saver(options, peers, cache, owner, call.disable_hang_protection)
        self._preamble = Preamble(objects)
        restore = Restore(placement, cache, peers, objects, options.parts)
        r.step, r.parts, self._hosts = restore.run(self._saver)
        self.committed, self.values = r.step, objects.values
        self._always_copies = peers.any(options.snapshot or not objects.has_one_update)
        self._recorder = choose(r, self._always_copies)
        # With an interval, replicas that differ have drifted. Otherwise they parted on purpose.
        r.compares = config.replica_check_interval is None
        self._restores = placement.restarts or options.checkpoint_dir is not None
        r.capturer = Capturer(objects, peers.rank, self._restores)
        self._audit = Audit(objects, steps, r.step, peers.rank < r.parts)
        self._drift = DriftChecker(config, peers, cache, replays)
        self._is_replay = replays.is_replaying(r.step)
        self._drifted: Survey | None = None
        self._checker: StepChecker | None = None
        if config.check_numerics:
            self._checker = StepChecker(
                objects, peers, replays, self._has_copies, r.check_attempt, r.settle
            )
        self._hooks: list[RemovableHandle] = []
        self._theirs: set[Share] = set()
        """The shares that a lower rank holds too."""
        self._updates, self._holds_last_attempt = 0, False
        self._alike = True
        """Whether the ranks that should be replicas of each other are."""
        r.capture(r.step)
        r.copied_at = time.monotonic()
        local_state = r.snapshot.metadata.local_state or {}
        r.volatile = {path for path in local_state if path[0] in objects.steady}

    @property
    def step(self) -> int:
        """For the loop. One that has read it may be taking its place in the data from it."""
        if hasattr(self, "objects"):
            self.objects.loop.has_read_step = True
            self._preamble.step_was_read()
        return self.committed

    @property
    def is_mid_update(self) -> bool:
        return self._updates > 0

    def start(self, on_refusal: Callable[[str], None] | None) -> None:
        """Begins this attempt's first copies. The last attempt's stay until those have arrived.

        With `on_refusal`, the script does not know of us: a commit is then no ping, and nothing is
        refused by raising.
        """
        r, objects = self._r, self.objects
        objects.on_refusal, size = on_refusal, r.placement.size
        if directory := self._saver.directory:
            names = list(objects.modules), list(objects.dispensable)
            r.cache.destination = Destination(str(directory.path), directory.job, size, *names)
        if r.placement.restarts and size > 1:
            r.replicator = Replicator(r.peers, self._hosts, r.cache, r.placement.scope)
        self._survey(may_differ=r.step == 0)  # DDP's constructor may be yet to run.
        if self._alike and r.unreplicated:
            assert isinstance(self._recorder, ShardRecorder)
            self._holds_last_attempt = True
            self._recorder.start()
        else:
            self._record(due=True)
            self._drop_last_attempt()
        r.cache.committed, r.cache.dropped = r.step, ""
        self._end_if_drifted()
        if self._checker:
            self._checker.start()
        if self._restores:
            self._audit.start(r.capturer.leaves)
            objects.start()
            self._preamble.begin(r.snapshot)
        for optimizer in filter(optimizers.takes_hooks, objects.optimizers.values()):
            begin = functools.partial(self._before_update, optimizer)
            self._hooks.append(before_update(optimizer, begin))

    def commit(self) -> None:
        """Ends a step, pings, and is a safe point."""
        self._require_attempt()
        self._steps.tell(lambda listener: listener.committing())
        self._preamble.committing()
        self._commit()
        self._steps.committed()
        if not self.objects.on_refusal:
            self._call.ping(self.committed)
        self._call.safe_point()

    def reject(self, reason: str) -> None:
        self._require_attempt()
        if not self._checker:
            raise RestartAbort("memory.reject() needs the option check_numerics. Turn it on.")
        self._checker.reject(_text.one_line(str(reason), 200))

    def flush(self) -> None:
        """Gives the backup rank the last commit, whether or not the others do the same."""
        self._r.settle()
        if self._r.replicator and self._alike:
            self._recorder.flush()
            self._r.settle()

    def finish(self) -> None:
        r = self._r
        r.window.updating = False
        r.copier.await_made()
        snapshot = r.snapshot if self._alike else None
        with self._steps.saving() if self._saver.directory else contextlib.nullcontext():
            self._saver.finish(snapshot, self._theirs, self.objects, r.capturer.leaves)

    def close(self) -> None:
        self._preamble.stop_tracing()
        for hook in self._hooks:
            hook.remove()
        self._audit.close()
        self.objects.feeds.close()
        if self._checker:
            self._checker.close()
        step, values = self.committed, self.values
        vars(self._r).clear()
        vars(self).clear()  # The user may keep the `Memory`, which must not keep the model.
        self.committed, self.values = step, values

    def _commit(self) -> None:
        r, step = self._r, self.committed + 1
        if self._checker:
            self._checker.before_commit(r.step)
        due = self._recorder.is_due(step)
        if not r.pre_update:
            self._begin_update()  # A gradient scaler may have skipped it.
        if self._holds_last_attempt:
            self._drop_last_attempt()
        if due:
            self._recorder.make_way(step)
        saves, has_news = self._saver.is_due(step), r.parted or r.needs_copies > self._always_copies
        compares = step in _SURVEYED or self._drift.is_due(step, saves) or has_news
        r.capture(step, saves or compares, self._recorder.is_only_state)
        self.committed, r.step, r.pre_update = step, step, None
        self.objects.committed()
        self._record(due)
        r.cache.committed, r.window.updating, self._updates = step, False, 0
        if self._restores:
            self._audit.check_commit(r.capturer.leaves, r.snapshot.metadata.local_state or {})
        if compares and self._survey(may_differ=False, trained=True):
            self._record(due=True)
        self._end_if_drifted()
        if saves:
            with self._steps.saving():
                self._saver.save(r.snapshot, self._theirs, self.objects, r.capturer.leaves)

    def _before_update(self, optimizer: Any) -> None:
        if self._checker:
            self._checker.before_update(optimizer, self.committed)
        if not self._updates:
            self._recorder.stepping()
        self._begin_update()

    def _begin_update(self) -> None:
        r = self._r
        self._preamble.end()
        self.objects.updating()
        self._updates += 1
        r.copier.await_made()
        r.streams |= streams.current()
        check = functools.partial(self._audit.check_weights, r.step, r.snapshot.watch)
        self._recorder.updating(self._updates - 1, check if self._alike else None)
        r.cache.updated = True
        r.snapshot.invalidate()

    def _record(self, due: bool) -> None:
        """Replicas that are yet to be made alike have no state that could be restored."""
        if self._alike:
            self._recorder.record(due)

    def _drop_last_attempt(self) -> None:
        r, self._holds_last_attempt = self._r, False
        r.meet()
        r.cache.keep_only(lambda generation: generation.attempt == r.placement.state.iteration)
        if r.placement.spares and r.peers.rank == 0:
            dismiss_spares(r.placement)

    def _require_attempt(self) -> None:
        if not hasattr(self, "_call"):
            raise RestartError("This Memory's attempt has ended. Call remember() in each attempt.")

    def _has_copies(self) -> bool:
        return self._always_copies

    def _survey(self, may_differ: bool, trained: bool = False) -> bool:
        """Checks that replicas are alike, and finds who has none. Returns whether that is news."""
        r, before = self._r, (self._alike, self._always_copies)
        # What was just restored was compared when it was committed, so the watch's sums will do.
        watch = None if trained or self._is_replay or not r.compares else r.snapshot.watch
        sums = r.snapshot.sum_up(watch.sums if watch else None)
        found = survey(r.peers, sums, r.parts, r.cache.needs_copies)
        shares, self._alike, needed, _ = found
        r.agreement, r.parted, r.needs_copies = Agreement(r.peers, shares), False, False
        if self._drift.is_drift(r.step, found):
            self._drifted, self._alike = found, True
        elif self._alike:
            self._drift.agreed(r.step, trained)
        r.cache.needs_copies = needed
        self._always_copies |= needed
        if not self._alike and not may_differ:
            self._treat_as_unreplicated()
            return self._survey(may_differ=False) or True
        r.unreplicated = choice.unreplicated(shares, self._hosts) if r.replicator else set()
        self._theirs = {share for held in shares[: r.peers.rank] for share in held}
        self._recorder = choose(r, self._always_copies)
        return before != (self._alike, self._always_copies)

    def _end_if_drifted(self) -> None:
        """Comes once the step is recorded, so that the majority's state outlives the attempt."""
        if self._drifted:
            self._drop_last_attempt() if self._holds_last_attempt else self._r.meet()
            self._drift.drop(self.committed, self._drifted)

    def _treat_as_unreplicated(self) -> None:
        r = self._r
        if r.parts == r.placement.size:
            raise RestartAbort(
                "A DTensor differs between the ranks that replicate it, so it cannot be "
                "remembered. Build the model from the same seed on every rank."
            )
        r.meet()
        attempt, r.parts = r.placement.state.iteration, r.placement.size
        r.cache.keep_only(lambda g: g.attempt != attempt or g.parts == r.parts)
        r.capture(r.step)
        if r.peers.rank == 0:
            _log.warning(
                "inprocess: the ranks hold different weights, so each rank's are copied to another "
                "and the world cannot change its size. If some are replicas, pass layout=."
            )
