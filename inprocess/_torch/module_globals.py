"""Empties the globals in which a framework keeps what belongs to one attempt."""

import re
import sys
from collections.abc import Mapping


def clear_globals(patterns: Mapping[str, str]) -> None:
    """In each of these modules that is imported, clears the globals whose names match."""
    for module, pattern in patterns.items():
        names = vars(sys.modules[module]) if module in sys.modules else {}
        for name in filter(re.compile(pattern).fullmatch, list(names)):
            value = names[name]
            if isinstance(value, dict):
                value.clear()
            else:
                names[name] = False if isinstance(value, bool) else None
