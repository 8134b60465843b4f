"""Serves processes that are not in the job: the launchers of lost ranks, and operators."""

import math
from collections.abc import Iterable

from inprocess._membership.protocol import messages as m
from inprocess._membership.protocol import survey
from inprocess._membership.protocol.election import Office
from inprocess._membership.protocol.ledger import Register
from inprocess._membership.protocol.planned_restarts import Steward

_ANSWER_TIME = 0.25


class Desk:
    def __init__(self, office: Office, register: Register, steward: Steward) -> None:
        self.due = math.inf
        self.alive: dict[int, m.Alive] = {}
        self._register = register
        self._office, self._steward, self._post = office, steward, office.post
        self._visits: dict[int, m.Visit] = {}
        self._line: tuple[m.Peer, ...] = ()

    def receive(self, link: int, visit: m.Visit, now: float) -> None:
        if not self._office.take_caller(link):
            return
        if self._office.verdict:
            self._office.see_out(link, visit.slot if isinstance(visit, m.Watch) else -1)
            return
        self._visits[link] = visit
        if self._line:
            self._post.send(link, m.Update(self._line, (), None))
        if isinstance(visit, m.Drain):
            self._answer(link, self._steward.drain(visit, now))
        elif isinstance(visit, m.Ask) and self.due == math.inf:
            self.due, self.alive = now + _ANSWER_TIME, {}
            self._office.electorate.broadcast(m.Beat(asks=True))

    def answer_askers(self, attempt: int, phase: str) -> None:
        office, self.due = self._office, math.inf
        ranks = survey.rows(office, self._register, self.alive)
        for link in [link for link, visit in self._visits.items() if isinstance(visit, m.Ask)]:
            del self._visits[link]
            self._post.send(link, m.Survey(attempt, phase, m.slot(office.me.rank), ranks))

    def lost(self, link: int) -> None:
        self._visits.pop(link, None)

    def briefed(self, line: tuple[m.Peer, ...]) -> None:
        if line != self._line:
            self._line = line
            for link in self._visits:
                self._post.send(link, m.Update(line, (), None))
        for link, visit in list(self._visits.items()):
            if isinstance(visit, m.Drain) and not self._steward.ranks_on(visit.host):
                self._answer(link, m.Notice("is out of the job", "done"))

    def close(self, expected: Iterable[int]) -> None:
        """A launcher whose rank has only just died is given time to come and ask."""
        self._office.expect(expected)
        while self._visits:
            link, visit = self._visits.popitem()
            self._office.see_out(link, visit.slot if isinstance(visit, m.Watch) else -1)

    def _answer(self, link: int, notice: m.Notice) -> None:
        self._post.send(link, notice)
        if notice.outcome:
            del self._visits[link]
