"""The heartbeat and section limits in force, and learning them from what was observed."""

import json
import math
import time
from collections.abc import Callable, Iterable, Mapping
from types import MappingProxyType
from typing import Any, Protocol

import attrs

from inprocess._text import values
from inprocess.config import FaultToleranceConfig

__all__ = ["Timeouts"]

FORMAT_VERSION = 1
INITIAL, HEARTBEAT = "initial_rank_heartbeat_timeout", "rank_heartbeat_timeout"
SECTIONS, OUTSIDE = "rank_section_timeouts", "rank_out_of_section_timeout"
_SHORTEST_LEARNED = 0.1

Intervals = dict[str, float]
"""By option name, or by ":" and a section's name."""


class _Ranks(Protocol):
    def reduce(self, value: str, combine: Callable[[list[str]], str]) -> str: ...
    def limits_changed(self) -> None: ...


def _parsed(timeouts: "Timeouts", field: "attrs.Attribute[Any]", value: Any) -> Any:
    parse = getattr(attrs.fields(FaultToleranceConfig), field.name).metadata["parse"]
    value = values.named(field.name, value, parse)
    value = MappingProxyType(value) if field.name == SECTIONS else value
    timeouts._changed_at = time.monotonic()
    object.__setattr__(timeouts, field.name, value)
    if field.name in (SECTIONS, OUTSIDE):
        timeouts._limits_sections |= bool(value)
    if timeouts._ranks:
        timeouts._ranks.limits_changed()
    return value


def _setting() -> Any:
    return attrs.field(on_setattr=_parsed)


@attrs.define(eq=False, init=False, kw_only=True, on_setattr=attrs.setters.NO_OP)
class Timeouts:
    """`call.timeouts`. Assigning to a limit takes effect at once, and lasts across restarts."""

    initial_rank_heartbeat_timeout: float | None = _setting()
    rank_heartbeat_timeout: float | None = _setting()
    rank_section_timeouts: Mapping[str, float | None] = _setting()
    rank_out_of_section_timeout: float | None = _setting()
    num_warmup_iterations: int = _setting()
    _safety_factor: float = attrs.field(repr=False)
    _seen: Intervals = attrs.field(repr=False)
    _longest_beat: float = attrs.field(repr=False)
    _limits_sections: bool = attrs.field(repr=False)
    """These two spare most pings and sections any further look."""
    _learned: Intervals = attrs.field(repr=False)
    _changed_at: float = attrs.field(repr=False)
    _ranks: _Ranks | None = attrs.field(repr=False)

    def __init__(self, config: FaultToleranceConfig) -> None:
        self._ranks, self._seen, self._learned = None, {}, {}
        self._longest_beat, self._limits_sections = -1.0, False
        self._safety_factor = config.safety_factor
        for name in (INITIAL, HEARTBEAT, SECTIONS, OUTSIDE, "num_warmup_iterations"):
            setattr(self, name, getattr(config, name))
        self._changed_at = 0.0

    def learn(self) -> None:
        """Sets each limit from the longest interval that any rank has seen since the last call.

        That is multiplied by `safety_factor`, and averaged with the value learned before. Every
        active rank must call this.
        """
        assert self._ranks is not None
        mine, self._seen = json.dumps([self._seen, self._learned]), {}
        self._longest_beat = -1.0
        seen, before = json.loads(self._ranks.reduce(mine, _longest))
        if not any(key.startswith(":") for key in seen):
            seen.pop(OUTSIDE, None)
        for key, interval in seen.items():
            limit = max(interval * self._safety_factor, _SHORTEST_LEARNED)
            self._learned[key] = limit = (limit + before.get(key, limit)) / 2
            if key.startswith(":"):
                self.rank_section_timeouts = {**self.rank_section_timeouts, key[1:]: limit}
            else:
                setattr(self, key, limit)

    def state_dict(self) -> dict[str, Any]:
        """Plain values, fit for JSON or a checkpoint."""
        limits = {name: getattr(self, name) for name in (INITIAL, HEARTBEAT, OUTSIDE)}
        sections, learned = dict(self.rank_section_timeouts), dict(self._learned)
        return {"version": FORMAT_VERSION, **limits, SECTIONS: sections, "learned": learned}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Changes nothing unless all of `state` is valid."""
        if state.get("version") != FORMAT_VERSION or state.keys() != self.state_dict().keys():
            raise ValueError(
                f"This is not what Timeouts.state_dict() returns in version {FORMAT_VERSION}: it "
                f"has version {state.get('version')!r} and the keys {list(state)}."
            )
        limits = {name: state[name] for name in (INITIAL, HEARTBEAT, SECTIONS, OUTSIDE)}
        checked = FaultToleranceConfig(**limits)
        learned = state["learned"].items()
        self._learned = {key: values.named(key, value, values.delay) for key, value in learned}
        for name in limits:
            setattr(self, name, getattr(checked, name))

    def _observe_ping(self, interval: float, first: bool) -> None:
        key = INITIAL if first else HEARTBEAT
        self._seen[key] = max(interval, self._seen.get(key, 0.0))
        self._longest_beat = self._seen.get(HEARTBEAT, -1.0)

    def _shortest(self) -> float:
        limits = [self.initial_rank_heartbeat_timeout, self.rank_heartbeat_timeout]
        limits += [self.rank_out_of_section_timeout, *self.rank_section_timeouts.values()]
        return min(filter(None, limits), default=math.inf)


def _longest(reports: list[str]) -> str:
    return json.dumps([_largest(part) for part in zip(*map(json.loads, reports), strict=True)])


def _largest(many: Iterable[Intervals]) -> Intervals:
    largest: Intervals = {}
    for intervals in many:
        for key, value in intervals.items():
            largest[key] = max(value, largest.get(key, value))
    return largest
