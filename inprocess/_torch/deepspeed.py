"""DeepSpeed keeps its back end, its groups and its counters in globals."""

from typing import Any

from inprocess._os import introspection
from inprocess._torch.module_globals import clear_globals

_CLEARED = {
    "deepspeed.comm.comm": "cdb|(nccl|mpi|ccl|hccl)_backend",
    "deepspeed.utils.groups": "_[A-Z_]+_GROUP(_RANKS|_TABLE)?|_MPU_[A-Z_]+|mpu|mesh_device",
    "deepspeed.runtime.pipe.p2p": "_groups|_grid",
    "deepspeed.runtime.sequence_parallel.parallel_state_sp": "_SEQUENCE_[A-Z_]+_GROUP",
    "deepspeed.runtime.activation_checkpointing.checkpointing": "mp_group",
}


def forget_deepspeed(comm: Any) -> None:
    clear_globals(_CLEARED)
    if comm.is_initialized():
        raise RuntimeError("its back end is still set")


def restart_numbering(zero: Any) -> None:
    """Stage 3 counts layers and parameters for the whole process, and a spare counts from 0."""
    (layers,) = zero.parameter_offload.DeepSpeedZeRoOffload._register_deepspeed_module.__defaults__
    layers[0] = 0
    for name in "param_id", "num_persisted_parameters", "num_persisted_elements":
        getattr(zero.Init, name)  # Assigning alone would not notice that it was renamed.
        setattr(zero.Init, name, 0)
    zero.parameter_offload.FWD_MODULE_STACK.clear()  # The layers whose forward pass was cut short.


def release_optimizers(base_optimizer: Any) -> None:
    """Their hooks on the parameters close a cycle through C++, which would keep the model."""
    for optimizer in introspection.instances(base_optimizer.ZeROOptimizer):
        for hook in vars(optimizer).get("_grad_acc_hooks", ()):
            hook.remove()
