"""Compiled code is kept across attempts, but the groups that it was traced with must not be.

A graph gets its groups from its inputs or by name. Only the example values of its trace, and the
copies of meshes in its guards, hold the old ones. They get stand-ins with no backend, and are not
emptied, since a backward graph may yet be compiled from them.
"""

import sys
from typing import Any

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from inprocess._os import introspection


def example_kinds() -> list[type]:
    """The class that stands for a group or a mesh in a trace, once it is imported."""
    registry = sys.modules.get("torch._library.fake_class_registry")
    return [kind] if (kind := getattr(registry, "FakeScriptObject", None)) else []


def unpin(groups: list[dist.ProcessGroup]) -> None:
    """Takes `groups` out of what the compiler keeps."""
    if not (kinds := example_kinds()):
        return
    examples: list[Any] = [*map(vars, introspection.instances(*kinds))]
    stand_ins = {id(group): _stand_in(group) for group in groups}
    for members in examples:
        _replace(members, stand_ins)
    traced = [_replace(members.get("_pg_registry", {}), stand_ins) for members in examples]
    if any(traced):  # Otherwise a mesh that lives on is the user's, and is to be reported.
        for mesh in introspection.instances(DeviceMesh):
            _replace(vars(mesh).get("_pg_registry", {}), stand_ins)


def _replace(held: dict[str, Any], stand_ins: dict[int, dist.ProcessGroup]) -> bool:
    changes: dict[str, Any] = {}
    for name, value in held.items():
        if id(value) in stand_ins:
            changes[name] = stand_ins[id(value)]
        elif callable(value) and id(owner := getattr(value, "__self__", None)) in stand_ins:
            changes[name] = getattr(stand_ins[id(owner)], name)
    held.update(changes)
    return bool(changes)


def _stand_in(group: dist.ProcessGroup) -> dist.ProcessGroup:
    return dist.ProcessGroup(dist.HashStore(), group.rank(), group.size())
