"""What a user's environment may lack, and this one has."""

from inprocess.testing import rehearse

SCRIPT = """
import os, sys

sys.modules["numpy"] = None  # Neither torch nor inprocess requires it.
vars(os).pop("memfd_create", None)  # As in conda's Pythons.

import inprocess, torch
from torch.distributed import device_mesh, fsdp


@inprocess.Wrapper()
def train(call: inprocess.CallWrapper, steps):
    torch.distributed.init_process_group("gloo")
    torch.manual_seed(0)
    mesh = device_mesh.init_device_mesh("cpu", (call.state.world_size,))
    model = fsdp.fully_shard(torch.nn.Linear(4, 4), mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters())
    memory = call.remember(model=model, optimizer=optimizer, checkpoint_dir=sys.argv[1])
    print(f"[{memory.step} on {call.state.world_size}]", flush=True)
    while memory.step < steps:
        optimizer.zero_grad()
        model(torch.ones(4)).sum().backward()
        optimizer.step()
        memory.commit()


train(4)
train(5)
"""


def test_shrinks_and_resumes_from_disk_without_numpy_or_memfd_create(tmp_path):
    (script := tmp_path / "train.py").write_text(SCRIPT)
    done = rehearse(script, tmp_path / "saved", nproc=2, inject="kill:rank=0,step=3")
    assert "cannot be reset" not in done.output
    assert [len(done.restarts), done.output.count("[4 on 1]")] == [1, 1], done.output
