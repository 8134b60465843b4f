"""Joins the job: the rendezvous, and the session of the protocol that follows it."""

import contextlib
import functools
import math
from collections.abc import Callable, Mapping
from datetime import timedelta

import attrs

from inprocess._membership.protocol.member import Local
from inprocess._membership.protocol.timing import Timing
from inprocess._membership.transport.rendezvous import YEAR, Rendezvous, is_dead
from inprocess._membership.transport.session import Session
from inprocess._os.threads import call_within
from inprocess._restart.observer import Observer
from inprocess._restart.setup import Setup
from inprocess._torch import host_names
from inprocess.rank_assignment._chain import Chain, Keys
from inprocess.rank_assignment._roster import Roster
from inprocess.store import TCPStore


def meet(setup: Setup, stack: contextlib.ExitStack) -> Rendezvous:
    host_names.stop_look_ups()
    factory, kwargs = setup.store_factory or TCPStore, dict(setup.store_kwargs)
    if factory is TCPStore:
        kwargs.setdefault("timeout", timedelta(seconds=setup.config.barrier_timeout or YEAR))
    return Rendezvous(setup.launch, setup.config, factory, kwargs, stack)


def connect(
    setup: Setup,
    rendezvous: Rendezvous,
    observer: Observer,
    outage: Callable[[], dict[str, float]],
    started: int,
) -> Session:
    config, rules = setup.config, setup.rules
    timing = Timing(
        config.heartbeat_timeout or math.inf,
        config.barrier_timeout or math.inf,
        config.completion_timeout or math.inf,
        config.termination_grace_time,
    )
    terms = {
        "WORLD_SIZE": str(setup.launch.world_size),
        "heartbeat_timeout": f"{timing.heartbeat:g}",
        "barrier_timeout": f"{timing.barrier:g}",
        "termination_grace_time": f"{timing.grace:g}",
        "rank_assignment": str([type(policy).__name__ for policy in rules.chain.policies]),
    }
    if rules.chain.policies:
        limit = min(timing.barrier / 2, (config.hard_timeout or math.inf) / 2, 30)
        rules = attrs.evolve(rules, chain=_TimedChain(rules.chain.policies, limit))
    local = Local(rendezvous.me, terms, is_dead, observer.idle, observer.step, outage, started)
    return Session(
        rendezvous.listener, rendezvous.job, local, rendezvous.contacts, timing, rules, observer
    )


@attrs.frozen
class _TimedChain(Chain):
    """Runs the policies on another thread, and bounds the time that the coordinator waits."""

    limit: float = math.inf

    def assign(self, roster: Roster, keys: Mapping[int, Keys]) -> Roster:
        assign = functools.partial(super().assign, roster, keys)
        return call_within(assign, self.limit, "the rank policy")
