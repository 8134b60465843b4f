"""What the large stacks need in order to train on Gloo. None of it bears on a restart."""

import importlib
import os
import sys
import types
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode


def torchtitan():
    sys.modules["torchtitan.models.moe.kernels"] = mock.Mock()  # It imports Triton.
    nothing = lambda *args: None  # noqa: E731
    device = types.SimpleNamespace(
        **dict.fromkeys(["set_device", "synchronize", "empty_cache"], nothing),
        reset_peak_memory_stats=nothing,
        current_device=lambda: 0,
        get_device_name=lambda device: "CPU",
        get_device_properties=lambda device: types.SimpleNamespace(total_memory=1),
        memory_stats=lambda device: {},
    )
    with mock.patch.multiple(
        torch._utils, _get_available_device_type=lambda: "cpu", _get_device_module=lambda _: device
    ):
        from torchtitan.tools import utils
    utils.get_peak_flops = lambda name: 1.0
    from torchtitan.models.llama3.infra import parallelize

    def sum_gradients(model):
        """Gloo cannot scale as it reduces."""
        for layer in model.modules():
            if isinstance(layer, torch.distributed.fsdp.FSDPModule):
                layer.set_gradient_divide_factor(1.0)
                layer.set_force_sum_reduction_for_comms(True)

    parallelize.disable_fsdp_gradient_division = sum_gradients


def deepspeed():
    os.environ.update(DS_ACCELERATOR="cpu", DS_BUILD_OPS="0")
    importlib.import_module("deepspeed.comm.torch").build_shm_op = lambda: None
    accelerator = importlib.import_module("deepspeed.accelerator").get_accelerator()
    accelerator.is_fp16_supported = lambda: True  # Torch emulates it on any CPU.


def accelerate_with_deepspeed():
    """With no accelerator, it takes a job that does not ask for the CPU to have one rank."""
    from accelerate import DistributedType, PartialState

    deepspeed()
    PartialState._prepare_backend = lambda *args: ("gloo", DistributedType.MULTI_CPU)


def accelerate_with_fsdp():
    """It offers FSDP only on accelerators."""
    from accelerate import DistributedType
    from accelerate.state import AcceleratorState

    def initialize(state, *args, fsdp_plugin=None, **kwargs):
        usual(state, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin:
            state.distributed_type, state.fsdp_plugin = DistributedType.FSDP, fsdp_plugin
            state.device = torch.device("cpu")

    usual = getattr(AcceleratorState.__init__, "usual", AcceleratorState.__init__)
    initialize.usual, AcceleratorState.__init__ = usual, initialize


class CudaIsTheCpu(TorchFunctionMode):
    @classmethod
    def around(cls, function):
        def run(*args):
            with cls():
                return function(*args)

        return run

    def __torch_function__(self, function, kinds, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if str(kwargs.get("device")).startswith("cuda"):
            kwargs["device"] = "cpu"
        if function is torch.Tensor.type and len(args) == 1 and not kwargs:
            return function(*args).replace("torch.", "torch.cuda.")
        return args[0] if function is torch.Tensor.cuda else function(*args, **kwargs)


def megatron():
    """The CPU's generator stands for the GPU's, so that its tracker of generators is at work."""
    os.environ["TORCHDYNAMO_DISABLE"] = "1"
    from megatron.core.tensor_parallel import random

    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.synchronize = lambda *args: None
    torch.cuda.get_rng_state = torch.get_rng_state
    torch.cuda.manual_seed = torch.default_generator.manual_seed
    random._get_cuda_rng_state = lambda *args, **kwargs: torch.get_rng_state()
    random._set_cuda_rng_state = lambda state, **kwargs: torch.set_rng_state(state)
    random.logging.getLogger(random.__name__).disabled = True
