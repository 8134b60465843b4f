"""Prints the public names and options of the `inprocess` that is imported, as in `names.jsonl`."""

import enum
import importlib
import inspect
import json
import pkgutil
import re

import attrs

import inprocess
from inprocess.cli import main

MADE_BY_THE_WRAPPER = "CallWrapper", "Memory", "Timeouts"
PRIVATE_FIELDS = "planned_restarts", "speaks", "speaker_was_lost"


def parameters(thing):
    """The name, kind and default of each parameter."""
    try:
        given = inspect.signature(thing).parameters.values()
    except (TypeError, ValueError):
        return []
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in given
        if p.name not in PRIVATE_FIELDS
    ]


def members(path, thing):
    made_by_users = thing.__name__ not in MADE_BY_THE_WRAPPER and type(thing) is not enum.EnumType
    yield path, parameters(thing) if made_by_users else []
    if inspect.isclass(thing) and issubclass(thing, BaseException):
        yield from ((f"{path} is a {base.__name__}", []) for base in thing.__mro__[1:-1])
    for name, member in vars(thing).items() if inspect.isclass(thing) else ():
        if not name.startswith("_") and name not in PRIVATE_FIELDS:
            yield f"{path}.{name}", parameters(member) if inspect.isfunction(member) else []


def names():
    found = pkgutil.walk_packages(inprocess.__path__, "inprocess.")
    paths = [path for _, path, _ in found if not re.search(r"\._|\.cli|\.integrations", path)]
    for module in map(importlib.import_module, ["inprocess", *paths]):
        for name in getattr(module, "__all__", ()):
            if inspect.ismodule(thing := getattr(module, name)):
                yield f"{module.__name__}.{name}", []
            else:
                yield from members(f"{module.__name__}.{name}", thing)
    for name, value in attrs.asdict(inprocess.FaultToleranceConfig()).items():
        yield f"{name}={value!r}", []
    for name, command in main.commands.items():
        for parameter in command.params:
            yield from ((f"inprocess {name} {flag}", []) for flag in parameter.opts)


if __name__ == "__main__":
    print(*map(json.dumps, names()), sep="\n")
