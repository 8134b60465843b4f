"""Finds, with the other processes, the newest step that is whole, and this rank's note of it."""

import enum
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from inprocess.memory._capture.cache import Vault
from inprocess.memory._capture.objects import Objects
from inprocess.memory._capture.records import Note, Parcel, Path, dotted
from inprocess.memory._capture.snapshot import Frame
from inprocess.memory._replication.peers import Peers
from inprocess.memory._restore import local_state
from inprocess.memory._restore.choice import Catalogue, Holding, Inventory, Source, catalogues


class Quality(enum.IntEnum):
    LOST = 0
    PATCHED = 1
    """Nothing is missing but some rank's buffers or random generators."""
    EXACT = 2


class Verdict(NamedTuple):
    quality: Quality = Quality.EXACT
    remark: str = ""


class Find(NamedTuple):
    catalogue: Catalogue
    parcel: Parcel | None
    """This rank's note and the list of its weights. A spare has none."""
    verdicts: list[Verdict]

    @property
    def quality(self) -> Quality:
        return min(verdict.quality for verdict in self.verdicts)


class Wants(NamedTuple):
    """An active rank's objects, and their note as the function has just built them."""

    objects: Objects
    fresh: Note


class Search:
    """All of `peers` make one. They reach the same result."""

    def __init__(self, peers: Peers, vault: Vault, mine: Inventory, wants: Wants | None) -> None:
        self.peers, self._vault, self._wants = peers, vault, wants
        self.inventories = peers.gather(mine, Inventory)
        self.finds: list[Find] = []
        self.catalogues = catalogues(self.inventories)
        for catalogue in self.catalogues:
            self.finds.append(self._examine(catalogue))
            if self.finds[-1].quality is Quality.EXACT:
                break
        usable = [find for find in self.finds if find.quality is not Quality.LOST]
        self.best = max(usable, key=lambda find: find.quality, default=None)

    def make_up(
        self, rank: int, own: Parcel | None, donors: Sequence[Parcel], parts: int, new: bool
    ) -> tuple[Note, Verdict]:
        """The note of a rank that committed none. It is `new` if that world had no such rank."""
        assert self._wants
        objects, fresh = self._wants
        if own and own.prelude:
            note, doubtful = local_state.complete(own.prelude, donors)
            why = f"rank {rank} failed between optimizer.step() and commit()"
        else:
            first = self.inventories[rank % parts].fresh or {}
            note, doubtful = local_state.borrow(
                donors, fresh, first, lambda p: p[0] in objects.modules
            )
            why = f"rank {rank}'s own state was lost with its copy"
        if new or (own and not doubtful):
            return note, Verdict()
        vital = {p for p in doubtful if p[0] not in objects.generators | objects.modules.keys()}
        quality = Quality.LOST if vital else Quality.PATCHED
        return note, Verdict(quality, f"{why}, so {_list(vital or doubtful)} cannot be known")

    def _examine(self, catalogue: Catalogue) -> Find:
        rank, generation = self.peers.rank, catalogue.generation
        if not self._wants:
            self._fetch(catalogue, [])
            return Find(catalogue, None, self.peers.gather(Verdict(), Verdict))
        mine = catalogue.own(rank)
        others = [] if mine and mine[1].committed else catalogue.donors(rank)
        listing, own, *donors = self._fetch(catalogue, [catalogue.listing(rank), mine, *others])
        if own and own.note is not None:
            note, verdict = own.note, Verdict()
        else:
            new = rank >= generation.size
            note, verdict = self.make_up(rank, own, donors, generation.parts, new)
        if verdict.quality is Quality.EXACT and mine and mine[0] != rank:
            self._vault.add(Frame(Parcel(generation, rank, note)))  # Its keeper may be lost next.
        parcel = Parcel(generation, rank, note, entries=listing.entries)
        return Find(catalogue, parcel, self.peers.gather(verdict, Verdict))

    def _fetch(self, catalogue: Catalogue, sources: list[Source | None]) -> list[Any]:
        asked: dict[int, set[int]] = defaultdict(set)
        for process, holding in filter(None, sources):
            asked[process].add(holding.rank)
        replies = {
            process: {rank: self._vault.get(catalogue.generation, rank).parcel for rank in ranks}
            for process, ranks in self.peers.exchange(asked, set[int]).items()
        }
        got = self.peers.exchange(replies, dict[int, Parcel])
        return [source and got[source[0]][source[1].rank] for source in sources]


def inventory(vault: Vault, host: str, fresh: Note | None = None) -> Inventory:
    sums = None if fresh is None else local_state.checksums(fresh)
    holdings = [*map(_holding, vault.frames())]
    return Inventory(host, holdings, vault.committed, vault.witness, vault.updated, sums)


def _holding(frame: Frame) -> Holding:
    parcel = frame.parcel
    families = list({entry.share.family for entry in frame.entries.values()})
    return Holding(
        parcel.generation,
        parcel.rank,
        committed=parcel.note is not None,
        has_prelude=parcel.prelude is not None,
        families=None if parcel.entries is None else families,
        shares=list(frame.shares()),
        on_host=frame.buffer is not None,
    )


def _list(paths: set[Path]) -> str:
    names = sorted(map(dotted, paths))
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return ", ".join(names[:3]) + more or "whatever was particular to it"
