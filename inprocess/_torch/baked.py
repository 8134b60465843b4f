"""Tells whether a compilation may bake in a rank, a world size or a place in a mesh.

Dynamo guards the plain Python values that it reads, so code that got its rank from one is compiled
again when that changes. It has no guard on what it asks of `torch.distributed`, nor on what is read
by Python code that it does not trace itself. In doubt, the answer is yes.
"""

import os
import types
from typing import Any

import torch
from torch import fx
from torch.utils._pytree import tree_leaves

_DISTRIBUTED = "torch.distributed", "torch._C._distributed"
_DEFINITIONS = types.FunctionType, types.BuiltinFunctionType, types.MethodType, type
_PURE_MODULES = "torch", "_operator", "operator", "math", "builtins"
_PURE_OPERATORS = "aten", "prims", "higher_order"
_CALL_PYTHON = "flat_apply", "invoke_leaf_function"


def in_value(value: object) -> bool:
    """For a value that Dynamo has come across."""
    kind = type(value)
    if issubclass(kind, torch.nn.Module):  # Its attributes and methods are met one by one.
        return False
    if issubclass(kind, types.ModuleType):
        return str(vars(value).get("__name__")).startswith(_DISTRIBUTED)
    if issubclass(kind, _DEFINITIONS):
        return hasattr(value, "_dynamo_marked_constant") or _is_distributed(value)
    return value is os.environ or any(map(_is_distributed, kind.__mro__))


def in_graph(graph: fx.GraphModule) -> bool:
    """For a traced graph, whose tensor subclasses and foreign functions are traced again later."""
    parts = [part for part in graph.modules() if isinstance(part, fx.GraphModule)]
    return any(_runs_python(node, part) for part in parts for node in part.graph.nodes)


def _is_distributed(definition: object) -> bool:
    return str(getattr(definition, "__module__", "")).startswith(_DISTRIBUTED)


def _runs_python(node: fx.Node, graph: fx.GraphModule) -> bool:
    if any(map(_is_subclass, tree_leaves(node.meta.get("example_value")))):
        return True
    if node.op == "call_module":
        return not isinstance(graph.get_submodule(str(node.target)), fx.GraphModule)
    return node.op == "call_function" and not _is_pure(node.target)


def _is_subclass(value: object) -> bool:
    plain = torch.Tensor, torch.nn.Parameter, torch._subclasses.FakeTensor
    return isinstance(value, torch.Tensor) and type(value) not in plain


def _is_pure(function: Any) -> bool:
    if isinstance(function, torch._ops.OpOverloadPacket):
        return function._qualified_op_name.partition("::")[0] in _PURE_OPERATORS
    if isinstance(function, torch._ops.OpOverload | torch._ops.HigherOrderOperator):
        return function.namespace in _PURE_OPERATORS and function.__name__ not in _CALL_PYTHON
    owner = getattr(function, "__objclass__", function)  # A method of a class that is built in.
    package = str(getattr(owner, "__module__", "")).partition(".")[0]
    return package in _PURE_MODULES and not _is_distributed(owner)
