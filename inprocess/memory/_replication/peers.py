"""Messages between the ranks, on a Gloo group that the user's collectives never meet."""

import array
from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec
import torch
import torch.distributed as dist

from inprocess.memory._capture.codec import from_bytes, to_bytes

T = TypeVar("T")

_VOTES = 0x10


class Peers:
    """Barriers and exchanges of small values."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        """`group` is `None` where there is only one rank."""
        self.group: Any = group
        self.rank, self.size = (group.rank(), group.size()) if group else (0, 1)

    def barrier(self) -> None:
        if self.group:
            self.group.barrier().wait()

    def any(self, flag: bool) -> bool:
        """A barrier that tells whether any rank raised `flag`."""
        return bool(self.maxima([flag])[0])

    def maxima(self, numbers: list[int]) -> list[int]:
        """A barrier that gives the highest of each of the ranks' `numbers`.

        It is made of sends, since a collective would wake one of Gloo's threads and wait for it.
        """
        for step in (1 << power for power in range((self.size - 1).bit_length())):
            ours, others = array.array("q", numbers), array.array("q", numbers)
            mine, theirs = (torch.frombuffer(each, dtype=torch.uint8) for each in (ours, others))
            receipt = self.group.recv([theirs], (self.rank - step) % self.size, _VOTES)
            self.group.send([mine], (self.rank + step) % self.size, _VOTES).wait()
            receipt.wait()
            numbers = list(map(max, ours, others))
        return numbers

    def gather(self, value: T, kind: Any) -> list[T]:
        return list(self.exchange(dict.fromkeys(range(self.size), value), kind).values())

    def exchange(self, outgoing: Mapping[int, T], kind: Any) -> dict[int, T]:
        """Every rank calls it with what it has for whom, and gets what came from whom."""
        if not self.group:
            return dict(outgoing)
        encode = msgspec.msgpack.encode
        bodies = [encode(outgoing[r]) if r in outgoing else b"" for r in range(self.size)]
        sent = [*map(len, bodies)]
        sizes = torch.empty(self.size, dtype=torch.int64, device="cpu")
        self.group.alltoall_base(sizes, torch.tensor(sent, device="cpu"), [], []).wait()
        got = sizes.tolist()
        data = torch.empty(sum(got), dtype=torch.uint8, device="cpu")
        self.group.alltoall_base(data, from_bytes(b"".join(bodies)), got, sent).wait()
        return {
            rank: msgspec.msgpack.decode(to_bytes(body), type=kind)
            for rank, body in enumerate(data.split(got))
            if len(body)
        }
