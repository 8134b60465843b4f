"""How a launcher knows the state of its job: from all its ranks, or from the coordinator."""

from collections.abc import Sequence

from msgspec.structs import replace

from inprocess._membership.protocol import messages as m
from inprocess._membership.transport.admin_client import AdminClient
from inprocess._membership.transport.job_address import JobAddress
from inprocess.cli._child import Child
from inprocess.exception import JobStopped


class WholeJob:
    """Every rank is a child. `children` is the launcher's own list, oldest first."""

    watching = False

    def __init__(self, children: Sequence[Child]) -> None:
        self._children = children

    def goes_on(self) -> bool:
        """Whether a member is left that may yet need a replacement."""
        members = [child for child in self._children if child.code is None and belongs(child)]
        return bool(members) and not self.is_complete()

    def is_complete(self) -> bool:
        finishers = self._finishers()
        return bool(finishers) and all(child.code is not None for child in finishers or ())

    def job_address(self) -> JobAddress | None:
        running = [child.status for child in self._children if child.code is None]
        if not (cards := [status.job_address for status in running if status.job_address]):
            return None
        newest = max(cards, key=lambda job_address: job_address.call)
        line = {
            peer.rank: peer
            for job_address in cards
            if job_address.call == newest.call
            for peer in job_address.line
        }
        return replace(newest, line=tuple(line.values()))

    def exit_code(self) -> int:
        """Ranks that the job went on without do not count. All that finished it must exit 0."""
        finishers = self._finishers()
        newest = {child.rank: child for child in self._children if belongs(child)}
        failed = [child.code for child in finishers or newest.values() if child.code]
        if not failed and finishers != []:
            return 0
        return max((code for code in failed if code > 0), default=1)

    def _finishers(self) -> list[Child] | None:
        """Who completed the last wrapped call that any rank entered; `None` if none entered one."""
        standings = {child: child.status for child in self._children}
        if not (last := max(status.calls for status in standings.values())):
            return None
        return [c for c, s in standings.items() if (s.calls, s.outcome) == (last, "completed")]


class OneRank:
    """Some other launcher started the other ranks. While ours is lost, we watch in its place."""

    def __init__(self, children: Sequence[Child]) -> None:
        self._children = children
        self._client: AdminClient | None = None
        self._watched: Child | None = None
        self._code: int | None = None

    @property
    def watching(self) -> bool:
        return self._client is not None

    def goes_on(self) -> bool:
        child = next(child for child in reversed(self._children) if belongs(child))
        status = child.status
        if child.code is None:
            self._stop_watching()
            return True
        if child is not self._watched:
            self._stop_watching()
            self._watched, self._code = child, None
            if status.job_address and status.outcome in ("", "refused", "recycled"):
                self._client = AdminClient(status.job_address, m.Watch(child.rank))
        self._listen()
        return self.watching

    def is_complete(self) -> bool:
        return False

    def job_address(self) -> JobAddress | None:
        return self._client.job_address if self._client else None

    def exit_code(self) -> int:
        code = (self._watched or self._children[-1]).code or 0
        return self._code if self._code is not None else code if code >= 0 else 128 - code

    def _listen(self) -> None:
        if client := self._client:
            said = client.listen(0)
            verdict = next((word for word in said if isinstance(word, m.Verdict)), None)
            if verdict or client.lost:
                stopped = isinstance(verdict, m.End) and verdict.kind == "stop"
                self._code = (
                    0 if isinstance(verdict, m.Release) else JobStopped.code if stopped else 1
                )
                self._stop_watching()

    def _stop_watching(self) -> None:
        if self._client:
            self._client.close()
        self._client = None


def belongs(child: Child) -> bool:
    """A replacement that has not been let in has no part in the job's outcome."""
    return not child.replaces or child.status.joined
