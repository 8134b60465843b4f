"""Environment variables that last for one wrapped call."""

import os
import pkgutil
from collections.abc import Mapping


class Environment:
    """Sets variables, and puts the first values back."""

    def __init__(self) -> None:
        self._before: dict[str, str | None] = {}

    def set(self, variables: Mapping[str, object]) -> None:
        for name, value in variables.items():
            self._before.setdefault(name, os.environ.get(name))
            os.environ[name] = str(value)

    def restore(self) -> None:
        for name, value in self._before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


class InheritedVariables:
    """Gives the process that unpickles it these variables as they are here."""

    def __init__(self, *names: str) -> None:
        self._variables = {name: os.environ[name] for name in names if name in os.environ}

    def __reduce__(self) -> tuple[object, ...]:
        """Names nothing of ours, since the child has yet to be given its `sys.path`."""
        return pkgutil.resolve_name, ("os:environ",), None, None, iter(self._variables.items())
