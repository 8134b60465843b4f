"""Follows the indices that a plain `DataLoader` draws, and passes over them without loading."""

import array
import contextlib
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset


class Indices:
    """Stands between a loader's iterators and its sampler. The loader's attributes stay its own."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._loader, self._sampler = loader, loader._index_sampler
        self.skip = 0
        """How many batches the next pass leaves out."""
        self.drawn = self.checksum = 0
        vars(loader)["_get_iterator"] = self._make_iterator
        if loader._iterator is not None:
            loader._iterator._index_sampler = self

    @staticmethod
    def fits(loader: Any) -> bool:
        plain = getattr(type(loader), "_get_iterator", None) is DataLoader._get_iterator
        return plain and not isinstance(loader.dataset, IterableDataset)

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        self.drawn = self.checksum = 0
        return self._draw(iter(self._sampler))

    def _draw(self, batches: Iterable[Any]) -> Iterator[Any]:
        skip, self.skip = self.skip, 0
        for batch in batches:
            self.drawn += 1
            with contextlib.suppress(TypeError, OverflowError):  # Keys need not be numbers.
                numbers = array.array("q", batch if isinstance(batch, list) else [batch])
                self.checksum = zlib.crc32(numbers, self.checksum)
            if self.drawn > skip:
                yield batch

    def _make_iterator(self) -> Any:
        fields = vars(self._loader)
        name = "batch_sampler" if self._loader._auto_collation else "sampler"
        try:
            fields[name] = self
            return DataLoader._get_iterator(self._loader)
        finally:
            fields[name] = self._sampler


def has_workers(loader: Any) -> bool:
    """Whether persistent workers are running. A pass that starts them draws one more seed."""
    return bool(getattr(loader, "persistent_workers", False)) and loader._iterator is not None


def set_workers(loader: Any, running: bool) -> None:
    if running and not has_workers(loader):
        iter(loader)
    elif has_workers(loader) and not running:
        loader._iterator = None
