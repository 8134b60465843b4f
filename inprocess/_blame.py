"""Reads from the way an attempt ended on this rank whether this rank was at fault."""

import hashlib
import re
import traceback
from typing import Literal

import attrs

from inprocess import _text
from inprocess._torch import errors
from inprocess._watchdog.interrupt import RankShouldRestart, history


@attrs.frozen
class Reading:
    kind: Literal["none", "raised", "late", "broken"] = "none"
    error: BaseException | None = None
    waiting: bool = False
    """The first thing to go wrong here was that a collective or a store call broke."""


def is_echo(error: BaseException) -> bool:
    """Whether `error` is what another rank's fault looks like from here."""
    return isinstance(error, RankShouldRestart) or errors.is_broken_wait(error)


def read(error: BaseException | None, ambient: BaseException | None, late: bool) -> Reading:
    """Frameworks convert exceptions and `finally` blocks add their own, so the oldest decides."""
    chain = history(error, ambient)
    if not chain or isinstance(chain[0], RankShouldRestart):
        return Reading()
    if is_echo(chain[0]):
        return Reading("broken", chain[0], waiting=True)
    echoes = [index for index, link in enumerate(chain) if is_echo(link)]
    if echoes:
        return Reading("late", chain[echoes[0] - 1])
    return Reading("late" if late else "raised", chain[-1])


def signature(error: BaseException) -> str:
    """Equal for the same type, line and message."""
    frames = list(traceback.walk_tb(error.__traceback__))
    place = [(frame.f_code.co_filename, line) for frame, line in frames[-1:]]
    message = _text.message_of(error)
    if errors.is_out_of_memory(error):
        place, message = [], ""
    elif errors.is_broken_wait(error):
        message = re.sub(r"\d+", "", message)  # Ports differ from one attempt to the next.
    return hashlib.sha256(ascii((type(error), place, message)).encode()).hexdigest()[:16]


def release_frames(error: BaseException | None, ambient: BaseException | None) -> None:
    """A traceback keeps every local alive, the model among them. It still prints after this."""
    pending, seen = [error], {id(None), id(ambient)}
    while pending:
        if id(link := pending.pop()) not in seen and link is not None:
            seen.add(id(link))
            traceback.clear_frames(link.__traceback__)
            pending += [link.__cause__, link.__context__, *_members(link)]


def _members(error: BaseException) -> tuple[BaseException, ...]:
    return error.exceptions if isinstance(error, BaseExceptionGroup) else ()
