"""A call with the wrapper disabled: the same phases, with no participant that restarts."""

import operator
import os
from typing import Any

from inprocess._restart.entry import Function, call_to_the_end
from inprocess._restart.participants import Participants
from inprocess._restart.setup import Setup
from inprocess._torch.stores import LaunchStore
from inprocess._watchdog.limits import Limits
from inprocess._watchdog.scope import Gate
from inprocess.call import CallWrapper, Services
from inprocess.memory._capture.cache import SnapshotCache
from inprocess.memory._checkpoints.owner import Owner
from inprocess.memory._keeper import MemoryKeeper
from inprocess.state import Mode, State
from inprocess.timeouts import Timeouts


def run(setup: Setup, function: Function) -> Any:
    config, rank, size = setup.config, setup.launch.rank, setup.launch.world_size
    state = State(
        rank=rank,
        world_size=size,
        initial_rank=rank,
        initial_world_size=size,
        active_rank=rank,
        active_world_size=size,
        mode=Mode.ACTIVE,
    )
    pid, limits, cache, participants = os.getpid(), Limits(config), SnapshotCache(), Participants()
    owner = Owner(config.checkpoints_kept)
    services = Services(
        config=config,
        gate=Gate(),
        limits=limits,
        timeouts=Timeouts(config, limits),
        store=LaunchStore(setup.launch),
        memory=MemoryKeeper(cache, owner, operator.call),
        layout=setup.layout,
    )
    participants.add(services.memory)
    participants.begin(state, setup.launch.master or ("", 0))
    services.gate.progress.begin(limits)
    call = CallWrapper(state, None, services)
    try:
        return call_to_the_end(lambda: function(call), participants.finish)
    finally:
        if os.getpid() == pid:
            participants.release(aborted=False)
            cache.close()
            owner.close()
