"""A policy that activates whole nodes, and keeps NVLink segments inside their domains."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Hashable

import attrs

from inprocess import _text
from inprocess._text.values import at_least
from inprocess.compose import Step
from inprocess.config import FaultToleranceConfig
from inprocess.exception import RestartAbort
from inprocess.rank_assignment import _node
from inprocess.rank_assignment._basic import ActivateAllRanks
from inprocess.rank_assignment._roster import RankAssignment, Roster
from inprocess.state import State

_FUNCTION, _FABRIC, _NAME = "the domain function", "the GPU fabric", "the host name"


@attrs.frozen
class _Node:
    """One host, with its ranks and its domain."""

    name: str
    ranks: list[int]
    place: int
    domain: str
    whole: bool
    blamed: bool


@attrs.frozen
class HotSpares(RankAssignment):
    """Keeps exactly `min_nodes` whole nodes active; the other nodes stand by.

    With `segment`, nodes are taken that many at a time from one domain. A node's domain is
    `domain(state)`, else its GPU fabric, else the number after `rack_id_prefix` in its name.
    """

    min_nodes: int = attrs.field(validator=at_least(1))
    segment: int | None = attrs.field(default=None, validator=at_least(1, or_none=True))
    domain: Callable[[State], Hashable] | None = attrs.field(default=None, kw_only=True)
    rack_id_prefix: str = attrs.field(default="nvl72", kw_only=True)
    rack_id_from_node_name: bool | None = attrs.field(default=None, kw_only=True)
    prefer_healthy_racks: bool = attrs.field(default=True, kw_only=True)

    keys_are_fixed = True

    def __attrs_post_init__(self) -> None:
        if self.segment and self.min_nodes % self.segment:
            raise ValueError(
                f"min_nodes ({self.min_nodes}) must be a multiple of segment ({self.segment})."
            )

    def keys(self, state: State) -> tuple[str, ...]:
        """A problem is passed on, so that it ends the job and not this rank alone."""
        try:
            variable, place = _node.scheduler_rank(os.environ)
            return "", variable, str(place), *self._find_domain(state)
        except Exception as error:
            return (_text.exception(error),)

    def __call__(self, roster: Roster) -> Roster:
        nodes = self._nodes(roster)
        domains: dict[str, list[_Node]] = defaultdict(list)
        for node in nodes:
            domains[node.domain].append(node)
        segments = self._segments(list(domains.values()))
        chosen = {node.name for segment in segments for node in segment}
        if len(chosen) < self.min_nodes:
            raise RestartAbort(self._shortage(domains))
        standby = [who for node in nodes if node.name not in chosen for who in node.ranks]
        active = [who for node in nodes if node.name in chosen for who in node.ranks]
        return roster.reorder(active + standby).activate(active)

    def _find_domain(self, state: State) -> tuple[str, str]:
        if not self.segment:
            return "", ""
        if self.rack_id_from_node_name:
            return _NAME, ""
        if self.domain:
            if (domain := self.domain(state)) in (None, ""):
                raise ValueError(f"{_FUNCTION} returned {domain!r}")
            return _FUNCTION, str(domain)
        if cluster := _node.cluster_uuid():
            return _FABRIC, cluster
        if self.rack_id_from_node_name is None:
            return _NAME, ""
        raise ValueError("no GPU reports a cluster UUID, and rack_id_from_node_name is off")

    def _nodes(self, roster: Roster) -> list[_Node]:
        """In the scheduler's order, with those that have failed."""
        ranks: dict[str, list[int]] = defaultdict(list)
        for who, host in sorted(roster.hosts.items()):
            ranks[host].append(who)
        _check_sources(roster)
        healthy, able = set(roster.healthy), set(roster.active)
        nodes = []
        for name, members in ranks.items():
            if keys := [roster.keys[who] for who in members if who in roster.keys]:
                place = min(int(key[2]) for key in keys)
                whole, blamed = able.issuperset(members), not roster.culprits.isdisjoint(members)
                left = [who for who in members if who in healthy]
                nodes.append(_Node(name, left, place, self._domain_of(name, keys), whole, blamed))
        if next(iter(roster.keys.values()))[1] != "name":
            _check_places(nodes, next(iter(roster.keys.values()))[1])
        return sorted(nodes, key=lambda node: (node.place, _natural(node.name)))

    def _domain_of(self, name: str, keys: list[tuple[str, ...]]) -> str:
        if keys[0][3] == _NAME:
            if match := re.match(re.escape(self.rack_id_prefix) + "([0-9]+)", name, re.IGNORECASE):
                return f"rack {int(match[1])}"
            raise ValueError(
                f"the domain of {name} cannot be read: the name does not start with "
                f"rack_id_prefix {self.rack_id_prefix!r} and a rack number"
            )
        if len(domains := sorted({key[4] for key in keys})) > 1:
            raise ValueError(f"the ranks of {name} report different domains: {domains}")
        return domains[0]

    def _segments(self, domains: list[list[_Node]]) -> list[list[_Node]]:
        size, picky = self.segment or 1, self.prefer_healthy_racks
        if picky:
            domains.sort(key=lambda nodes: sum(not node.whole for node in nodes) / len(nodes))
        segments = []
        for nodes in domains:
            usable = sorted((n for n in nodes if n.whole), key=lambda node: picky and node.blamed)
            segments += [usable[at : at + size] for at in range(0, len(usable) - size + 1, size)]
        segments.sort(key=lambda segment: picky and any(node.blamed for node in segment))
        return segments[: self.min_nodes // size]

    def _shortage(self, domains: dict[str, list[_Node]]) -> str:
        counts = [
            f"{sum(node.whole for node in nodes)} of {len(nodes)}{name and ' in '}{name}"
            for name, nodes in domains.items()
        ]
        shape = f" in segments of {self.segment}" if self.segment else ""
        return f"too few nodes for min_nodes={self.min_nodes}{shape}; healthy: {', '.join(counts)}"


def configure(policies: tuple[Step, ...], config: FaultToleranceConfig) -> tuple[Step, ...]:
    """Options change a `HotSpares` in the code, or else put one before the code's policies."""
    names = (field.name for field in attrs.fields(HotSpares) if field.name != "domain")
    given = {name: value for name in names if (value := getattr(config, name)) is not None}
    if any(isinstance(policy, HotSpares) for policy in policies):
        return tuple(attrs.evolve(p, **given) if isinstance(p, HotSpares) else p for p in policies)
    if config.min_nodes:
        return HotSpares(**given), *(p for p in policies if not isinstance(p, ActivateAllRanks))
    if config.segment:
        raise ValueError("segment is set and min_nodes is not. Set min_nodes to a multiple of it.")
    return policies


def _check_sources(roster: Roster) -> None:
    for who, keys in roster.keys.items():
        if keys[0]:
            raise ValueError(f"the node {roster.hosts[who]} cannot be placed: {keys[0]}")
    for index, what in ((1, "their order"), (3, "their domain")):
        sources = {keys[index]: roster.hosts[who] for who, keys in roster.keys.items()}
        if len(sources) > 1:
            uses = ", ".join(f"{host} uses {source}" for source, host in sources.items())
            raise ValueError(f"the nodes use different sources for {what}: {uses}")


def _check_places(nodes: list[_Node], variable: str) -> None:
    seen: dict[int, str] = {}
    for node in nodes:
        if (other := seen.setdefault(node.place, node.name)) != node.name:
            raise ValueError(f"the nodes {other} and {node.name} both have {variable}={node.place}")


def _natural(name: str) -> list[str | int]:
    """Puts node2 before node10."""
    return [int(p) if index % 2 else p for index, p in enumerate(re.split("([0-9]+)", name))]
