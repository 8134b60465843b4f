"""Files that another process may be reading."""

import os
from collections.abc import Callable
from pathlib import Path


def replace(path: Path, make: Callable[[Path], object]) -> None:
    """`make` creates the new file under another name, so a reader never sees half of it."""
    new = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        make(new)
        new.replace(path)
    finally:
        new.unlink(missing_ok=True)
