"""`remember` on CUDA. The ranks are real interpreters, because CUDA does not survive a fork."""

import subprocess
import sys

import pytest

JOB = """
import os, sys
import torch, torch.distributed as dist
from torch.distributed.fsdp import fully_shard
import inprocess

kind, fault, snapshot = sys.argv[1], sys.argv[2], sys.argv[3] == "snapshot"
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
spares = inprocess.rank_assignment.MaxActiveWorldSize(int(sys.argv[4]))

@inprocess.Wrapper(rank_assignment=[inprocess.rank_assignment.FillGaps(), spares])
def train(call: inprocess.CallWrapper):
    dist.init_process_group("nccl")
    torch.manual_seed(0)
    layers = torch.nn.Linear(64, 64), torch.nn.BatchNorm1d(64), torch.nn.Dropout(0.3)
    model = torch.nn.Sequential(*layers, torch.nn.Linear(64, 1)).cuda()
    model = {"ddp": torch.nn.parallel.DistributedDataParallel, "fsdp": fully_shard}[kind](model)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    torch.manual_seed(1 + dist.get_rank())
    memory = call.remember(model=model, optimizer=optimizer, snapshot=snapshot)
    assert (call.iteration == 0) == (memory.step == 0)
    for step in range(memory.step, 8):
        optimizer.zero_grad()
        loss = model(torch.randn(16, 64, device="cuda")).square().mean()
        # The others go on to queue their update behind a collective that is then aborted.
        if fault != "none" and (call.iteration, step, dist.get_rank()) == (0, 5, 0):
            fault == "kill" and os.kill(os.getpid(), 9)
            raise RuntimeError("injected")
        loss.backward()
        optimizer.step()
        memory.commit()
    weights = [p.full_tensor() if kind == "fsdp" else p for p in model.parameters()]
    if dist.get_rank() == 0:
        print([weight.double().sum().item() for weight in weights], flush=True)

train()
"""


@pytest.fixture(scope="module")
def gpus():
    code = "import torch; print(torch.cuda.device_count())"
    return int(subprocess.check_output([sys.executable, "-c", code], stderr=subprocess.DEVNULL))


@pytest.mark.parametrize("mode", ["default", "snapshot"])
@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
@pytest.mark.parametrize(
    ("ranks", "active", "fault"), [(1, 1, "raise"), (2, 2, "raise"), (3, 2, "kill")]
)
def test_weights_are_those_of_a_fault_free_run(tmp_path, gpus, ranks, active, fault, kind, mode):
    if gpus < ranks:
        pytest.skip(f"needs hardware: {ranks} CUDA GPU(s), and there are {gpus}")
    (script := tmp_path / "job.py").write_text(JOB)

    def weights(fault):
        command = [sys.executable, "-m", "inprocess", "run", f"--nproc={ranks}", script]
        command += [kind, fault, mode, str(active)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=180)
        assert done.returncode == 0, done.stderr
        assert done.stdout.startswith("[")
        return done.stdout

    assert weights(fault) == weights("none")
