"""Batches that are the same at any world size."""

import hashlib
import os
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import attrs
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset

from inprocess.data._indices import Seeded
from inprocess.data._skipper import Skipper

if TYPE_CHECKING:
    from inprocess.call import CallWrapper

__all__ = ["GlobalBatchLoader"]

_FORMAT_VERSION = 1


@attrs.frozen(kw_only=True)
class _Order:
    """The order of samples, which depends on nothing but these values."""

    samples: int
    batch_size: int
    shuffle: bool
    seed: int
    drop_last: bool

    @property
    def steps(self) -> int:
        whole, rest = divmod(self.samples, self.batch_size)
        return whole + bool(rest and not self.drop_last)

    def seed_for(self, *purpose: object) -> int:
        return int.from_bytes(hashlib.sha256(repr((self.seed, *purpose)).encode()).digest()[:7])

    def of_epoch(self, epoch: int) -> torch.Tensor:
        if not self.shuffle:
            return torch.arange(self.samples)
        generator = torch.Generator().manual_seed(self.seed_for("order", epoch))
        return torch.randperm(self.samples, generator=generator)


class _Shares:
    """What is left of an epoch for one rank. It is the DataLoader's batch sampler."""

    def __init__(self, order: _Order) -> None:
        self._order, self._indices = order, torch.empty(0)
        self._rank, self._replicas = 0, 1
        self.steps: list[int] = []

    def plan(self, epoch: int, steps: list[int], rank: int, replicas: int) -> None:
        self._indices, self.steps = self._order.of_epoch(epoch), steps
        self._rank, self._replicas = rank, replicas

    def __iter__(self) -> Iterator[list[int]]:
        for step in self.steps:
            batch = self._batch(step)
            # A rank with no sample must still join the step's collectives. Its weight is 0.
            share = Seeded(batch[self._rank :: self._replicas].tolist() or batch[:1].tolist())
            share.seed = self._order.seed_for("workers", step, self._rank)
            yield share

    def weight(self, step: int) -> float:
        size = len(self._batch(step))
        return len(range(self._rank, size, self._replicas)) * self._replicas / size

    def _batch(self, step: int) -> torch.Tensor:
        start = step % self._order.steps * self._order.batch_size
        return self._indices[start : start + self._order.batch_size]


def _whole(name: str, value: int, minimum: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < minimum:
        raise ValueError(f"{name}={value!r} is not a whole number of {minimum} or more.")
    return int(value)


class GlobalBatchLoader:
    """Samples global batches of `batch_size` in one order, and loads this rank's share of each.

    Iterating yields what is left of the current epoch. `rank` and `num_replicas` place this process
    among the data-parallel replicas; by default every rank is one. With `skip_after`, a batch that
    has ended that many attempts in a row is skipped; that needs `call`, and every active rank must
    then make the loader. Other keywords go to `DataLoader`.
    """

    # It owns the DataLoader because a bare sampler cannot tell consumption from prefetching, and it
    # is not one because frameworks would shard it a second time.

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        *,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        rank: int | None = None,
        num_replicas: int | None = None,
        skip_after: int | None = None,
        call: "CallWrapper | None" = None,
        **options: Any,
    ) -> None:
        if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
            raise TypeError("GlobalBatchLoader needs a dataset with a length and indices.")
        for name in {"sampler", "batch_sampler", "generator", "in_order"} & options.keys():
            raise TypeError(f"GlobalBatchLoader decides the order itself, and takes no {name}.")
        self._order = order = _Order(
            samples=len(dataset),
            batch_size=_whole("batch_size", batch_size, 1),
            shuffle=bool(shuffle),
            seed=_whole("seed", seed, 0),
            drop_last=bool(drop_last),
        )
        if not order.steps:
            raise ValueError(f"{order.samples} samples make no batch of {batch_size}.")
        self._given_place = _check_place(rank, num_replicas)
        self._shares, self._step, self._weight = _Shares(order), 0, 1.0
        self._mid_epoch = self._only_its_end = False
        # A generator of its own, or starting in mid-epoch would shift the model's dropout.
        self._generator = torch.Generator()
        self._loader: DataLoader[Any] = DataLoader(
            dataset, batch_sampler=self._shares, generator=self._generator, **options
        )
        self._skipper = Skipper()
        if skip_after is not None:
            if call is None:
                raise TypeError("skip_after needs the attempt's CallWrapper: pass call=call.")
            self._skipper = Skipper.agree(call, repr(order), _whole("skip_after", skip_after, 1))

    @property
    def step(self) -> int:
        """How many batches were handed out or skipped, over all epochs. Assign to resume."""
        return self._step

    @step.setter
    def step(self, step: int) -> None:
        self._step, self._mid_epoch = _whole("step", step, 0), False

    @property
    def epoch(self) -> int:
        """That of the next batch."""
        return self._step // self._order.steps

    def epochs(self, count: int) -> Iterator[int]:
        """The numbers of the epochs that are left of `count`. Iterate the loader once in each.

        If the position is that of an epoch's last batch, that epoch comes first, with no batch, so
        that what follows the inner loop is not left out.
        """
        self._only_its_end = self._mid_epoch and self._step % len(self) == 0
        return iter(range(self.epoch - self._only_its_end, count))

    @property
    def weight(self) -> float:
        """Multiply the last share's mean loss by it, and the ranks average to the global mean."""
        return self._weight

    @property
    def skipped(self) -> tuple[int, ...]:
        """The steps that `skip_after` has ruled out."""
        return tuple(self._skipper.skipped)

    def __len__(self) -> int:
        return self._order.steps

    def __iter__(self) -> Iterator[Any]:
        if self._only_its_end:
            self._mid_epoch = self._only_its_end = False
            return
        epoch, (rank, replicas) = self.epoch, self._given_place or _place_in_world()
        end, expected = (epoch + 1) * len(self), self._step
        steps = [step for step in range(self._step, end) if step not in self._skipper.skipped]
        self._shares.plan(epoch, steps, rank, replicas)
        self._generator.manual_seed(self._order.seed_for("workers", self._step, rank))
        batches = iter(self._loader)
        for step in steps:
            if self._step != expected or self._shares.steps is not steps:
                raise RuntimeError("The loader was moved during iteration. Iterate it anew.")
            self._skipper.hand_out(step)
            batch = next(batches)
            self._step = expected = step + 1
            self._weight, self._mid_epoch = self._shares.weight(step), True
            yield batch
        self._skipper.hand_out(None)
        self._step = end if self._step == expected else self._step
        self._mid_epoch = False

    def state_dict(self) -> dict[str, int]:
        """The same on every rank, and valid at any world size."""
        return {
            "version": _FORMAT_VERSION,
            "step": self._step,
            "mid_epoch": int(self._mid_epoch),
            **attrs.asdict(self._order),
        }

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """Refuses a position of another dataset length, batch size or order."""
        if state.get("version") != _FORMAT_VERSION:
            raise ValueError(
                f"The position is not of version {_FORMAT_VERSION}, but {state.get('version')!r}."
            )
        for name, value in attrs.asdict(self._order).items():
            if state.get(name) != value:
                raise ValueError(
                    f"The position was saved with {name}={state.get(name)!r}, and this loader has "
                    f"{value!r}, so it would name other samples."
                )
        self.step = state["step"]
        self._mid_epoch = bool(state.get("mid_epoch"))


def _check_place(rank: int | None, replicas: int | None) -> tuple[int, int] | None:
    if rank is None and replicas is None:
        return None
    if rank is None or replicas is None:
        raise TypeError("Pass both rank and num_replicas, or neither.")
    if _whole("rank", rank, 0) >= _whole("num_replicas", replicas, 1):
        raise ValueError(f"rank={rank} is outside num_replicas={replicas}.")
    return rank, replicas


def _place_in_world() -> tuple[int, int]:
    if dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return int(os.environ.get("RANK") or 0), int(os.environ.get("WORLD_SIZE") or 1)
