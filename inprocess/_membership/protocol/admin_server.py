"""Serves processes that are not in the job: the launchers of lost ranks, and operators."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence

from msgspec.structs import replace

from inprocess._membership.protocol import messages as m
from inprocess._membership.protocol.accounts import larger
from inprocess._membership.protocol.attempts.replica_group import Group
from inprocess._membership.protocol.election import Election
from inprocess._membership.protocol.health import Health
from inprocess._membership.protocol.ledger import Ledger
from inprocess._membership.protocol.planned_restarts import Drains
from inprocess._membership.protocol.reasons import Reason

_LONGEST_ANSWER = 3.0
"""`status` waits for each rank that runs the function, unless one is frozen or holds the GIL."""


class AdminServer:
    """Answers `status` and `drain`, and tells launchers of the successors and the verdict."""

    def __init__(self, election: Election, ledger: Ledger, drains: Drains) -> None:
        self.due = math.inf
        self._alive: dict[int, m.Alive] = {}
        self._unheard: set[int] = set()
        self._ledger = ledger
        self._election, self._drains, self._post = election, drains, election.post
        self._requests: dict[int, m.AdminRequest] = {}
        self._line: tuple[m.Peer, ...] = ()

    def receive(
        self, link: int, request: m.AdminRequest, now: float, running: Iterable[int]
    ) -> None:
        if not self._election.take_caller(link):
            return
        if self._election.verdict:
            self._election.send_verdict(link, request.slot if isinstance(request, m.Watch) else -1)
            return
        self._requests[link] = request
        if self._line:
            self._post.send(link, m.Update(self._line, (), None))
        if isinstance(request, m.Drain):
            self._answer(link, self._drains.request(request))
        elif isinstance(request, m.Died):
            self._answer(link, m.Notice("is noted", "done"))
        elif isinstance(request, m.Ask) and self.due == math.inf:
            self._alive, self._unheard = {}, self._election.quorum.links.keys() & running
            self.due = now + _LONGEST_ANSWER * bool(self._unheard)
            self._election.quorum.broadcast(m.Beat(asks=True))

    def hear(self, rank: int, alive: m.Alive, now: float) -> None:
        self._alive[rank] = alive
        self._unheard.discard(rank)
        if not self._unheard and self.due < math.inf:
            self.due = now

    def answer_askers(self, groups: Sequence[Group], activity: Callable[[Group], str]) -> None:
        election, self.due = self._election, math.inf
        ranks = _rows(election, self._ledger, self._alive, groups)
        rows = tuple(_group_row(group, activity(group), self._alive) for group in groups)
        accounts = tuple(group.account for group in groups)
        attempt = max((row.attempt for row in rows), default=0)
        phases = [row.phase for row in rows] or ["choosing a coordinator"]
        phase = "running" if "running" in phases else phases[0]
        rows = rows if groups and groups[0].title else ()
        outages = [word.outage for word in self._alive.values()]
        outage = max(outages, key=lambda phases: (len(phases), sum(phases.values())), default={})
        for link in [
            link for link, request in self._requests.items() if isinstance(request, m.Ask)
        ]:
            del self._requests[link]
            leader = m.slot(election.me.rank)
            self._post.send(link, m.Survey(attempt, phase, leader, ranks, outage, rows, accounts))

    def figures(self, groups: Sequence[Group], before: m.Figures | None) -> m.Figures:
        """No counter is below its value `before`."""
        found = [group.figures() for group in groups]
        for number, old in enumerate(before.groups if before else ()):
            account, restarts = found[number].account, larger(found[number].restarts, old.restarts)
            newer = max(account, old.account, key=lambda account: account.at)
            found[number] = replace(
                found[number],
                account=newer.at_least(account).at_least(old.account),
                restarts=restarts,
            )
        rows = _rows(self._election, self._ledger, {}, groups)
        ranks = Counter((row.role, row.health) for row in rows)
        return m.Figures(tuple(found), tuple((*key, count) for key, count in sorted(ranks.items())))

    def watched(self) -> set[int]:
        """The launch ranks whose launchers are following the job."""
        return {r.slot for r in self._requests.values() if isinstance(r, m.Watch)}

    def lost(self, link: int) -> None:
        self._requests.pop(link, None)

    def informed(self, line: tuple[m.Peer, ...]) -> None:
        if line != self._line:
            self._line = line
            for link in self._requests:
                self._post.send(link, m.Update(line, (), None))
        for link, request in list(self._requests.items()):
            if isinstance(request, m.Drain) and not self._drains.ranks_on(request.host):
                self._answer(link, m.Notice("is out of the job", "done"))

    def close(self, expected: Iterable[int]) -> None:
        """A launcher whose rank has only just died is given time to come and ask."""
        self._election.expect(expected)
        while self._requests:
            link, request = self._requests.popitem()
            self._election.send_verdict(link, request.slot if isinstance(request, m.Watch) else -1)

    def _answer(self, link: int, notice: m.Notice) -> None:
        self._post.send(link, notice)
        if notice.outcome:
            del self._requests[link]


def _group_row(group: Group, phase: str, alive: Mapping[int, m.Alive]) -> m.GroupRow:
    steps = (alive[rank].step for rank in group.table.active & alive.keys())
    step = max((step for step in steps if step is not None), default=None)
    return m.GroupRow(str(group.name), max(group.started, 0), phase, step)


def _rows(
    election: Election, ledger: Ledger, alive: Mapping[int, m.Alive], groups: Sequence[Group]
) -> tuple[m.Row, ...]:
    table, present = election.table, election.quorum.links
    placements = {
        rank: placement
        for group in groups
        for placement, rank in enumerate(group.table.order)
        if rank in group.table.active
    }
    names = {rank: group.title or None for group in groups for rank in group.table.order}
    slow = {rank: how for group in groups for rank, how in group.stragglers.slow.items()}
    holders = {slot: r for slot, r in table.holders().items() if r not in table.lost}
    hosts = table.former_hosts | {m.slot(r): p.host for r, p in table.peers.items()}

    def row(slot: int) -> m.Row:
        rank, entry = holders.get(slot, -2), ledger[slot]
        peer, word = table.peers.get(rank), alive.get(rank) if rank in placements else None
        role = "active" if rank in placements else "spare"
        finding = loss.text if (loss := ledger.leaving.get(rank)) else entry.finding
        if rank in present and loss and loss.reason is Reason.DRAINED:
            finding = "is to be drained"
        elif rank in present and loss and loss.reason is Reason.SLOW:
            finding = "is to be evicted"
        return m.Row(
            launch_rank=slot,
            rank=placements.get(rank),
            host=peer.host if peer else hosts.get(slot),
            pid=peer.pid if peer else None,
            role=role if rank in present else "missing" if slot in holders else "lost",
            health="SLOW" if rank in slow and entry.health is Health.HEALTHY else entry.health.name,
            finding=finding,
            replacements=entry.replacements,
            step=word.step if word else None,
            idle=round(word.idle, 3) if word and word.idle < m.LONGEST_IDLE else None,
            miscomputed=entry.miscomputed,
            group=names.get(rank),
            slowness=slow.get(rank),
        )

    return tuple(map(row, sorted(holders.keys() | hosts.keys())))
