"""Which batch was in hand when attempts ended, and which batches are therefore skipped."""

import logging
import weakref

import msgspec
import torch.distributed as dist

from inprocess._torch import stores
from inprocess.call import CallWrapper

_log = logging.getLogger("inprocess")

# A call's `timeouts` is the one object that its attempts share, and that ends with it.
_kept: "weakref.WeakKeyDictionary[object, dict[str, Skips]]" = weakref.WeakKeyDictionary()


class Skips(msgspec.Struct):
    """One rank's record of the batches that ended attempts."""

    attempt: int = -1
    """The one in which the ranks agreed on this."""
    skipped: list[int] = []
    suspect: int | None = None
    strikes: int = 0
    in_hand: int | None = None
    culprit: bool = False

    @classmethod
    def agree(cls, call: CallWrapper, name: str, limit: int) -> "Skips":
        """Collective, since a promoted spare knows nothing and any other rank may be lost."""
        kept = _kept.setdefault(call.timeouts, {})
        mine, restart, state = kept.get(name, cls()), call.last_restart, call.state
        if restart and mine.attempt != call.iteration:
            mine.culprit = state.initial_rank in restart.culprits
            if restart.iteration != mine.attempt or restart.cause == "planned":
                mine.in_hand = None

            def combine(texts: list[str]) -> str:
                views = [msgspec.json.decode(text, type=cls) for text in texts]
                return msgspec.json.encode(_judge(views, limit)).decode()

            store, size = dist.PrefixStore(f"inprocess/{name}", call.store), state.active_world_size
            text = msgspec.json.encode(mine).decode()
            agreed = stores.reduce(store, state.rank, size or 1, text, combine)
            mine = msgspec.json.decode(agreed, type=cls)
            if mine.in_hand is not None and state.rank == 0:
                _log.warning(
                    "inprocess: skipping the batch of step %d, which ended %d attempts in a row.",
                    mine.in_hand,
                    limit,
                )
            mine.in_hand = None
        mine.attempt, kept[name] = call.iteration, mine
        return mine


def _judge(views: list[Skips], limit: int) -> Skips:
    """The result's `in_hand` is the step that has just been ruled out, if any.

    Bystanders may be a step behind or ahead, so a culprit that lives is believed first.
    """
    newest = max(views, key=lambda view: view.attempt)
    held = [(view.culprit, view.in_hand) for view in views if view.in_hand is not None]
    if not held:
        return newest
    step = max(held)[1]
    strikes = newest.strikes + 1 if step == newest.suspect else 1
    if strikes < limit:
        return Skips(skipped=newest.skipped, suspect=step, strikes=strikes)
    return Skips(skipped=sorted([*newest.skipped, step]), in_hand=step)
