"""Paths on the command line."""

import os
from pathlib import Path


def path(text: str) -> Path:
    """No shell expands the `~` in `--html=~/page.html`, nor in a variable that a file sets."""
    return Path(os.path.expanduser(text))
