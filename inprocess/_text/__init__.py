"""Wording shared by messages."""

from collections.abc import Iterable, Mapping

_MOST_RANKS = 16


def ranks(numbers: Iterable[int]) -> str:
    """Returns "rank 3" or "ranks 1, 4, 5", cut short when there are many."""
    ordered = sorted(numbers)
    shown = ", ".join(map(str, ordered[:_MOST_RANKS]))
    more = f" and {len(ordered) - _MOST_RANKS} more" if len(ordered) > _MOST_RANKS else ""
    return f"rank{'s' if len(ordered) != 1 else ''} {shown}{more}"


def one_line(text: str, limit: int = 500) -> str:
    """Makes a user's text safe for a log line: no line breaks, no terminal controls."""
    if not (shown := text[:limit]).isprintable():
        shown = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in shown)
    return shown + ("..." if len(text) > limit else "")


def message_of(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return "<str() failed>"


def exception(error: BaseException) -> str:
    message = message_of(error).strip()
    return one_line(f"{type(error).__name__}: {message}" if message else type(error).__name__)


def span(seconds: float) -> str:
    for unit, size, least in ("d", 86400, 172800), ("h", 3600, 7200), ("min", 60, 120), ("s", 1, 1):
        if seconds >= least:
            return f"{seconds / size:.1f} {unit}"
    return f"{seconds * 1000:.0f} ms"


def outage(phases: Mapping[str, float]) -> str:
    """As in "an outage of 3.1 s (noticing 3.0 s, aborting 20 ms, agreeing 80 ms)"."""
    parts = ", ".join(f"{name.replace('_', ' ')} {span(took)}" for name, took in phases.items())
    return f"an outage of {span(sum(phases.values()))} ({parts})"
