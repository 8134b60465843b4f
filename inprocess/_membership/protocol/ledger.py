"""The coordinator's ledger of health, and the ranks that must leave at the next roster."""

from collections.abc import Iterable

from msgspec.structs import replace

from inprocess._membership.protocol import messages as m
from inprocess._membership.protocol.election import Election
from inprocess._membership.protocol.health import RECYCLED, Entry, Event, Health, Thresholds, after
from inprocess._membership.protocol.ladder import MISCOMPUTES


class Ledger:
    """The health of each launch rank."""

    def __init__(self, election: Election, limits: Thresholds) -> None:
        view = election.view
        self.entries = dict(view.ledger)
        """By launch rank. One that has never had anything to report is not listed."""
        self.drained, self.kept = set(view.drained), set(() if election.rendezvous else view.kept)
        """The hosts that must stay out, and the vacant ranks whose launchers await the verdict."""
        self.leaving = dict(view.leaving)
        """Live processes that the next roster omits, and why."""
        self.draining: set[int] = set()
        """The processes whose GPUs ask to be drained. Each says so to every coordinator."""
        self._election, self._table, self._limits = election, election.table, limits
        self._failed: dict[tuple[m.Scope, str], str] = {}
        self._replacements = {slot: r for slot, r in self._table.holders().items() if r != slot}
        for slot, entry in view.ledger.items():
            if entry.health is Health.RESTARTING:  # The applicant will apply here anew.
                self.note(slot, Event.LOST)

    def __getitem__(self, slot: int) -> Entry:
        return self.entries.get(slot) or Entry()

    def add_to(self, view: m.View) -> m.View:
        drained, kept = tuple(sorted(self.drained)), tuple(sorted(self.kept))
        entries, leaving = dict(self.entries), dict(self.leaving)
        return replace(view, ledger=entries, drained=drained, kept=kept, leaving=leaving)

    def note(self, slot: int, event: Event, finding: str = "") -> Entry:
        self.entries[slot] = after(self[slot], event, self._limits, finding)
        return self.entries[slot]

    def died(self, rank: int, loss: m.Loss) -> None:
        """A successor hears of old deaths again, also of those that were made good since."""
        self.leaving.pop(rank, None)
        if self._replacements.get(slot := m.slot(rank), rank) != rank:
            return
        if loss.text == MISCOMPUTES:
            self.note(slot, Event.RETIRED, loss.text)
        elif not self[slot].health.absent:
            self.note(slot, Event.LOST, loss.text)
            self.kept.update([slot] if self._table.peers[rank].kept else [])

    def admitted(self, peer: m.Peer) -> None:
        self.note(m.slot(peer.rank), Event.ADMITTED)
        self._table.peers[peer.rank] = peer
        self._table.order.append(peer.rank)
        self._replacements[m.slot(peer.rank)] = peer.rank
        self.kept.discard(m.slot(peer.rank))

    def recycled(self) -> list[int]:
        """The launch ranks whose fresh processes have yet to join."""
        return [s for s, e in self.entries.items() if e.health.absent and e.finding == RECYCLED]

    def give_up_on(self, slots: Iterable[int]) -> None:
        for slot in slots:
            self.entries[slot] = replace(self[slot], finding="left, and no fresh process came")

    def started(self) -> bool:
        """Returns whether anything changed."""
        self._failed.clear()
        stale = [slot for slot, entry in self.entries.items() if entry.health is Health.STALE]
        for slot in stale:
            self.note(slot, Event.STARTED)
        return bool(stale)

    def checked(self, rank: int, checked: m.Checked) -> None:
        """Each rank counts its own probes, so that no result is lost with a coordinator."""
        peers, slot, theirs = self._table.peers, m.slot(rank), checked.entry
        self.draining.update([rank] * checked.drain)
        if theirs.health is Health.DEAD:
            self.leaving.setdefault(rank, f"failed a health check: {theirs.finding}")
        elif not (mine := self[slot]).health.absent:
            health = Health.STALE if mine.health is Health.STALE else theirs.health
            self.entries[slot] = replace(theirs, health=health, replacements=mine.replacements)
        if (scope := checked.scope) != "rank":
            text = f"is out with its {scope}, which failed a health check: {theirs.finding}"
            self._failed[scope, getattr(peers[rank], scope)] = text
            for other in peers.keys() & self._election.quorum.voters:
                self.joined(peers[other])

    def joined(self, peer: m.Peer) -> None:
        """It may come to a rendezvous after its host or task has failed."""
        for (scope, name), text in self._failed.items():
            if getattr(peer, scope) == name:
                self.leaving.setdefault(peer.rank, text)
