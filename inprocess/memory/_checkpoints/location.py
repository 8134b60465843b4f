"""Which directory `checkpoint_dir` names."""

import contextlib
import logging
import os
from pathlib import Path

from inprocess.memory._checkpoints.directory import Directory

_warned: set[Path] = set()


def locate(given: str | os.PathLike[str], speaks: bool) -> Path:
    """`~` is the home directory, unless version 0.1.0 left checkpoints in a folder of that name."""
    literal, meant = Path(given).absolute(), Path(os.path.expanduser(given)).absolute()
    with contextlib.suppress(OSError):
        if literal != meant and Directory(literal, "").everyones():
            if speaks and literal not in _warned:
                _warned.add(literal)
                logging.getLogger("inprocess").warning(
                    "inprocess: checkpoints stay in %s, which already holds some. Move them to %s "
                    "between jobs, to keep them in the home directory.",
                    *(literal, meant),
                )
            return literal
    return meant
