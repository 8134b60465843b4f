"""Gives a host a local main process after it has lost the one with `LOCAL_RANK` 0.

The frameworks save, log and prepare data there. Each also takes its device from `LOCAL_RANK`, but
not through these properties.
"""

from collections.abc import Callable
from typing import Any

from inprocess._torch.patches import Patches

_ON_LOCAL_MAIN = {
    ("accelerate.state", "PartialState.is_local_main_process"): True,
    ("transformers.training_args", "TrainingArguments.local_process_index"): 0,
    ("lightning.pytorch.trainer.trainer", "Trainer.local_rank"): 0,
    ("pytorch_lightning.trainer.trainer", "Trainer.local_rank"): 0,
    ("lightning.fabric.fabric", "Fabric.local_rank"): 0,
    ("lightning_fabric.fabric", "Fabric.local_rank"): 0,
}


def install(patches: Patches, stands_in: Callable[[], bool]) -> None:
    """`stands_in` says whether this process is the first on a host that has no `LOCAL_RANK` 0."""
    for (module, name), value in _ON_LOCAL_MAIN.items():

        def read(wrapped: Any, instance: Any, args: Any, kwargs: Any, value: object = value) -> Any:
            return value if stands_in() else wrapped(*args, **kwargs)

        patches.add_on_import(module, name, read)
