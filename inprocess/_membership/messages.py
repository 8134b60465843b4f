"""What ranks and their coordinator say to each other.

Every `rank` here is a launch rank, but for `Plan.rank`. The version and the job's id are checked
once, when a link opens. A link belongs to one coordinator and keeps its order, so no message
from an earlier term or attempt can overtake a later one.
"""

from typing import Literal, Protocol

from msgspec import Struct

from inprocess.rank_assignment._chain import Keys

VERSION = 1

Break = Literal["closed", "reset", "silent"]
"""How a link ended. Only `closed` proves that the other end is gone: a firewall can reset."""

EndKind = Literal["abort", "stop", "error", "timeout"]

Ending = Literal["none", "raised", "late", "broken", "timed out"]
"""`late`: it raised when the attempt was already ending. The last two are of a collective."""

Suspicion = Literal["no", "idle", "busy", "returned"]
"""What an active rank was doing, if it was not waiting in a collective."""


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

    def __str__(self) -> str:
        return f"rank {self.rank} ({self.host}, pid {self.pid})"


class Loss(Record, frozen=True):
    text: str
    primary: bool = True
    """Whether it can be why the attempt ended, rather than something that followed."""


class View(Record, frozen=True):
    """The whole roster. Only the coordinator and its successors hold one."""

    peers: tuple[Peer, ...]
    active: int = 0
    keys: dict[int, Keys] = {}
    lost: dict[int, Loss] = {}
    last_ranks: dict[int, int] = {}
    """Of the spares that were once active."""
    former_hosts: dict[int, str] = {}
    """Of the ranks that earlier rosters lost."""


class Score(Record, frozen=True):
    best: int | None = None
    barren: int = 0
    """Attempts in a row that gained too little."""


class Census(Record, frozen=True):
    active_nodes: tuple[str, ...]
    standby_nodes: tuple[str, ...]
    active_ranks: tuple[int, ...]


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


class Cause(Record, frozen=True):
    attempt: int
    kind: Literal["exception", "hang", "loss"]
    culprits: tuple[int, ...]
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


class Excuse(Message, frozen=True):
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
    promotions: str = ""
    """This and the rest are for rank 0 alone."""
    census: Census | None = None
    speaker_was_lost: bool = False


class Start(Message, frozen=True):
    address: str
    port: int


class Stop(Message, frozen=True):
    loss: bool
    dump: bool = False


class Beat(Message, frozen=True):
    asks: bool


class Hold(Message, frozen=True):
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


Up = Join | Arrive | Ready | Fault | Returned | Finished | Alive | Excuse | Gone | Leave | Quit
Verdict = Release | End | Out
Down = Offer | Welcome | Update | Plan | Start | Stop | Beat | Hold | Finish | Leave | Verdict


class Post(Protocol):
    """Where decisions go. No method blocks, and none calls back."""

    def dial(self, peer: Peer) -> int: ...
    def send(self, link: int, message: Message) -> None: ...
    def drop(self, link: int) -> None:
        """Resets the link, so that the other end does not take this one for dead."""
