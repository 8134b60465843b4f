"""State in torch that outlives an attempt, and what resets it."""

import contextlib
import functools
import logging
import sys
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from inprocess import _text
from inprocess._interfaces.participant import Context, Participant
from inprocess._os import introspection
from inprocess._torch import compiler, patch_table
from inprocess._torch.patches import Patches, misfits
from inprocess.exception import RestartError
from inprocess.state import State

_log = logging.getLogger("inprocess")


class Placement(NamedTuple):
    """A rank and a world size, which caches may have baked in."""

    rank: int
    world_size: int

    def __str__(self) -> str:
        return f"rank {self.rank} of {self.world_size}"


class Reset(NamedTuple):
    """Clears one library's state. To add one, list it in a table below."""

    module: str
    """It acts only if this is imported, and is given it."""
    act: Callable[[Any], None]
    vital: bool = True
    """Whether results go wrong without it, and not only memory."""


def forget_shardings(tensor: Any) -> None:
    """Meshes of one shape compare equal, so a cache returns the old one's coordinates.

    Torch's own helper for the first two is in its `debug` module, which needs NumPy.
    """
    tensor.DTensor._op_dispatcher.sharding_propagator.propagate_op_sharding.cache_clear()
    vars(torch._C)["_clear_DTensor_sharding_propagator_cache"]()
    tensor._redistribute._gen_transform_infos.cache_clear()
    tensor._redistribute.clear_redistribute_planner_cache()


def forget_mesh_generator(tensor: Any) -> None:
    _clear_global(tensor._random, "_rng_tracker")


def release_meshes(tensor: Any) -> None:
    tensor._collective_utils.MeshTopoInfo.build_from_mesh.cache_clear()
    tensor._sharding_prop.ShardingPropagator._propagate_tensor_meta_cached.cache_clear()


def forget_symmetric_memory(module: Any) -> None:
    """These go by a group's name, which the next attempt gives to a new group."""
    module._group_name_to_store.clear()
    module._group_name_to_workspace_tensor.clear()
    getattr(module, "_symm_mem_pools", {}).clear()


def forget_save_plans(planner: Any) -> None:
    """With plan caching, a rank says "as before" to a coordinator that may never have heard it."""
    for name, cache in vars(planner.SavePlanner).items():
        if name.startswith("_cached_"):
            cache.clear()


def forget_compiler_groups(distributed: Any) -> None:
    _clear_global(distributed, "_COMPILE_PG")
    _clear_global(distributed, "_GUARD_PG")


def unbind_scaler(module: Any) -> None:
    _unbind_default_group(module.ShardedGradScaler.__init__)


def unbind_zero(module: Any) -> None:
    _unbind_default_group(module._broadcast_object)


def release_flat_parameters(module: Any) -> None:
    """FSDP1's views and hooks close cycles through C++, which would keep the model."""
    for parameter in introspection.instances(torch.nn.Parameter):
        if isinstance(parameter, module.FlatParameter):
            if hook := vars(parameter).pop("_post_backward_hook_state", None):
                hook[-1].remove()
            parameter._param_infos = parameter._shared_param_infos = ()
            parameter._modules, parameter._tensors = set(), None


def release_queued_nodes(autograd: Any) -> None:
    """A backward pass that fails leaves its graph in this thread's queue, until the next pass."""
    with torch.inference_mode(False):
        autograd.backward(torch.zeros((), device="cpu", requires_grad=True))


def _clear_global(module: Any, name: str) -> None:
    getattr(module, name)  # Assigning alone would not notice that it was renamed.
    setattr(module, name, None)


def _unbind_default_group(function: Any) -> None:
    """`group=dist.group.WORLD` as a default is the group that was live at the import."""
    function.__defaults__ = tuple(
        None if isinstance(value, dist.ProcessGroup) else value for value in function.__defaults__
    )


AFTER_EACH_ATTEMPT = [
    Reset("torch.distributed.tensor", forget_shardings),
    Reset("torch.distributed.tensor", forget_mesh_generator),
    Reset("torch.distributed.tensor", release_meshes, vital=False),
    Reset("torch.distributed._symmetric_memory", forget_symmetric_memory),
    Reset("torch.distributed.checkpoint.planner", forget_save_plans),
    Reset("torch._dynamo.distributed", forget_compiler_groups, vital=False),
    Reset("torch.distributed.fsdp.sharded_grad_scaler", unbind_scaler, vital=False),
    Reset("torch.distributed.optim.zero_redundancy_optimizer", unbind_zero, vital=False),
]
# A function that completes may return its model.
AFTER_AN_ABORT = [Reset("torch.distributed.fsdp._flat_param", release_flat_parameters, vital=False)]
# Not on a spare, where a first backward pass would start the GPU's driver during the restart.
AFTER_AN_ABORT_IF_ACTIVE = [Reset("torch.autograd", release_queued_nodes, vital=False)]
ON_ANOTHER_PLACEMENT = [Reset("torch._dynamo", compiler.drop_placed_code)]

_last_placement: Placement | None = None
"""Where this process last ran a function, perhaps in an earlier wrapped call."""


class Resets(Participant):
    """Runs the tables above, on the function's thread, since DTensor's caches are per thread.

    A reset that fails costs a warning, until the process would take another rank without it.
    """

    def __init__(self, after_each: list[Reset], before_reentry: list[Reset]) -> None:
        """Those two are the frameworks'."""
        self._after_each, self._before_reentry = AFTER_EACH_ATTEMPT + after_each, before_reentry
        self.before_each_attempt: list[Reset] = []
        """For state that was noted when the wrapped call began."""
        self._missed: str | None = None
        self._warned: set[str] = set()
        self._excepthook = sys.excepthook
        self._is_active = False

    def begin(self, context: Context) -> None:
        self._is_active = context.state.active_rank is not None

    def release(self, aborted: bool) -> None:
        self._run(self._after_each + (AFTER_AN_ABORT if aborted else []))
        if aborted and self._is_active:
            self._run(AFTER_AN_ABORT_IF_ACTIVE)
        if getattr(sys.excepthook, "__module__", "") == dist.init_process_group.__module__:
            sys.excepthook = self._excepthook  # Each init wraps it again.

    def reset(self, before: State | None, after: State) -> None:
        self._run(self.before_each_attempt)
        if after.active_rank is not None:
            self._take(Placement(after.active_rank, after.active_world_size or 0))

    def _run(self, resets: Iterable[Reset]) -> None:
        for name, act, vital in resets:
            if module := sys.modules.get(name):
                try:
                    act(module)
                except Exception as error:
                    self._failed(name, error, vital)

    def _failed(self, module: str, error: Exception, vital: bool) -> None:
        library = module.partition(".")[0]
        version = getattr(sys.modules.get(library), "__version__", "of unknown version")
        problem = f"{module} cannot be reset in {library} {version} ({_text.exception(error)})"
        if vital:
            self._missed = problem
        if problem not in self._warned:
            self._warned.add(problem)
            outcome = "This process cannot take another rank" if vital else "Memory may leak"
            _log.warning("inprocess: %s. %s.", problem, outcome)

    def _take(self, placement: Placement) -> None:
        """Takes a placement, unless state from another remains."""
        global _last_placement
        if _last_placement:
            self._run(self._before_reentry)
        if _last_placement and _last_placement != placement:
            self._run(ON_ANOTHER_PLACEMENT)
            unfit = (text[:-1] for p, text in misfits.items() if p.need == "renumbering")
            if missed := self._missed or next(unfit, None):
                raise RestartError(
                    f"This process was {_last_placement} and would give wrong results as "
                    f"{placement}: {missed}. Install a version that docs/support.md lists."
                )
        _last_placement = placement
        with contextlib.suppress(KeyError, AttributeError):
            # Lightning read RANK at its import, and corrects that only once a strategy is set up.
            sys.modules["lightning_utilities.core.rank_zero"].rank_zero_only.rank = placement.rank


_wrappers: list[weakref.ref[Any]] = []
"""Of the process, since a later wrapped call may wrap the same module."""


class DdpWrappers:
    """Notes each DDP wrapper as it is made."""

    def __init__(self, patches: Patches) -> None:
        self._modules: list[weakref.ref[nn.Module]] = []
        patches.add(patch_table.DDP_WRAPPERS, wrap=self._wrap)

    def detach(self, parallel: Any) -> None:
        """Removes old reducers' hooks, which would still fire, and the failed step's gradients."""
        modules, self._modules = self._modules, []
        for ref in modules:
            if (module := ref()) is not None:
                module.zero_grad()
        while _wrappers:
            if hasattr(wrapper := _wrappers.pop()(), "reducer"):
                parallel.DistributedDataParallel._remove_autograd_hooks(wrapper)
                for hook in vars(wrapper).get("_accum_grad_hooks", ()):  # It may be half built.
                    hook.remove()
                vars(wrapper)["_pre_forward"] = functools.partial(_refuse, weakref.ref(wrapper))

    def _wrap(self, wrapped: Any, wrapper: Any, args: Any, kwargs: Any) -> Any:
        _wrappers.append(weakref.ref(wrapper))
        self._modules.append(weakref.ref(wrapper.module))
        return wrapped(*args, **kwargs)


def _refuse(wrapper: weakref.ref[Any], /, *args: Any, **kwargs: Any) -> Any:
    """Without its hooks, a wrapper would let each replica train by itself."""
    if torch.is_grad_enabled():
        raise RestartError(
            "This DistributedDataParallel was built in an attempt that has ended, and its process "
            "group is gone. Keep the module if you like, but wrap it anew in each attempt."
        )
    return DistributedDataParallel._pre_forward(wrapper(), *args, **kwargs)  # type: ignore[arg-type]
