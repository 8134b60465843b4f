"""Serves processes that are not in the job: the launchers of lost ranks, and operators."""

from collections.abc import Iterable

from inprocess._membership import messages as m
from inprocess._membership.office import Office
from inprocess._membership.steward import Steward


class Desk:
    def __init__(self, office: Office, steward: Steward) -> None:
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
