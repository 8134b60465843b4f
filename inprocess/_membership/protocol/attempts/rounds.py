"""Rounds between replica groups: who takes part in each, and whether it has completed.

A round is a two-phase commit. Each rank says how it left the block, and the round has completed if
all left it normally. Every rank keeps its last round and that outcome, so a new coordinator can
finish one that the last left in doubt.
"""

import math
from collections.abc import Iterable, Mapping, Sequence

import attrs

from inprocess._membership.protocol import messages as m
from inprocess._membership.protocol.attempts.replica_group import Group, Stage
from inprocess._membership.protocol.election import Election

Member = tuple[int, int]
"""A group's number, and its attempt."""


@attrs.define
class _Round:
    """The newest round of one kind."""

    said: m.Round
    inside: dict[int, set[int]]
    """By group, the ranks that have yet to leave the block. A group that has heard is removed."""
    tallies: dict[int, set[tuple[int, ...]]] = attrs.Factory(dict)
    stuck: set[int] = attrs.Factory(set)
    left_at: float = -math.inf
    failure: str = ""

    @property
    def served(self) -> set[Member]:
        """The members that have completed this round or one before it."""
        completed = not self.failure and not self.inside
        return {one for one in self.said.members if completed or one[0] not in self.said.joined}


class Rounds:
    """The coordinator's side. Rounds of different kinds are independent."""

    def __init__(self, election: Election, groups: Sequence[Group]) -> None:
        self._election, self._groups = election, groups
        self._last: dict[m.RoundKind, _Round] = {}
        self._asks: dict[int, dict[int, m.RoundKind]] = {}
        """By group and then by rank."""
        self._serial = 0

    def take_over(self, known: Mapping[int, Iterable[m.PastRound]], now: float) -> None:
        """`known` has the last rounds of every live process."""
        records = {(rank, past.round.kind): past for rank, some in known.items() for past in some}
        for past in sorted(records.values(), key=lambda past: past.round.serial):
            self._last[past.round.kind] = _Round(past.round, {})
            self._serial = past.round.serial
        for kind, last in self._last.items():
            own = {rank: past for (rank, its), past in records.items() if its == kind}
            heard = [past for past in own.values() if past.round == last.said]
            last.failure = max(past.failure for past in heard)
            for group in [group for group in self._groups if group.stage is Stage.RUN]:
                self._resume(last, group, own, now)
            if last.failure:
                self._tell(last, m.Cancel(last.said.serial, last.failure))
            elif any(past.is_over for past in heard):
                self._conclude(last, list(last.inside))
            elif len(last.inside) < len(last.said.members):
                self._cancel(last, "a group was lost together with the coordinator")

    def _resume(
        self, last: _Round, group: Group, own: Mapping[int, m.PastRound], now: float
    ) -> None:
        me, said, ranks = (group.number, group.started), last.said, group.table.active
        if me not in said.members:  # If it is in a round before, its `Stop` has been lost.
            heard = (own[rank] for rank in ranks & own.keys())
            if any(me in past.round.members and not past.is_over for past in heard):
                group.stop(now, loss=True)
            return
        if waiting := {
            r for r in ranks if r not in own or own[r].round != said or not own[r].is_over
        }:
            last.inside[group.number] = waiting
        for rank in sorted(waiting):
            if rank not in own or own[rank].round != said:
                group.crew.send(rank, said)

    def hear(
        self, group: Group, rank: int, message: m.Enter | m.Exit | m.Stuck | m.Echo, now: float
    ) -> None:
        if group.stage is not Stage.RUN:
            return
        if isinstance(message, m.Echo):
            group.crew.send(rank, message)
        elif isinstance(message, m.Enter):
            last = self._last.get(message.kind)
            is_member = last and (group.number, group.started) in last.said.members
            if not (last and is_member and message.last < last.said.serial):  # That answers it.
                self._asks.setdefault(group.number, {})[rank] = message.kind
        else:
            for last in self._last.values():
                if last.said.serial == message.serial and rank in last.inside.get(group.number, ()):
                    self._left(last, group, rank, message, now)

    def _left(
        self, last: _Round, group: Group, rank: int, message: m.Exit | m.Stuck, now: float
    ) -> None:
        last.stuck.discard(rank)
        if isinstance(message, m.Stuck):
            if 0 < message.limit <= now - last.left_at:  # It may have waited for that rank.
                last.stuck.add(rank)
            return
        last.stuck, last.left_at = set(), now
        last.inside[group.number].remove(rank)
        last.tallies.setdefault(group.number, set()).update(filter(None, [message.tally]))
        if message.failure:
            self._cancel(last, f"{group.table.peers[rank]} of {group.name} {message.failure}")

    def review(self, now: float) -> None:
        """Comes after anything that may have changed a group's stage, or a round."""
        for number in [n for n in self._asks if self._groups[n].stage is not Stage.RUN]:
            del self._asks[number]
        for last in self._last.values():
            if last.inside:
                self._follow(last, now)
        asking: dict[m.RoundKind, list[Group]] = {}
        for number, kinds in sorted(self._asks.items()):
            if (group := self._groups[number]).is_returning:
                group.stop(now, idle=True)  # They wait for a rank that has returned.
            elif len(kinds) == len(group.table.active):
                if len(set(kinds.values())) > 1:
                    self._refuse(f"the ranks of {group.name} call", kinds.values(), now)
                    return
                asking.setdefault(next(iter(kinds.values())), []).append(group)
        awaited = {kind: self._awaited(kind).difference(asking[kind]) for kind in asking}
        for kind in [kind for kind in asking if not awaited[kind]]:
            self._begin(kind, asking.pop(kind))
        if len(asking) > 1:
            self._break_deadlock(asking, awaited, now)

    def is_serving(self, group: Group) -> bool:
        """A group that has restarted is not, until it has completed a round."""
        rounds = [last for last in self._last.values() if last.said.kind.takes(group.name.role)]
        me = group.number, group.started
        return not group.started or not rounds or any(me in last.served for last in rounds)

    def _follow(self, last: _Round, now: float) -> None:
        for number, attempt in last.said.members:
            group = self._groups[number]
            if number in last.inside and (group.stage, group.started) != (Stage.RUN, attempt):
                del last.inside[number]
                self._cancel(last, f"{group.name} has failed")
        left = [number for number, ranks in last.inside.items() if not ranks]
        if last.failure or len(left) == len(last.inside):
            for number in [n for n in left if last.failure and len(last.tallies.get(n, ())) > 1]:
                del last.inside[number]
                self._groups[number].stop(now, planned="a lost peer left its ranks out of step")
            self._conclude(last, [number for number in left if number in last.inside])
        elif last.stuck and all(ranks <= last.stuck for ranks in last.inside.values()):
            self._cancel(last, "all of its ranks were waiting in collectives")
            self._follow(last, now)

    def _cancel(self, last: _Round, why: str) -> None:
        if not last.failure:
            last.failure = why
            self._tell(last, m.Cancel(last.said.serial, why))

    def _tell(self, last: _Round, message: m.Message) -> None:
        for number in last.inside:
            self._groups[number].crew.broadcast(message)

    def _conclude(self, last: _Round, numbers: Iterable[int]) -> None:
        """A group hears only once all its ranks have left the block, so that they stay in step."""
        for number in numbers:
            del last.inside[number]
            self._groups[number].crew.broadcast(m.Outcome(last.said.serial, last.failure))

    def _awaited(self, kind: m.RoundKind) -> set[Group]:
        if last := self._last.get(kind):
            groups = ((self._groups[number], attempt) for number, attempt in last.said.members)
            up = (g for g, attempt in groups if (g.stage, g.started) == (Stage.RUN, attempt))
            return {group for group in up if not group.is_returning}
        return {
            group
            for group in self._groups
            if kind.takes(group.name.role)
            and group.stage not in (Stage.RETURNED, Stage.FAILED)
            and not group.is_vacant
            and not (group.stage is Stage.RUN and group.is_returning)
        }

    def _begin(self, kind: m.RoundKind, groups: list[Group]) -> None:
        self._serial += 1
        members, last = (
            tuple((group.number, group.started) for group in groups),
            self._last.get(kind),
        )
        served = last.served if last else {one for one in members if not one[1]}
        same = last and not last.failure and last.said.members == members
        said = m.Round(
            self._serial,
            kind,
            members,
            tuple(one[0] for one in members if one not in served),
            tuple(group.number for group in self._groups if group.stage is Stage.RETURNED),
            last.said.built if last and same else self._serial,
            groups[0].store,
        )
        self._last[kind] = _Round(said, {group.number: set(group.table.active) for group in groups})
        for group in groups:
            del self._asks[group.number]
            group.crew.broadcast(said)

    def _break_deadlock(
        self,
        asking: Mapping[m.RoundKind, list[Group]],
        awaited: Mapping[m.RoundKind, set[Group]],
        now: float,
    ) -> None:
        """A round is blocked for good if it awaits a group that waits for another such round.

        A restart can put a group out of phase, and one round then begins without it.
        """
        blocked = set(asking)
        while True:
            waiting = {group for kind in blocked for group in asking[kind]}
            if (still := {kind for kind in blocked if awaited[kind] & waiting}) == blocked:
                break
            blocked = still
        if blocked and any(group.started > 0 for group in self._groups):
            ready = [kind for kind in asking if kind in blocked and awaited[kind] <= waiting]
            for kind in sorted(ready, key=lambda k: (not k.roles, len(k.roles)))[:1]:
                self._begin(kind, asking[kind])
        elif blocked:
            names = ", ".join(sorted(str(group.name) for group in waiting)[:8])
            self._refuse(f"{names} wait for each other, since they call", blocked, now)

    def _refuse(self, who: str, kinds: Iterable[m.RoundKind], now: float) -> None:
        calls = " and ".join(sorted(set(map(str, kinds))))
        self._election.end("error", f"{who} {calls}. Give them the same arguments", now)
