"""The rank policy of a verified run, under which a fault changes no rank's number."""

import json
from typing import ClassVar

import attrs

from inprocess.rank_assignment._chain import Chain
from inprocess.rank_assignment._roster import RankAssignment, Roster
from inprocess.state import State


@attrs.frozen
class WithOneSpare(RankAssignment):
    """Lets the script's policies place the first `nproc` processes, and then only fills gaps.

    They never see the process that `verify` adds, nor the loss, after which they might drop a
    whole group of ranks.
    """

    keys_are_fixed: ClassVar[bool] = True

    script: Chain
    nproc: int

    def keys(self, state: State) -> tuple[str, ...]:
        if state.initial_rank == self.nproc:
            return ()
        without = attrs.evolve(state, world_size=self.nproc, initial_world_size=self.nproc)
        return (json.dumps(self.script.keys(without)),)

    def __call__(self, roster: Roster) -> Roster:
        if not roster.previous:
            return roster.seat(self._first(roster))
        spares = sorted(set(roster.healthy) - set(roster.previous))
        if len(spares) < len(roster.lost.intersection(roster.previous)):
            raise ValueError("more ranks were lost than there are spares")
        return roster.seat(spares.pop() if who in roster.lost else who for who in roster.previous)

    def _first(self, roster: Roster) -> tuple[int, ...]:
        theirs = [who for who in range(self.nproc) if who not in roster.lost]
        keys = {who: tuple(map(tuple, json.loads(roster.keys[who][0]))) for who in theirs}
        hosts = {who: roster.hosts[who] for who in theirs}
        return self.script.assign(Roster(theirs, hosts=hosts), keys).active
