"""What ranks and their coordinator say to each other.

A `rank` here names one process for good, but for `Plan.rank`. It is the launch rank, or `slot`; a
replacement adds a random multiple of `MOST_RANKS`, so that no word of a death can be taken for its.

The version and the job's id are checked once, when a link opens. A link belongs to one coordinator
and keeps its order, so no message from an earlier term or attempt can overtake a later one.
"""

from collections.abc import Iterable
from typing import Literal, Protocol

from msgspec import Struct

from inprocess import _text
from inprocess._launch.variables import MOST_RANKS
from inprocess._membership.protocol.accounts import Account
from inprocess._membership.protocol.health import LedgerEntry
from inprocess._membership.protocol.reasons import Loss
from inprocess.rank_assignment._roster import Keys

VERSION = 3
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

Extent = Literal["rank", "host", "task"]

Wear = Literal["", "used", "failed", "spent"]
"""Of a process that its launcher can recycle: it has entered the function; it has failed to do so
again; or it is known to be good for one entry only."""

CheckKind = Literal["clean", "bad", "drift", "repeated drift"]
FindingKind = Literal["slow", "convicted", "cleared", "evicted"]
DiagnosisKind = Literal["transient", "hardware", "data", "drift"]


def slot(rank: int) -> int:
    return rank % MOST_RANKS


def named(ranks: Iterable[int]) -> str:
    return _text.ranks(map(slot, ranks))


class Value(Struct, frozen=True, omit_defaults=True):
    """A value on the wire. Its field names are the format, as is a message's class name."""


class Message(Value, frozen=True, tag=True):
    """One line on a link."""


class Peer(Value, frozen=True):
    """One process, and where it listens."""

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
    group: str = ""
    """The `GROUP_RANK` that it was launched with. A host may have several of torchrun's agents."""
    local_rank: int = 0
    """And its `LOCAL_RANK`."""

    def __str__(self) -> str:
        return f"rank {slot(self.rank)} ({self.host}, pid {self.pid})"


# What the messages carry about an attempt


class FailedAt(Value, frozen=True):
    """How far a script that reports no steps got. Without `steps`, it made none."""

    steps: int | None = None
    resumed: int = 0
    position: str = ""
    """That of the checkpoint which it read. `steps` then count from there."""

    def __str__(self) -> str:
        if self.steps is None:
            return "before the first step"
        if self.position:
            return f"{self.steps} steps after resuming from {self.position}"
        return f"after step {self.steps}" + f", having resumed from step {self.resumed}" * bool(
            self.resumed
        )


class Trials(Value, frozen=True):
    """How far the experiments on slow ranks have got. `stragglers.py` moves them on."""

    pair: tuple[int, int] | None = None
    """The suspect and the peer that have changed ranks for this attempt."""
    cleared: tuple[int, ...] = ()
    """Ranks of the attempt that are slow on any process."""
    count: int = 0


class Slowness(Value, frozen=True):
    """How many times as long a rank works as its peers, and the share of a step that this takes."""

    factor: float
    cost: float

    def __str__(self) -> str:
        return (
            f"it works {self.factor:.1f} times as long as its peers, "
            f"which costs the job {self.cost:.0%} of each step"
        )


class Score(Value, frozen=True):
    """How far the job has got, and how many attempts got nowhere."""

    best: int | None = None
    without_progress: int = 0
    """Attempts in a row that gained too little."""
    planned: int = 0
    """Restarts that were no fault's doing."""
    streaks: dict[str, int] = {}
    """How many attempts in a row each exception has ended."""
    failed_at: FailedAt | None = None
    repeats: int = 0
    """How many attempts in a row got just as far."""
    recycling: int = 0
    """Since the job's last step, 1 has recycled the processes that failed, and 2 all used ones."""
    restarts: dict[str, int] = {}
    """By their causes."""
    trials: Trials = Trials()


class SavedFile(Value, frozen=True):
    """A file that `torch.save` or safetensors wrote, known by its contents wherever it is."""

    key: str
    """A digest of its size and of samples of it."""
    paths: tuple[bytes, ...]
    """Where it has been, the likeliest first."""
    attempt: int
    size: int = -1
    """Negative for the draft of a save that is under way."""
    steps: int = 0
    """How many optimizer steps lie behind it. With any, it is a checkpoint."""
    rank: int = 0
    """The launch rank that saved it."""
    exact: bool = False
    """No other contents have its key."""
    weights: Literal["", "other", "model"] = ""
    """Whether it holds floating-point tensors, and whether any has the shape of a parameter."""
    optimizer: bool = False
    position: str = ""
    """The epoch or step that it gives, by the script's own count."""
    stands_for_folder: bool = False
    """It is the metadata of a distributed checkpoint."""
    by_local_zero: bool = False
    followed: bool = False
    """Its attempt made another step, so all that belongs to it was written."""
    cut: bool = False
    """A rank was lost in its attempt, or the one that saved it failed."""
    group: int = 0

    @property
    def is_draft(self) -> bool:
        return self.size < 0


class LocalPlacement(Value, frozen=True):
    """An active rank's number on its node, and the node's in the attempt."""

    rank: int = 0
    world_size: int = 1
    group_rank: int = 0
    group_world_size: int = 1
    device: int = 0
    """Its `LOCAL_RANK` under `--wrap`."""
    has_zero: bool = True
    """Some active process there was launched with `LOCAL_RANK` 0."""


class Check(Value, frozen=True):
    """What the active ranks have found together about the numbers of one step."""

    step: int
    kind: CheckKind = "clean"
    ranks: dict[int, int] = {}
    """Where it arose: ranks of the attempt, each with its process."""
    more: int = 0
    """How many others it arose on."""
    text: str = ""
    may_skip: bool = False
    spoiled: bool = False
    """The weights held a NaN before the step."""


class Replay(Value, frozen=True):
    """How far the search for the cause of a bad step has got. `ladder.py` moves it on."""

    step: int = -1
    stage: Literal["", "again", "moved", "skip"] = ""
    suspects: dict[int, int] = {}
    """As `Check.ranks`, without those that are cleared."""
    more: int = 0
    stand_in: int | None = None
    """The process that changes places with the first suspect."""
    size: int = 0
    count: int = 0
    """How many checks have failed since one first did at `furthest`."""
    furthest: int = -1


class Diagnosis(Value, frozen=True):
    """A verdict on bad numbers."""

    kind: DiagnosisKind
    step: int
    ranks: tuple[int, ...]
    """Launch ranks."""
    text: str


class GroupView(Value, frozen=True):
    """One replica group's past, for when none is left but processes that have not seen it."""

    started: int = -1
    score: Score = Score()
    saved: tuple[SavedFile, ...] = ()
    account: Account = Account()
    planned: int = -1
    """This and the rest are for a job with `replica_groups`."""
    order: tuple[int, ...] = ()
    exchanged: tuple[int, int] | None = None
    over: str = ""
    """Whether it has "returned" or "failed"."""


class View(Value, frozen=True):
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
    ledger: dict[int, LedgerEntry] = {}
    leaving: dict[int, Loss] = {}
    drained: tuple[str, ...] = ()
    kept: tuple[int, ...] = ()
    exchanged: tuple[int, int] | None = None
    groups: tuple[GroupView, ...] = ()


class Census(Value, frozen=True):
    """The whole roster by launch rank, for records. From `culprits` on, of the last attempt."""

    active: tuple[int, ...]
    spares: tuple[int, ...]
    hosts: dict[int, str]
    culprits: dict[int, str] = {}
    trace: str = ""
    step: int | None = None


class Report(Value, frozen=True):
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
    got_going: bool = False
    """It pinged, stepped an optimizer, or lasted for twice `soft_timeout`."""
    unnoticed: float = 0.0
    """For how long it had been stalled."""
    unwinding: float = 0.0
    idle: float | None = None
    """From its last ping or optimizer step until it was stopped. `None` if it reports neither."""
    has_optimizer: bool = False
    replay: Replay = Replay()
    """As the attempt began, like `score`."""
    check: Check | None = None
    searching: bool = False
    """It left out a batch, to find the one that makes a step fail."""
    counted: bool = False
    """It is a script that reports no steps, so `first_step` and `step` count its optimizer's."""
    position: str = ""
    """That of the checkpoint which it read."""
    trained: int = 0
    """The optimizer steps behind its weights, those before it resumed included."""
    remembers: bool = False
    polled: bool = False
    """It was stopped since no rank did any work."""
    reentry: Literal["", "once", "twice"] = ""
    """It raised ahead of its first step, at a line that it had passed, and can be recycled."""
    who: str = ""
    """The process that it is about, if that has gone and a fresh one reports for it."""
    group: int = 0
    account: Account | None = None


class Cause(Value, frozen=True):
    """The coordinator's finding on why an attempt ended."""

    attempt: int
    kind: Literal["exception", "hang", "loss", "planned", "numerics"]
    culprits: tuple[int, ...]
    """Launch ranks."""
    text: str
    places: str = ""
    noticing: float = 0.0
    """Seconds from the last progress until the attempt was stopped."""
    aborting: float = 0.0
    """And from then until the slowest rank had left it."""
    has_optimizer: bool = False
    """So a spare knows that a ping ahead of the optimizer is not the first step."""
    diagnosis: Diagnosis | None = None
    trained: int = 0
    """As in a `Report`, and so is `remembers`."""
    remembers: bool = False


# Rounds between replica groups


class RoundKind(Value, frozen=True):
    """The arguments of `peers()`. No roles stands for all."""

    roles: tuple[str, ...] = ()
    backend: str = ""

    def takes(self, role: str) -> bool:
        return not self.roles or role in self.roles

    def __str__(self) -> str:
        return f"peers(roles={list(self.roles) or None}, backend={self.backend!r})"


class Round(Message, frozen=True):
    """Begins a round. A group is named by its number."""

    serial: int
    kind: RoundKind
    members: tuple[tuple[int, int], ...]
    """Each with its attempt."""
    joined: tuple[int, ...]
    returned: tuple[int, ...]
    built: int
    """The round whose process groups serve."""
    store: tuple[str, int]


class Cancel(Message, frozen=True):
    """The round cannot complete, so its collectives may be aborted."""

    serial: int
    failure: str


class Outcome(Message, frozen=True):
    """Ends a round for a group whose ranks have all left it. With no `failure`, it completed."""

    serial: int
    failure: str = ""


class PastRound(Value, frozen=True):
    """What a process has heard of a round."""

    round: Round
    failure: str = ""
    is_over: bool = False


class Enter(Message, frozen=True):
    """Asks for a round. `last` is the sender's last of that kind."""

    kind: RoundKind
    last: int


class Exit(Message, frozen=True):
    """The sender has left a round's block: normally and with its GPU idle, or with a `failure`."""

    serial: int
    failure: str = ""
    tally: tuple[int, ...] = ()
    """What it did there that all ranks of its group must have done alike."""


class Echo(Message, frozen=True):
    """The coordinator sends this back, behind any `Cancel` or `Stop` that it has decided on."""

    serial: int


class Stuck(Message, frozen=True):
    """The sender has waited in one of a round's collectives for its whole `limit` by now."""

    serial: int
    limit: float
    """Zero withdraws that."""


# Elections and membership


class Silence(Value, frozen=True):
    """How a rank lost the coordinator of its last roster, if that is not known to be dead."""

    leader: int
    seconds: float
    """Since the last contact with any process of that coordinator's machine."""
    monitored: tuple[int, ...]
    """The processes there whose lease counts from an answer of this rank."""
    votes: tuple[int, ...]
    """Whom the rank has voted for since, and who voted for it if it has led."""


class Seat(Value, frozen=True):
    """A process's place in the last plan that it got, in a job with `replica_groups`."""

    group: int
    attempt: int
    rank: int
    has_started: bool
    has_completed: bool
    store: tuple[str, int] | None
    """The attempt's, for as long as it can run on under another coordinator."""
    is_running: bool


class Offer(Message, frozen=True):
    """A candidate's first word to one who dials it."""

    leading: bool
    resigned: bool


class Join(Message, frozen=True):
    """A vote for the receiver, with all that the sender knows."""

    peer: Peer
    terms: dict[str, str]
    started: int
    planned: int
    finished: bool
    doubts: dict[int, float]
    """For how long each earlier coordinator may still be counting on the sender's vote.

    It is negative for one that has noticed by now, unless it is frozen.
    """
    gone: dict[int, Loss]
    applies: bool = False
    """It is a replacement that no coordinator has welcomed yet."""
    silence: Silence | None = None
    seat: Seat | None = None
    rounds: tuple[PastRound, ...] = ()


class Welcome(Message, frozen=True):
    """The sender leads, and counts the receiver in."""


class Update(Message, frozen=True):
    """The receiver's contacts: the successors, and the processes of its machine."""

    line: tuple[Peer, ...]
    mates: tuple[Peer, ...]
    view: View | None
    one_machine: bool = False
    """No voter is on any other."""
    self_sufficient: bool = False
    """The coordinator's machine is a quorum by itself."""


class Hello(Message, frozen=True):
    """Opens a successor's idle link to a process of the coordinator's machine, and answers that."""

    rank: int


class Roll(Message, frozen=True):
    """A roll call, which each rank sends back."""

    serial: int
    settles: bool = False
    """Every process is present or dead. In a job without `replica_groups`, a `Plan` says that."""


class Beat(Message, frozen=True):
    """The coordinator's heartbeat, which may ask for an `Alive`."""

    asks: bool


class Alive(Message, frozen=True):
    """Answers a `Beat` with the function's progress."""

    idle: float
    step: int | None = None
    outage: dict[str, float] = {}
    """The phases of the one before this attempt."""


class Renewal(Message, frozen=True):
    """The coordinator still runs and has a quorum. It tells its own machine, every few seconds."""


class Confirm(Message, frozen=True):
    """The sender was suspended. The coordinator sends this back if it is still a member."""

    serial: int


class Checked(Message, frozen=True):
    """What the sender makes of its own probes, and whom that concerns."""

    entry: LedgerEntry
    scope: Extent = "rank"
    drain: bool = False
    """Its GPU may finish the work under way, but is to take no more."""


class Gone(Message, frozen=True):
    """These processes of the sender's machine are dead."""

    ranks: dict[int, Loss]


class Leave(Message, frozen=True):
    """Says why the link is about to close. Both a rank and a coordinator may send it."""

    loss: Loss
    report: Report = Report()


class Dying(Message, frozen=True):
    """The sender's own timer is about to kill it."""

    loss: Loss


# An attempt, from the plan to its end


class Arrive(Message, frozen=True):
    """The sender has left the last attempt, and waits for a roster."""

    report: Report
    keys: Keys
    at: float = 0.0
    """When it left, by the sender's clock."""
    waited: float = 0.0
    """For how long since then the sender has run hooks, or looked for a coordinator."""
    wear: Wear = ""
    device: int | None = None
    """Under `--wrap`, the `LOCAL_RANK` with which it has started CUDA."""
    saved: tuple[SavedFile, ...] = ()
    """What it has saved or heard of since the last plan."""


class Plan(Message, frozen=True):
    """The receiver's rank in the next attempt."""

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
    replay: Replay = Replay()
    local: LocalPlacement | None = None
    saved: tuple[SavedFile, ...] = ()
    group: int = 0
    account: Account | None = None
    """For the first active rank and the last, which keep it."""
    promotions: str = ""
    """This and the rest are for rank 0 alone."""
    speaker_was_lost: bool = False


class Ready(Message, frozen=True):
    """Acknowledges a plan. Rank 0 adds the port of its store."""

    serial: int
    port: int = 0


class Start(Message, frozen=True):
    """All have acknowledged the plan. Gives the address of the attempt's store."""

    address: str
    port: int
    elapsed: float = 0.0
    """Since the coordinator learned that the last attempt was over."""
    stopped: float = 0.0
    """Since any rank stopped it. That may have been before this coordinator was elected."""
    waited: float = 0.0
    """The part of that in which too few processes were left."""


class Standby(Message, frozen=True):
    """Tells a replacement of the running attempt, so that it can warm up."""

    address: str
    port: int
    attempt: int
    active_world_size: int
    group: int = 0


class Saved(Message, frozen=True):
    """Tells of files, ahead of their taking their names. The coordinator sends `serial` back."""

    files: tuple[SavedFile, ...]
    serial: int = 0


class Resumed(Message, frozen=True):
    """A rank has read a checkpoint, or restored a step. The coordinator passes this on."""

    steps: int
    key: str = ""


class Idle(Message, frozen=True):
    """The sender has done no work for as long as it may, ahead of its first step after a fault."""

    limit: float
    """Zero withdraws that."""


class Extend(Message, frozen=True):
    """Extends the timeouts of those who wait for the sender, this strongly. Zero withdraws that."""

    strength: float


class Extension(Message, frozen=True):
    """The strongest extension that any rank gives, and whether the coordinator's own gives one."""

    strength: float = 0.0
    coordinator: bool = False


class AttemptFailed(Message, frozen=True):
    """The sender's attempt has failed."""

    dump: bool = False


class Failing(Message, frozen=True):
    """A function is sure to raise, but its clean-up blocks. The coordinator passes this on."""

    exited: bool = False
    """Instead, the coordinator says that a signal has cut one short."""


class Stop(Message, frozen=True):
    """The attempt is over."""

    loss: bool
    dump: bool = False
    planned: str = ""
    idle: bool = False
    """No rank does any work, so each counts as stalled."""


class Draining(Message, frozen=True):
    """From a rank with a GPU whose attempt is ending: whether it may still use a result."""

    busy: bool


class Abort(Message, frozen=True):
    """All have drained, or have been silent for too long, so collectives may be aborted."""


class Returned(Message, frozen=True):
    """The sender's function has returned."""

    cut_short: str = ""
    """How, if a signal made it exit. The job then cannot complete in this attempt."""


class Completed(Message, frozen=True):
    """All ranks of the receiver's group have returned, while other groups may run on."""


class Finish(Message, frozen=True):
    """All have returned. Sent twice: `known` adds that every live rank has heard so."""

    known: bool


class Finished(Message, frozen=True):
    """Acknowledges a `Finish`."""

    known: bool


class Quit(Message, frozen=True):
    """Ends the job on every rank."""

    text: str
    for_good: bool = False
    of_group: bool = False
    """Only the sender's replica group cannot go on, which ends a job that needs it."""


# Safe points


class Preempt(Message, frozen=True):
    """The sender got `preemption_signal`."""


class Poll(Message, frozen=True):
    """Asks how many safe points a rank has reached."""

    serial: int
    action: Action


class Count(Message, frozen=True):
    """Answers a `Poll`."""

    serial: int
    reached: int


class Target(Message, frozen=True):
    """The safe point at which all ranks act."""

    serial: int
    at: int
    action: Action


class Parked(Message, frozen=True):
    """The sender waits at that safe point."""

    serial: int


# Goodput, stragglers and metrics


class Progress(Message, frozen=True):
    """Rank 0's account of the job's time."""

    account: Account


class Pace(Message, frozen=True):
    """The sender's last few steps: the lower quartile and the median of its work, and a whole one.

    Ranks of one `kind` do the same work.
    """

    kind: int
    quick: float
    usual: float
    step: float


class Finding(Message, frozen=True):
    """News of one process, for the coordinator's own log and journal."""

    kind: FindingKind
    peer: Peer
    text: str
    slowness: Slowness | None = None
    group: str = ""
    attempt: int = 0


class Straggler(Value, frozen=True):
    """A launch rank that stays slow."""

    rank: int
    host: str
    slowness: Slowness


class GroupFigures(Value, frozen=True):
    """One replica group's part of the `Figures`. Without `replica_groups` it has no name."""

    name: str
    account: Account
    restarts: dict[str, int]
    stragglers: tuple[Straggler, ...]


class Figures(Message, frozen=True):
    """What the metrics show. Successors get them first, so that none would show less."""

    groups: tuple[GroupFigures, ...]
    ranks: tuple[tuple[str, str, int], ...]
    """Each is a role, a state of health, and how many have both."""


class Scrape(Message, frozen=True):
    """Asks for the `Figures`."""


# Launchers and operators


class Watch(Message, frozen=True):
    """From a launcher whose rank is lost: it wants the line of successors, and the verdict."""

    slot: int


class Died(Message, frozen=True):
    """From a launcher: what it knows of its rank's death."""

    slot: int
    pid: int
    loss: Loss


class Drain(Message, frozen=True):
    """From an operator: takes a host out of the job, or lets it in again."""

    host: str
    undo: bool = False
    force: bool = False
    """The attempt ends at once, and not at a safe point."""


class Ask(Message, frozen=True):
    """From an operator: asks for a `Survey`."""


class Row(Struct, frozen=True):
    """One rank in a `Survey`. `inprocess status --json` prints these as they are."""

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
    miscomputed: int = 0
    group: str | None = None
    slowness: Slowness | None = None


class GroupRow(Struct, frozen=True):
    """One replica group in a `Survey`, likewise."""

    name: str
    attempt: int
    phase: str
    step: int | None


class Survey(Message, frozen=True):
    """The state of every rank."""

    attempt: int
    phase: str
    coordinator: int
    ranks: tuple[Row, ...]
    outage: dict[str, float] = {}
    groups: tuple[GroupRow, ...] = ()
    accounts: tuple[Account, ...] = ()
    """One for each group, or one for the job."""


class Notice(Message, frozen=True):
    """A line for the coordinator's own log, or for an operator who asked something."""

    text: str
    outcome: Literal["", "done", "refused"] = ""


# Verdicts


class Release(Message, frozen=True):
    """The job is complete."""

    gone: dict[int, Loss]


class End(Message, frozen=True):
    """The job ends without completing."""

    kind: EndKind
    text: str
    gone: dict[int, Loss] = {}
    signature: str = ""
    """A rank whose exception has this signature raises it again."""
    diagnosis: Diagnosis | None = None


class Out(Message, frozen=True):
    """The job goes on without the receiver."""

    kind: Literal["discarded", "evicted", "isolated"]
    loss: Loss
    device: int | None = None
    """The `LOCAL_RANK` that a fresh process in the receiver's place will have."""


AdminRequest = Watch | Died | Drain | Ask
Verdict = Release | End | Out
_OnFiles = Saved | Resumed
_OfAttempt = (
    Arrive | Ready | AttemptFailed | Returned | Finished | Alive | Extend | Preempt | Count | Parked
)
Up = (
    Hello
    | Join
    | _OfAttempt
    | _OnFiles
    | Enter
    | Exit
    | Stuck
    | Echo
    | Progress
    | Pace
    | Scrape
    | Idle
    | Draining
    | Failing
    | Confirm
    | Checked
    | Roll
    | Gone
    | Leave
    | Dying
    | Quit
    | AdminRequest
)
_OnAttempt = (
    Plan | Start | Abort | Standby | Failing | Confirm | Stop | Extension | Poll | Target | Finish
)
Down = (
    Hello
    | Offer
    | Welcome
    | Update
    | _OnAttempt
    | _OnFiles
    | Round
    | Cancel
    | Outcome
    | Echo
    | Completed
    | Beat
    | Renewal
    | Roll
    | Notice
    | Finding
    | Figures
    | Survey
    | Leave
    | Verdict
)


class Post(Protocol):
    """Where decisions go. No method blocks, and none calls back."""

    def dial(self, peer: Peer) -> int: ...
    def send(self, link: int, message: Message) -> None: ...
    def drop(self, link: int) -> None:
        """Resets the link, so that the other end does not take this one for dead."""
