"""The interface of a communication back end.

To add one, subclass this and list it in `__init__`.
"""

import abc
from typing import Any, ClassVar

import attrs

from inprocess._interfaces.participant import Participant
from inprocess._os.environment import Environment
from inprocess._torch.patches import Patches
from inprocess.config import FaultToleranceConfig


@attrs.frozen(kw_only=True)
class Host:
    """What a back end may use of the wrapped call."""

    config: FaultToleranceConfig
    patches: Patches
    environment: Environment


class Backend(Participant, abc.ABC):
    """Aborts and releases one library's groups. `native` is torch's object for one of them."""

    BROKEN: ClassVar[str]
    """Matches the text of an error that says that a wait failed for want of a peer."""

    @abc.abstractmethod
    def __init__(self, host: Host) -> None: ...

    @abc.abstractmethod
    def track(self, native: Any) -> None:
        """Takes a new group on, if it is this library's."""

    @abc.abstractmethod
    def forget(self, native: Any) -> None:
        """Lets go of a group that the user has destroyed."""

    def is_waiting(self) -> bool:
        """Whether an operation is pending that the function's stack does not show."""
        return False
