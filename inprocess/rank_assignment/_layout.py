"""The shape of a model-parallel replica, and the policy that keeps replicas whole."""

from collections import Counter, defaultdict, deque
from collections.abc import Mapping
from typing import Literal, NamedTuple

import attrs

from inprocess._text.values import at_least
from inprocess.rank_assignment._roster import RankAssignment, Roster

Axis = Literal["dp", "pp", "cp", "tp"]
_Seats = list[int | None]


class Coordinates(NamedTuple):
    """A rank's place along each axis of a `Layout`."""

    dp: int
    pp: int
    cp: int
    tp: int


@attrs.frozen(kw_only=True)
class Layout(RankAssignment):
    """One replica. From outermost to innermost, ranks are ordered by DP, PP, CP and TP.

    As a policy it activates whole replicas only. Spares fill holes; when they are too few, broken
    replicas are dissolved, the highest first. Where it can, a rank keeps its place in a replica.
    """

    tp: int = attrs.field(default=1, validator=at_least(1))
    pp: int = attrs.field(default=1, validator=at_least(1))
    cp: int = attrs.field(default=1, validator=at_least(1))
    tp_on_one_host: bool = False

    @property
    def replica_size(self) -> int:
        """The number of ranks in one replica."""
        return self.tp * self.pp * self.cp

    def coordinates(self, rank: int) -> Coordinates:
        """The place of `rank` along each axis."""
        stage, tp = divmod(rank, self.tp)
        stage, cp = divmod(stage, self.cp)
        return Coordinates(*divmod(stage, self.pp), cp, tp)

    def group(self, axis: Axis, rank: int, world_size: int) -> tuple[int, ...]:
        """The ranks that differ from `rank` along `axis` alone."""
        if world_size % self.replica_size:
            raise ValueError(
                f"{world_size} ranks do not make whole replicas of {self.replica_size}. "
                f"Give the layout to the wrapper too: Wrapper(rank_assignment={self})."
            )
        stride, size = {
            "dp": (self.replica_size, world_size // self.replica_size),
            "pp": (self.tp * self.cp, self.pp),
            "cp": (self.tp, self.cp),
            "tp": (1, self.tp),
        }[axis]
        first = rank - stride * getattr(self.coordinates(rank), axis)
        return tuple(range(first, first + stride * size, stride))

    def __call__(self, roster: Roster) -> Roster:
        hosts = {who: roster.hosts[who] if self.tp_on_one_host else "" for who in roster.active}
        room = Counter({host: n // self.tp for host, n in Counter(hosts.values()).items()})
        seats = self._keep(roster, hosts, room.total() // (self.pp * self.cp))
        homes = self._house(seats, hosts, room)
        seated = set(seats)
        pool = [who for who in roster.active if who not in seated]
        pool.sort(key=set(roster.previous).__contains__)
        return roster.seat(self._fill(seats, homes, pool, hosts, roster.last_ranks))

    def _keep(self, roster: Roster, able: Mapping[int, str], count: int) -> _Seats:
        """The seats of `count` replicas: the whole ones, then the lowest broken, then new ones."""
        size = self.replica_size
        seats = [who if who in able else None for who in roster.previous]
        seats += [None] * (-len(seats) % size)
        replicas = [seats[start : start + size] for start in range(0, len(seats), size)]
        kept = sorted(range(len(replicas)), key=lambda index: None in replicas[index])[:count]
        seats = [who for index in sorted(kept) for who in replicas[index]]
        return seats + [None] * (count * size - len(seats))

    def _house(self, seats: _Seats, hosts: Mapping[int, str], room: Counter[str]) -> list[str]:
        """Gives each TP group a host with room for it, and unseats ranks that are elsewhere."""
        groups = [range(start, start + self.tp) for start in range(0, len(seats), self.tp)]
        homes: dict[range, str] = {}
        for group in sorted(groups, key=lambda group: sum(seats[seat] is None for seat in group)):
            present = {seat: hosts[who] for seat in group if (who := seats[seat]) is not None}
            if (home := next((host for host in present.values() if room[host]), None)) is not None:
                homes[group] = home
                room[home] -= 1
            for seat, host in present.items():
                seats[seat] = seats[seat] if host == home else None
        free = room.elements()
        return [homes[group] if group in homes else next(free) for group in groups]

    def _fill(
        self,
        seats: _Seats,
        homes: list[str],
        pool: list[int],
        hosts: Mapping[int, str],
        last_ranks: Mapping[int, int],
    ) -> list[int]:
        """First with ranks that held that place, then with those that hold none, then with any."""
        size, taken = self.replica_size, set[int]()
        queues: dict[tuple[str, int | str], deque[int]] = defaultdict(deque)
        for who in pool:
            queues[hosts[who], last_ranks[who] % size if who in last_ranks else "new"].append(who)
            queues[hosts[who], "any"].append(who)
        for choice in (None, "new", "any"):
            for seat in range(len(seats)):
                queue = queues[homes[seat // self.tp], choice or seat % size]
                while seats[seat] is None and queue:
                    if (who := queue.popleft()) not in taken:
                        seats[seat] = who
                        taken.add(who)
        return [who for who in seats if who is not None]
