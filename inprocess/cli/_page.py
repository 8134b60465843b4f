"""The report as one page that needs no other file."""

import math
from collections.abc import Iterator
from importlib import resources
from typing import NamedTuple

import jinja2

from inprocess._reporting.history import History
from inprocess.cli import _wording

_TALLEST, _TALLEST_ROW, _LEAST_LABEL_GAP = 520, 26, 18
_MOST_MARKS = 8


class Bar(NamedTuple):
    """One stretch of a rank's timeline."""

    row: int
    role: str
    start: float
    end: float


class Timeline:
    """One row for each launch rank. `x` is in percent, so that the picture can be widened."""

    def __init__(self, history: History) -> None:
        self._history = history
        self.hosts: dict[int, str] = {}
        for attempt in history.attempts:
            for host, ranks in attempt.started.hosts.items():
                self.hosts.update(dict.fromkeys(ranks, host))
        self.rows = {rank: row for row, rank in enumerate(sorted(self.hosts))}
        self.row_height = min(_TALLEST_ROW, _TALLEST / max(len(self.rows), 1))
        self.height = self.row_height * len(self.rows)

    def x(self, time: float) -> float:
        share = (time - self._history.start) / (self._history.seconds or 1)
        return round(100 * min(max(share, 0), 1), 4)

    def labels(self) -> list[int]:
        return list(self.rows)[:: math.ceil(_LEAST_LABEL_GAP / self.row_height)]

    def ticks(self) -> list[tuple[int, str]]:
        return [(x, _wording.span(self._history.seconds * x / 100)) for x in range(20, 100, 20)]

    def marks(self, ranks: list[int]) -> list[int]:
        rows = [self.rows[rank] for rank in ranks if rank in self.rows]
        return rows[:: math.ceil(len(rows) / _MOST_MARKS) or 1]

    def bars(self) -> Iterator[Bar]:
        """A bar runs for as long as its rank keeps its role, so few are needed."""
        since: dict[str, dict[int, float]] = {"active": {}, "spare": {}}
        end = 0.0
        for attempt in self._history.attempts:
            started = attempt.started
            for role, ranks in ("active", set(started.active)), ("spare", set(started.spares)):
                for rank in since[role].keys() - ranks:
                    yield Bar(self.rows[rank], role, since[role].pop(rank), end)
                for rank in (ranks - since[role].keys()) & self.rows.keys():
                    since[role][rank] = self.x(started.time)
            end = self.x(attempt.end)
        for role, starts in since.items():
            yield from (Bar(self.rows[rank], role, start, end) for rank, start in starts.items())


def render(histories: list[History]) -> str:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    template = environment.from_string(
        resources.files("inprocess.cli").joinpath("report.html").read_text(encoding="utf-8")
    )
    return template.render(histories=histories, timeline_of=Timeline, say=_wording)
