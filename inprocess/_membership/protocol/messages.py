"""What ranks and their coordinator say to each other.

A `rank` here names one process for good, but for `Plan.rank`. It is the launch rank, or `slot`; a
replacement adds a random multiple of `MOST_RANKS`, so that no word of a death can be taken for its.

The version and the job's id are checked once, when a link opens. A link belongs to one coordinator
and keeps its order, so no message from an earlier term or attempt can overtake a later one.
"""

from collections.abc import Iterable
from typing import Literal, Protocol

from msgspec import Struct, field

from inprocess import _text
from inprocess._launch.variables import MOST_RANKS
from inprocess._membership.protocol.health import Entry
from inprocess.rank_assignment._chain import Keys

VERSION = 1
LONGEST_IDLE = 1e9  # JSON has no infinity.

Break = Literal["closed", "reset", "silent"]
"""How a link ended. Only `closed` proves that the other end is gone: a firewall can reset."""

EndKind = Literal["abort", "stop", "error", "timeout"]

Ending = Literal["none", "raised", "late", "broken", "timed out"]
"""`late`: it raised when the attempt was already ending. The last two are of a collective."""

Suspicion = Literal["no", "idle", "busy", "returned"]
"""What an active rank was doing, if it was not waiting in a collective."""

Action = Literal["", "regroup", "stop"]
"""What all ranks do at the chosen safe point."""

Scope = Literal["rank", "host", "task"]


def slot(rank: int) -> int:
    return rank % MOST_RANKS


def named(ranks: Iterable[int]) -> str:
    return _text.ranks(map(slot, ranks))


class Record(Struct, frozen=True, omit_defaults=True):
    pass


class Peer(Record, frozen=True):
    rank: int
    host: str
    machine: str
    """Equal for processes that share an address and see each other's pids."""
    address: str
    port: int
    pid: int
    task: str = ""
    """Its task in a SLURM job array."""
    kept: bool = False
    """If it dies, its launcher comes to ask for the job's outcome."""

    def __str__(self) -> str:
        return f"rank {slot(self.rank)} ({self.host}, pid {self.pid})"


class Loss(Record, frozen=True):
    text: str
    primary: bool = True
    """Whether it can be why the attempt ended, rather than something that followed."""


class Score(Record, frozen=True):
    best: int | None = None
    without_progress: int = field(default=0, name="barren")
    """Attempts in a row that gained too little."""
    planned: int = 0
    """Restarts that were no fault's doing."""


class View(Record, frozen=True):
    """The whole roster. Only the coordinator and its successors hold one."""

    peers: tuple[Peer, ...]
    active: int = 0
    keys: dict[int, Keys] = {}
    lost: dict[int, Loss] = {}
    last_ranks: dict[int, int] = {}
    """Of the spares that were once active."""
    former_hosts: dict[int, str] = {}
    """Of the launch ranks that earlier rosters lost."""
    fresh: tuple[int, ...] = ()
    """Voters that some successor may not know of."""
    ledger: dict[int, Entry] = {}
    leaving: dict[int, str] = {}
    drained: tuple[str, ...] = ()
    kept: tuple[int, ...] = ()
    started: int = -1
    """With `score`, for when none is left but replacements that have seen no attempt."""
    score: Score = Score()


class Census(Record, frozen=True):
    """For the ranks that keep records, by launch rank. From `culprits` on, of the last attempt."""

    active: tuple[int, ...]
    spares: tuple[int, ...]
    hosts: dict[int, str]
    culprits: dict[int, str] = {}
    trace: str = ""
    step: int | None = None
    unnoticed: float = 0.0
    unwinding: float = 0.0


class Report(Record, frozen=True):
    """How an attempt ended on one rank."""

    attempt: int = -1
    kind: Ending = "none"
    text: str = ""
    signature: str = ""
    stalled: bool = False
    suspect: Suspicion = "no"
    limit: str = ""
    """The limit that it had used up, unless that is `soft_timeout`."""
    place: str = ""
    first_step: int | None = None
    step: int | None = None
    score: Score = Score()
    """As the attempt began. A new coordinator learns it from here."""
    planned: str = ""
    trace: str = ""
    unnoticed: float = 0.0
    """For how long it had been stalled."""
    unwinding: float = 0.0


class Cause(Record, frozen=True):
    attempt: int
    kind: Literal["exception", "hang", "loss", "planned"]
    culprits: tuple[int, ...]
    """Launch ranks."""
    text: str
    places: str = ""


class Message(Record, frozen=True, tag=True):
    pass


class Join(Message, frozen=True):
    """A vote for the receiver, with all that the sender knows."""

    peer: Peer
    terms: dict[str, str]
    started: int
    planned: int
    finished: bool
    doubts: dict[int, float]
    """For how long each earlier coordinator may still be counting on the sender's vote."""
    gone: dict[int, Loss]
    applies: bool = False
    """It is a replacement that no coordinator has welcomed yet."""


class Arrive(Message, frozen=True):
    report: Report
    keys: Keys


class Ready(Message, frozen=True):
    serial: int
    port: int = 0


class Fault(Message, frozen=True):
    dump: bool = False


class Returned(Message, frozen=True):
    pass


class Finished(Message, frozen=True):
    known: bool


class Alive(Message, frozen=True):
    idle: float
    step: int | None = None


class Extend(Message, frozen=True, tag="Excuse"):
    """The sender is excused, or within a limit of its own this long. Zero withdraws that."""

    strength: float


class Gone(Message, frozen=True):
    ranks: dict[int, Loss]


class Leave(Message, frozen=True):
    """Says why the link is about to close. Both a rank and a coordinator may send it."""

    loss: Loss
    report: Report = Report()


class Quit(Message, frozen=True):
    text: str
    for_good: bool = False


class Checked(Message, frozen=True):
    """What the sender makes of its own probes, and whom that concerns."""

    entry: Entry
    scope: Scope = "rank"


class Roll(Message, frozen=True):
    """Each rank sends it back."""

    serial: int


class Preempt(Message, frozen=True):
    pass


class Poll(Message, frozen=True):
    serial: int
    action: Action


class Count(Message, frozen=True):
    serial: int
    reached: int


class Target(Message, frozen=True):
    serial: int
    at: int
    action: Action


class Parked(Message, frozen=True):
    serial: int


class Watch(Message, frozen=True):
    """From a launcher whose rank is lost: it wants the line of successors, and the verdict."""

    slot: int


class Drain(Message, frozen=True):
    host: str
    undo: bool = False


class Ask(Message, frozen=True):
    pass


class Row(Struct, frozen=True):
    """`inprocess status --json` prints these as they are."""

    launch_rank: int
    rank: int | None
    host: str | None
    pid: int | None
    role: str
    health: str
    finding: str
    replacements: int
    step: int | None
    idle: float | None


class Survey(Message, frozen=True):
    attempt: int
    phase: str
    coordinator: int
    ranks: tuple[Row, ...]


class Notice(Message, frozen=True):
    """For the coordinator's own log, or for an operator who asked something."""

    text: str
    outcome: Literal["", "done", "refused"] = ""


class Offer(Message, frozen=True):
    leading: bool
    resigned: bool


class Welcome(Message, frozen=True):
    pass


class Update(Message, frozen=True):
    line: tuple[Peer, ...]
    mates: tuple[Peer, ...]
    view: View | None


class Plan(Message, frozen=True):
    serial: int
    attempt: int
    rank: int
    world_size: int
    active_world_size: int
    cause: Cause | None = None
    blamed: bool = False
    score: Score = Score()
    census: Census | None = None
    """For the first rank and the last, so that the loss of one loses no record."""
    promotions: str = ""
    """This and the rest are for rank 0 alone."""
    speaker_was_lost: bool = False


class Start(Message, frozen=True):
    address: str
    port: int
    elapsed: float = 0.0
    """Since the coordinator learned that the last attempt was over."""


class Stop(Message, frozen=True):
    loss: bool
    dump: bool = False
    planned: str = ""


class Beat(Message, frozen=True):
    asks: bool


class Extension(Message, frozen=True, tag="Hold"):
    """The strongest cover that any rank gives, and whether the coordinator's own gives one."""

    strength: float = 0.0
    coordinator: bool = False


class Finish(Message, frozen=True):
    """All have returned. Sent twice: `known` adds that every live rank has heard so."""

    known: bool


class Release(Message, frozen=True):
    gone: dict[int, Loss]


class End(Message, frozen=True):
    kind: EndKind
    text: str
    gone: dict[int, Loss] = {}
    signature: str = ""
    """A rank whose exception has this signature raises it again."""


class Out(Message, frozen=True):
    kind: Literal["discarded", "evicted", "isolated"]
    text: str
    for_good: bool = False
    """A replacement would be turned away."""


AdminRequest = Watch | Drain | Ask
Verdict = Release | End | Out
_OfAttempt = (
    Arrive | Ready | Fault | Returned | Finished | Alive | Extend | Preempt | Count | Parked
)
Up = Join | _OfAttempt | Checked | Roll | Gone | Leave | Quit | AdminRequest
_OnAttempt = Plan | Start | Stop | Extension | Poll | Target | Finish
Down = Offer | Welcome | Update | _OnAttempt | Beat | Roll | Notice | Survey | Leave | Verdict


class Post(Protocol):
    """Where decisions go. No method blocks, and none calls back."""

    def dial(self, peer: Peer) -> int: ...
    def send(self, link: int, message: Message) -> None: ...
    def drop(self, link: int) -> None:
        """Resets the link, so that the other end does not take this one for dead."""
