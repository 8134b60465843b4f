"""Megatron keeps its groups, its ranks in them and its counters in globals."""

from typing import Any

from inprocess._torch.module_globals import clear_globals

_CLEARED = {
    "megatron.core.parallel_state": r"_[A-Z_]+|_global_process_group_list",
    "megatron.core.num_microbatches_calculator": "_GLOBAL_NUM_MICROBATCHES_CALCULATOR",
    "megatron.core.rerun_state_machine": "_GLOBAL_RERUN_STATE_MACHINE",
    "megatron.core.tensor_parallel.random": "_CUDA_RNG_STATE_TRACKER.*|IS_CHECKPOINTING",
    "megatron.core.transformer.moe.moe_utils": "_MOE_LAYER_WISE_LOGGING_TRACKER",
    "megatron.core.transformer.moe.fused_a2a": "_buffer|_hybrid_ep_buffer",
    "megatron.training.global_vars": "_GLOBAL_[A-Z_]+",
}


def forget_megatron(parallel_state: Any) -> None:
    """Its own `destroy_model_parallel` leaves some groups, and all the other modules."""
    clear_globals(_CLEARED)
    if parallel_state.is_initialized():
        raise RuntimeError("its groups are still set")
