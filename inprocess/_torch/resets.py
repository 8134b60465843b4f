"""State in torch that outlives an attempt. Each reset acts only if its module is imported."""

import sys

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d


def forget_groups() -> None:
    """Also after an init that failed half-way, which leaves the counter of group names at 1."""
    if dist.is_initialized():
        dist.destroy_process_group()
    for name in ("pg_map", "pg_names", "pg_group_ranks", "pg_backend_config", "pg_to_tag"):
        getattr(c10d._world, name).clear()
    c10d._world.tags_to_pg.clear()
    c10d._unregister_all_process_groups()
    c10d._world.group_count = 0


def clear_dtensor_caches() -> None:
    """They hold the old mesh coordinates and groups. Per thread: call it on the function's."""
    if tensor := sys.modules.get("torch.distributed.tensor"):
        from torch.distributed.tensor.debug import _clear_sharding_prop_cache

        _clear_sharding_prop_cache()
        tensor._redistribute._gen_transform_infos.cache_clear()
        tensor._redistribute.clear_redistribute_planner_cache()
        tensor._collective_utils.MeshTopoInfo.build_from_mesh.cache_clear()
        tensor._random._rng_tracker = None


def drop_compiled_code() -> None:
    """Rank and world size are baked into it with no guard."""
    if dynamo := sys.modules.get("torch._dynamo"):
        dynamo.reset()


def end_checkpoint_process() -> None:
    module = sys.modules.get("torch.distributed.checkpoint._async_process_executor")
    if module and (writer := module._CHECKPOINT_PROCESS) is not None:
        writer._save_process.kill()
        writer._save_process.join(5)
        vars(module)["_CHECKPOINT_PROCESS"] = None
