"""Shares a job's processes out among its replica groups, and decides when too few are left."""

import itertools
from collections.abc import Iterable, Mapping, Set
from typing import TYPE_CHECKING

import attrs
from msgspec.structs import replace

from inprocess._membership.protocol import messages as m
from inprocess._membership.protocol.attempts.replica_group import Group, Stage
from inprocess._membership.protocol.attempts.waits import Extensions
from inprocess._membership.protocol.quorum import Barrier, Crew
from inprocess._membership.protocol.rank_table import RankTable
from inprocess._membership.protocol.reasons import Loss, Reason
from inprocess.rank_assignment._groups import ReplicaGroups, launch_ranks
from inprocess.rank_assignment._roster import Chain, Roster
from inprocess.rank_assignment._spares import TooFewRanks

if TYPE_CHECKING:
    from inprocess._membership.protocol.coordinator import Coordinator

NOBODY = -1
"""Holds the place of a process that was lent, or of whom nothing is known."""


@attrs.define(eq=False)
class GroupTable(RankTable):
    """One group's roster. It has a fixed size, and a spare only while that stands in for a rank."""

    pool: "Pool" = attrs.field(kw_only=True)
    number: int = attrs.field(kw_only=True)
    size: int = attrs.field(kw_only=True)

    def propose(self, chain: Chain, culprits: Set[int], without: Set[int] = frozenset()) -> Roster:
        """Survivors keep their ranks. A new process takes that of the one that it replaces."""
        seats, offered = self.order[: self.size], self.spares()
        vacant = [place for place, rank in enumerate(seats) if not self.pool.stays(rank)]
        if len(offered) < len(vacant):
            raise TooFewRanks
        heirs = {m.slot(rank): rank for rank in offered if rank in self.order}
        filled = {p: heirs.pop(m.slot(seats[p])) for p in vacant if m.slot(seats[p]) in heirs}
        rest = (rank for rank in offered if rank not in filled.values())
        filled |= {place: next(rest) for place in vacant if place not in filled}
        return Roster([filled.get(place, rank) for place, rank in enumerate(seats)])

    def adopt(self, roster: Roster) -> None:
        self.pool.seat(self, list(roster.active))

    def spares(self) -> list[int]:
        own = [rank for rank in self.order[self.size :] if self.pool.stays(rank)]
        return own + self.pool.offer(self.number)

    def borrow(self, spare: int | None) -> None:
        if spare is not None and spare in self.spares():
            self.pool.seat(self, [*self.order, spare])


class Pool:
    """The groups of a job that has `replica_groups`, and the spares, which belong to none.

    A role *needs* the `minimum` of its groups that lack the fewest ranks. Those come first, and
    lend nobody. Any other group that cannot be made whole lends its survivors.
    """

    def __init__(self, job: "Coordinator", plan: ReplicaGroups) -> None:
        self._job, self._election, self._plan = job, job.election, plan
        self._quorum, self._table, self._ledger = (
            job.election.quorum,
            job.election.table,
            job.ledger,
        )
        self.groups: list[Group] = []
        self.owners: dict[int, Group] = {}
        self._by_role: dict[str, list[Group]] = {}
        self._tables: list[GroupTable] = []
        self._said_vacant: set[Group] = set()
        self._expects = self._spares_state = bool(job.rules.replacement_wait or job.rules.respawns)
        """While a replacement may come, a survivor that remembers its group's state is not lent."""
        self._past = () if job.election.rendezvous else job.election.view.groups
        self.barrier = Barrier((), job.election.timing.barrier, "barrier_timeout")
        """For the spares that have yet to arrive."""
        self.extensions = Extensions(Crew(self._quorum, self.spares))

    def take_over(
        self, seats: Mapping[int, m.Seat], inherited: Mapping[int, int], now: float
    ) -> None:
        """Builds the groups from what every live process has said, and lets the sound ones run.

        The view may lack the last plan, but an attempt starts only once all its ranks know it.
        `inherited` has each group's last attempt, if a launcher has started all processes anew.
        """
        past, holders = self._past, self._table.holders()
        claims: dict[int, dict[int, m.Seat]] = {}
        for rank, seat in sorted(seats.items(), key=lambda it: (it[1].attempt, it[1].has_started)):
            claims.setdefault(seat.group, {})[rank] = seat
        for number, ranks in enumerate(launch_ranks(self._plan).values()):
            launched = tuple(holders.get(slot, NOBODY) for slot in ranks)
            first = m.GroupView(planned=inherited.get(number, -1), order=launched)
            view = past[number] if past else first
            order = [NOBODY if rank in seats else rank for rank in view.order]
            own = {} if view.over == "failed" else claims.get(number, {})
            attempt = max([seat.attempt for seat in own.values()] + [view.planned])
            for rank, seat in own.items():
                if seat.rank < len(ranks) or seat.attempt == attempt:
                    order += [NOBODY] * (seat.rank + 1 - len(order))
                    order[seat.rank] = rank
            running = {r: s.store for r, s in own.items() if s.store and s.attempt == attempt}
            if is_sound := running.keys() >= {*order[: len(ranks)]}:
                order = [rank for rank in order if rank in running]
            group = self._add(len(ranks), order, replace(view, started=attempt), now)
            if view.over == "failed":
                group.doom = m.End("abort", "it was given up")
                group.enter(Stage.FAILED, now)
            elif view.over or any(seat.has_completed for seat in own.values()):
                group.enter(Stage.RETURNED, now)
            elif is_sound:
                group.store = running[order[0]]
                group.run(now)
        for rank, seat in seats.items():
            group = self.groups[seat.group]
            if seat.is_running and (
                self.owners.get(rank) is not group or group.stage is Stage.GATHER
            ):
                self._quorum.send(rank, m.Stop(loss=True))
        self.barrier.awaited = self.spares()
        self.barrier.start_clock(now)

    def _add(self, size: int, order: list[int], view: m.GroupView, now: float) -> Group:
        job, number = self._table, len(self.groups)
        order = [r if r in job.peers and r not in self.owners else NOBODY for r in order]
        exchanged = view.exchanged if {*(view.exchanged or ())} <= {*order} else None
        shared = job.peers, job.keys, job.lost, job.last_ranks, job.former_hosts
        table = GroupTable(
            order, set(order[:size]), *shared, exchanged, pool=self, number=number, size=size
        )
        group = Group(self._job, number, table, Crew(self._quorum, lambda: table.order), view, now)
        self.groups.append(group)
        self._tables.append(table)
        self._by_role.setdefault(group.name.role, []).append(group)
        self.owners |= {rank: group for rank in order if rank != NOBODY}
        return group

    def views(self) -> tuple[m.GroupView, ...]:
        def view(group: Group) -> m.GroupView:
            over = group.stage.value if group.stage in (Stage.RETURNED, Stage.FAILED) else ""
            order, exchanged = tuple(group.table.order), group.table.exchanged
            return replace(group.view(), order=order, exchanged=exchanged, over=over)

        return tuple(map(view, self.groups)) or self._past

    def spares(self) -> set[int]:
        return self._quorum.voters - self.owners.keys()

    def stays(self, rank: int, without: Set[int] = frozenset()) -> bool:
        going = rank in without or rank in self._ledger.leaving or rank in self._election.dismissed
        return rank in self._quorum.voters and not going

    def admit(self, rank: int) -> Group | None:
        """Gives a new process to the group that has lost the one before it, if that still waits."""
        for group in self.groups:
            if group.stage is Stage.GATHER and m.slot(rank) in self._lost_slots(group):
                group.table.order.append(rank)
                self.owners[rank] = group
                return group
        return None

    def offer(self, number: int) -> list[int]:
        """The processes that a group may take. Those that remember something come last."""
        needed, group = self._needed(), self.groups[number]
        lenders = [g for g in self.groups if g.is_vacant and g not in needed and g is not group]
        lent = [rank for lender in lenders for rank in lender.table.order]
        found = [
            rank
            for rank in [*sorted(self.spares(), key=m.slot), *lent]
            if self.stays(rank) and rank in self._job.arrived and rank in self._quorum.links
        ]
        found.sort(key=self._holds_state)
        if self._spares_state:
            found = [rank for rank in found if not self._holds_state(rank)]
        reserved = 0 if group in needed else sum(needed.values())
        return found[: max(len(found) - reserved, 0)]

    def seat(self, table: GroupTable, order: list[int]) -> None:
        group = self.groups[table.number]
        for rank in set(table.order).difference(order):
            self.owners.pop(rank, None)
        for rank in set(order).difference(table.order):
            if lender := self.owners.get(rank):
                lender.table.order = [NOBODY if r == rank else r for r in lender.table.order]
                lender.table.active.discard(rank)
                lender.extensions.set(rank, 0)
            self.owners[rank] = group
            group.extensions.tell(rank)
        table.order, table.active = order, set(order[: table.size])
        self._said_vacant.discard(group)
        self._spares_state = self._expects
        if self._election.settled:
            self._table.forget(self._table.lost.keys() - self.owners.keys())

    def can_do_without(self, ranks: Set[int]) -> bool:
        """Whether every role would still reach its minimum."""
        needed = self._needed(ranks)
        broken = (g for g in self.groups if g not in needed and self._lacks(g, ranks) > 0)
        free = itertools.chain(self.spares(), *(group.table.order for group in broken))
        return sum(self.stays(rank, ranks) for rank in free) >= sum(needed.values())

    def quit(self, group: Group, rank: int, end: m.End, now: float) -> None:
        """A rank has found that its group cannot go on. That is given up once it has unwound."""
        if not self._ends_job(group, end, now):
            group.doom = group.doom or end
            self._election.dismiss(rank, m.Out("discarded", Loss(Reason.GIVEN_UP, end.text)), now)
            group.stop(now, by=rank)

    def _ends_job(self, group: Group, end: m.End, now: float) -> bool:
        role = next(role for role in self._plan.roles if role.name == group.name.role)
        others = (other for other in self._by_role[role.name] if other is not group)
        if is_needed := sum(not other.doom for other in others) < role.minimum:
            self._election.conclude(replace(end, text=f"in {group.name}, {end.text}"), now)
        return is_needed

    def give_up(self, group: Group, end: m.End, now: float) -> None:
        """A group has reached a limit on its retries. Its processes become spares."""
        group.doom = end
        if self._ends_job(group, end, now):
            return
        self._job.note(f"{group.name} is given up, and the other groups go on: {end.text}")
        table, group.is_vacant = self._tables[group.number], False
        self.seat(table, [NOBODY] * table.size)
        group.enter(Stage.FAILED, now)
        self._job.send_contacts()

    def review(self, now: float) -> bool:
        """Ends the job if a role is short for good. Returns whether it is complete instead."""
        vacant = [group for group in self.groups if group.is_vacant]
        busy = [g for g in self.groups if g.stage not in (Stage.RETURNED, Stage.FAILED)]
        unsure = any(g.stage is Stage.GATHER and not g.is_vacant for g in busy)
        if unsure or self.barrier.awaited or (vacant and not self._election.settled):
            return False
        needed = self._needed() if vacant else {}
        for group in vacant:
            holds_up = group in needed or len(vacant) == len(busy)
            if not holds_up:
                group.vacancies.filled()
            if holds_up and not group.vacancies.await_lost(now) and group in needed:
                self._end_short(group, now)
                return False
            if group not in self._said_vacant:
                self._said_vacant.add(group)
                self._job.note(f"{group.name} waits for a replacement{_after(group)}")
        if len(vacant) < len(busy) or any(group.vacancies.due < float("inf") for group in vacant):
            return False
        if not any(group.stage is Stage.RETURNED for group in self.groups):
            self._election.end("abort", "no replica group is left", now)
            return False
        for group in vacant:
            self._job.note(f"the job completes without {group.name}, which found no replacement")
        return True

    def _end_short(self, group: Group, now: float) -> None:
        if self._spares_state:
            self._spares_state = False
            group.move_on(now)
        if not group.is_vacant:
            return
        if any(rank in self.owners for rank in self._ledger.leaving):
            return  # The rest of that group will be free.
        self._election.end(
            "abort",
            f"no spare is left to make {group.name} whole{_after(group)}, so its role is below its "
            "minimum. Launch more processes as spares, or set replacement_timeout",
            now,
        )

    def _holds_state(self, rank: int) -> bool:
        return rank in self.owners and self._job.arrivals[rank].report.remembers

    def _needed(self, without: Set[int] = frozenset()) -> dict[Group, int]:
        """Those groups, each with the number of ranks that it lacks."""
        needed: dict[Group, int] = {}
        for role in self._plan.roles:
            groups = (g for g in self._by_role[role.name] if g.stage is not Stage.FAILED)
            lacking = [(group, max(self._lacks(group, without), 0)) for group in groups]
            needed.update(sorted(lacking, key=lambda pair: pair[1])[: role.minimum])
        return needed

    def _lacks(self, group: Group, without: Set[int]) -> int:
        table = self._tables[group.number]
        staying = sum(self.stays(rank, without) for rank in table.order)
        return 0 if group.stage is Stage.RETURNED else table.size - staying

    def _lost_slots(self, group: Group) -> Iterable[int]:
        return (m.slot(rank) for rank in group.table.order if rank in self._table.lost)


def _after(group: Group) -> str:
    return f", after {group.cause.text}" if group.cause else ""
