"""One process in one wrapped call: its threads, its links and its hooks on torch."""

import contextlib
import functools
import logging
import math
import os
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any, TypeVar

import attrs

from inprocess._backends import nccl
from inprocess._diagnostics import blame
from inprocess._launch.variables import Launch
from inprocess._membership.protocol import messages as m
from inprocess._membership.protocol.member import Local, Member
from inprocess._membership.protocol.rules import Rules
from inprocess._membership.protocol.timing import Timing
from inprocess._membership.transport import rendezvous
from inprocess._membership.transport.job_address import AddressPublisher
from inprocess._membership.transport.session import Session
from inprocess._os import forks
from inprocess._os.environment import Environment
from inprocess._os.threads import await_abandoned, call_within
from inprocess._reporting.journal import Callback
from inprocess._reporting.reporter import Reporter
from inprocess._reporting.status import StatusFile
from inprocess._restart import preemption, process
from inprocess._restart.garbage import Collector
from inprocess._restart.runtime import Runtime
from inprocess._torch.stores import Server
from inprocess._watchdog.interrupt import history
from inprocess._watchdog.scope import AbortThread, CancelScope
from inprocess.compose import Step
from inprocess.config import FaultToleranceConfig
from inprocess.exception import TimeoutError
from inprocess.health_check._monitor import Monitor
from inprocess.memory._capture.cache import SnapshotCache
from inprocess.rank_assignment._chain import Chain, Keys
from inprocess.rank_assignment._roster import Roster
from inprocess.state import State
from inprocess.timeouts import Timeouts

T = TypeVar("T")

log = logging.getLogger("inprocess")
_seen: dict[int, set[str]] = {}
"""By pid, the devices and links that were up in this call or an earlier one."""


@attrs.frozen(kw_only=True)
class Setup:
    """What the user gave to `Wrapper`."""

    config: FaultToleranceConfig
    launch: Launch
    hooks: Mapping[str, tuple[Step, ...]]
    rules: Rules
    store_factory: rendezvous.StoreFactory | None
    store_kwargs: Mapping[str, Any]
    journal_callback: Callback | None


class Worker:
    """All that it starts or changes is undone when `stack` closes."""

    def __init__(self, setup: Setup, status_file: StatusFile, stack: contextlib.ExitStack) -> None:
        self.setup, self.status_file, config = setup, status_file, setup.config
        self.attempt: CancelScope | None = None
        self.server: Server | None = None
        self._said_out, self._extension = False, m.Extension()
        self._shown: tuple[object, ...] = ()
        process.configure(config, stack)
        self.timeouts = Timeouts(config)
        self.torch = Runtime(lambda port: self.rendezvous.vacate(port))
        self.collector = Collector()
        self.environment = Environment()
        stack.callback(await_abandoned, 3.0)
        stack.callback(self.environment.restore)
        stack.enter_context(self.collector.running())
        self.rendezvous = rendezvous.Rendezvous(
            setup.launch, config, setup.store_factory, setup.store_kwargs, stack
        )
        self.environment.set(nccl.environment())
        stack.enter_context(self.torch.installed())
        self.cache = stack.enter_context(contextlib.closing(SnapshotCache()))
        stack.callback(self.close_server)
        self._session: Session | None = None
        self.guard = AbortThread(config, lambda: bool(self._session and self._session.behind))
        stack.enter_context(self.guard.running())
        self._publisher = stack.enter_context(
            contextlib.closing(AddressPublisher(config.rendezvous_file))
        )
        stack.enter_context(forks.closing(self._descriptors))
        self.session = self._session = self._open_session()
        stack.callback(self.disconnect)
        self.seen = _seen.setdefault(os.getpid(), set(status_file.status.seen))
        self.health = Monitor(config, self.seen, self.session.say, self.rendezvous.contacts.running)
        stack.enter_context(self.health.running())
        if config.preemption_signal:
            say = functools.partial(self.session.say, m.Preempt())
            request = functools.partial(self.guard.orders.put, say)
            stack.enter_context(preemption.handled(config.preemption_signal, request))
            status_file.update(preemption=int(config.preemption_signal))
        self.reporter = Reporter(
            config,
            self.rendezvous.job_address(()),
            setup.journal_callback,
            self._stop_for_good,
            stack,
        )
        if self.reporter.cycles:
            self.environment.set({"NVRX_CURRENT_CYCLE_INFO": self.reporter.cycles.link})

    def call(self, scope: CancelScope, fn: Callable[[], T]) -> T:
        with self.torch.running_user_code():
            return scope.call(fn)

    def run_hooks(self, name: str, state: State, scope: CancelScope | None = None) -> None:
        """Without a scope, each hook gets one that only its own stall can stop."""
        for hook in self.setup.hooks[name]:
            if scope:
                self.call(scope, functools.partial(hook, state))
            else:
                self.call_alone(name, functools.partial(hook, state))

    def call_alone(self, name: str, fn: Callable[[], T]) -> T:
        scope = self.guard.scope(_HookAbortHandler(self.torch))
        try:
            return self.call(scope, fn)
        except BaseException as error:
            if scope.stalled and any(map(blame.is_secondary, history(error))):
                limit = f"soft_timeout ({self.guard.watchdog.soft:g} s)"
                raise TimeoutError(f"The {name} hook made no progress for {limit}.") from error
            raise
        finally:
            scope.close()

    def close_server(self) -> None:
        remains, self.server = [self.server] if self.server else [], None
        self.torch.discard(remains)

    def disconnect(self) -> None:
        """From here on the others go on without this rank, so its user code must have stopped."""
        if session := self._session:
            self._session = None
            self.guard.watchdog.fence(math.inf)
            session.close()
            self.guard.watchdog.fence(math.inf)  # The link thread may have just set it again.
            self.rendezvous.remember(session.member)

    def changed(self, member: Member) -> None:
        if isinstance(member.verdict, m.Out) and member.fence_at < math.inf and not self._said_out:
            self._said_out = True  # Said here, because the timer may strike before it is raised.
            log.error("inprocess: %s %s, and stops.", self.rendezvous.me, member.verdict.text)
        if self._session:
            self.guard.watchdog.fence(member.fence_at)
        if member.extension != self._extension:
            self._extension, self.guard.watchdog.offered = (
                member.extension,
                bool(member.extension.strength),
            )
            self.guard.review_extension()
        if member.stop and (attempt := self.attempt):
            attempt.stop()
        while member.notices:
            log.warning("inprocess: %s.", member.notices.pop(0))
        self._show_address(member)

    @property
    def coordinates(self) -> bool:
        return self.session.member.leader == self.rendezvous.me

    def is_first_of_host(self) -> bool:
        me, member = self.rendezvous.me, self.session.member
        if not member.contacts.mates:
            return member.applying or os.environ.get("LOCAL_RANK", "").strip() in ("", "0")
        earlier = [p for p in member.contacts.mates if p.host == me.host and p.rank < me.rank]
        return all(map(rendezvous.is_dead, earlier))

    def _show_address(self, member: Member) -> None:
        line, joined = member.contacts.line, bool(member.contacts.mates)
        leading = joined and member.leader == self.rendezvous.me
        if (line, joined, leading) != self._shown:
            self._shown, job_address = (line, joined, leading), self.rendezvous.job_address(line)
            self._publisher.show(job_address, leading)
            self.status_file.update(job_address=job_address, joined=not member.applying)

    def resumed(self) -> None:
        self.guard.interrupter.probe()

    def _open_session(self) -> Session:
        config, rules, place = self.setup.config, self.setup.rules, self.rendezvous
        timing = Timing(
            config.heartbeat_timeout or math.inf,
            config.barrier_timeout or math.inf,
            config.completion_timeout or math.inf,
            config.termination_grace_time,
        )
        terms = {
            "WORLD_SIZE": str(self.setup.launch.world_size),
            "heartbeat_timeout": f"{timing.heartbeat:g}",
            "barrier_timeout": f"{timing.barrier:g}",
            "termination_grace_time": f"{timing.grace:g}",
            "rank_assignment": str([type(policy).__name__ for policy in rules.chain.policies]),
        }
        if rules.chain.policies:
            limit = min(timing.barrier / 2, self.guard.watchdog.hard / 2, 30)
            rules = attrs.evolve(rules, chain=_TimedChain(rules.chain.policies, limit))
        local = Local(place.me, terms, rendezvous.is_dead, self._idle, self._step)
        return Session(place.listener, place.job, local, place.contacts, timing, rules, self)

    def _stop_for_good(self, reason: str) -> None:
        self.session.say(m.Quit(reason, for_good=True))

    def _idle(self) -> float:
        """Only the function's progress keeps the others waiting; a hook has `barrier_timeout`."""
        return self.guard.watchdog.idle() if self.attempt else math.inf

    def _step(self) -> int | None:
        return attempt.progress.step if (attempt := self.attempt) else None

    def _descriptors(self) -> list[int]:
        links = self._session.links.descriptors() if self._session else []
        server = [self.server.fd] if self.server else []
        return [*links, self.guard.watchdog.ring, self._publisher.fd, *server]


@attrs.frozen
class _TimedChain(Chain):
    """Policies are the user's code, and the coordinator answers nobody while they run."""

    limit: float = math.inf

    def assign(self, roster: Roster, keys: Mapping[int, Keys]) -> Roster:
        assign = functools.partial(super().assign, roster, keys)
        return call_within(assign, self.limit, "the rank policy")


@attrs.frozen
class _HookAbortHandler:
    torch: Runtime

    def announce(self, scope: CancelScope, frame: FrameType | None) -> None:
        """The rank says that it leaves once the hook has unwound."""

    def abort(self) -> None:
        self.torch.break_waits()

    def review_extension(self) -> None:
        """A hook has no limit of its own."""

    def waits_for_device(self) -> bool:
        return False

    def break_waits(self, devices: bool = True) -> None:
        self.torch.break_waits(devices)
