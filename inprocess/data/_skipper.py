"""Keeps one rank's record of the batches in hand, and has the ranks agree on which to skip."""

import logging
import weakref
from typing import TYPE_CHECKING

import msgspec
import torch.distributed as dist

from inprocess._torch import stores
from inprocess.call import CallWrapper
from inprocess.data._skips import BEFORE_ANY, Skips, judge

if TYPE_CHECKING:
    from inprocess.memory._keeper import MemoryKeeper

_log = logging.getLogger("inprocess")

# A call's `timeouts` is the one object that its attempts share, and that ends with it.
_kept: "weakref.WeakKeyDictionary[object, dict[str, Skips]]" = weakref.WeakKeyDictionary()


class Skipper:
    """Serves one loader in one attempt. Made with no arguments, it skips nothing."""

    def __init__(self, skips: Skips | None = None, memory: "MemoryKeeper | None" = None) -> None:
        self._skips, self._memory = skips or Skips(), memory
        self._last: int | None = None
        self._commits: int | None = None
        """How many steps were committed when that batch was handed out."""

    @classmethod
    def agree(cls, call: CallWrapper, name: str, limit: int) -> "Skipper":
        """Collective, since a promoted spare knows nothing and any other rank may be lost."""
        kept = _kept.setdefault(call.timeouts, {})
        mine, restart = kept.get(name, Skips()), call.last_restart
        if restart and mine.attempt != call.iteration:
            mine.culprit = call.state.initial_rank in restart.culprits
            if restart.iteration != mine.attempt or restart.cause == "planned":
                mine.in_hand = None
            mine = _judge_together(call, name, mine, limit)
        mine.attempt, kept[name] = call.iteration, mine
        return cls(mine, call._services.memory)

    @property
    def skipped(self) -> list[int]:
        return self._skips.skipped

    def hand_out(self, batch: int | None) -> None:
        """Notes the next batch, or the end of an epoch, and what came of the last one."""
        skips, last = self._skips, self._last
        skips.in_hand = batch
        if batch is None or not (memory := self._memory):
            return
        if last is not None and memory.step is not None and memory.step == self._commits:
            skips.uncommitted.append(last)
        else:
            skips.uncommitted = []
            if last is not None and all(b < batch for b in skips.candidates):
                skips.candidates = []
        self._last, self._commits = batch, memory.step
        suspected = skips.suspect is not None and batch <= skips.suspect
        watched = suspected or skips.candidates
        if not (watched and memory.has_bad_numbers(in_gradients=bool(skips.uncommitted))):
            skips.tainted = None
        elif skips.tainted is None:
            skips.tainted = BEFORE_ANY if last is None else last


def _judge_together(call: CallWrapper, name: str, mine: Skips, limit: int) -> Skips:
    def combine(texts: list[str]) -> str:
        views = [msgspec.json.decode(text, type=Skips) for text in texts]
        return msgspec.json.encode(judge(views, limit)).decode()

    store, state = dist.PrefixStore(f"inprocess/{name}", call.store), call.state
    text = msgspec.json.encode(mine).decode()
    agreed = stores.reduce(store, state.rank, state.active_world_size or 1, text, combine)
    skips = msgspec.json.decode(agreed, type=Skips)
    if skips.news and state.rank == 0:
        _log.warning("inprocess: %s.", skips.news)
    return skips
