"""The interface of a communication back end.

To add one, subclass this and list it in `__init__`.
"""

import abc
import contextlib
from collections.abc import Callable
from typing import Any, ClassVar

import attrs

from inprocess._interfaces.participant import Participant
from inprocess._os.environment import Environment
from inprocess._torch.device import Device
from inprocess._torch.patches import Patches
from inprocess._torch.stores import AttemptStore
from inprocess._watchdog.watchdog import Watchdog
from inprocess.config import FaultToleranceConfig


@attrs.frozen(kw_only=True)
class Host:
    """What a back end may use of the wrapped call."""

    config: FaultToleranceConfig
    patches: Patches
    environment: Environment
    stack: contextlib.ExitStack
    """Closes when the call ends."""
    device: Device
    watchdog: Watchdog
    store: Callable[[], AttemptStore | None]
    fail: Callable[[Exception], None]
    """Ends the running attempt for an error that no code of the function's will raise."""
    is_ending: Callable[[], bool]
    """Whether an abort has been asked for. It asks for one if the function is sure to fail."""


class Backend(Participant, abc.ABC):
    """Aborts and releases one library's groups. `native` is torch's object for one of them."""

    BROKEN: ClassVar[str]
    """Matches the text of an error that says that a wait failed for want of a peer."""

    OWN_FAULT: ClassVar[str] = "(?!)"
    """Matches the text of one that looks like that, but is this rank's own fault."""

    @abc.abstractmethod
    def __init__(self, host: Host) -> None: ...

    @abc.abstractmethod
    def track(self, native: Any) -> None:
        """Takes a new group on, if it is this library's."""

    @abc.abstractmethod
    def forget(self, native: Any) -> None:
        """Lets go of a group that has been destroyed or split."""

    def is_waiting(self, patience: float) -> bool:
        """Whether an operation that the stack does not show is pending for `patience` seconds."""
        return False


def natives(group: Any) -> list[Any]:
    """The back ends' own objects in `group`, which `TORCH_DISTRIBUTED_DEBUG=DETAIL` wraps."""
    found = [group._get_backend(device) for device in group._device_types]
    return list(dict.fromkeys(getattr(native, "wrapped_pg", native) for native in found))
