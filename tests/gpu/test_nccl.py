"""NCCL. The ranks are real interpreters, because CUDA does not survive a fork."""

import subprocess
import sys

import pytest

JOB = """
import os, sys, time
import torch, torch.distributed as dist
import inprocess

fault, eager = sys.argv[1], sys.argv[2] == "eager"
device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
torch.cuda.set_device(device)

@inprocess.Wrapper(soft_timeout=20, health_check=inprocess.health_check.CudaHealthCheck())
def train(call: inprocess.CallWrapper):
    assert torch.cuda.memory_allocated() < 1 << 26, "the last attempt's tensor is still held"
    dist.init_process_group("nccl", device_id=device if eager else None)
    group = dist.new_group()
    stateless = call.stateless_groups(inprocess.Layout()).dp
    big = torch.zeros(1 << 26, device=device)
    for step in range(5):
        call.ping()
        victim = call.state.initial_rank == call.state.initial_world_size - 1
        if victim and (call.iteration, step) == (0, 3):
            time.sleep(1)
            if fault == "kill":
                os.kill(os.getpid(), 9)
            time.sleep(3600 * (fault == "hang"))
            raise RuntimeError("injected")
        big.fill_(step + call.iteration)
        dist.all_reduce(big, group=[None, group, stateless][(step + int(sys.argv[3])) % 3])
        with call.atomic():
            if big[-1].item() != (step + call.iteration) * dist.get_world_size():
                print("GARBAGE", flush=True)
    return call.iteration

assert train() == 1
print("SURVIVED", flush=True)
"""


@pytest.fixture(scope="module")
def gpus():
    code = "import torch; print(torch.cuda.device_count())"
    return int(subprocess.check_output([sys.executable, "-c", code], stderr=subprocess.DEVNULL))


@pytest.mark.parametrize(("connect", "blocked_in"), [("lazy", "0"), ("eager", "1"), ("lazy", "2")])
@pytest.mark.parametrize(
    ("ranks", "fault"), [(1, "raise"), (1, "hang"), (2, "raise"), (2, "hang"), (2, "kill")]
)
def test_restart(tmp_path, gpus, ranks, fault, connect, blocked_in):
    if gpus < ranks:
        pytest.skip(f"needs hardware: {ranks} CUDA GPU(s), and there are {gpus}")
    (script := tmp_path / "job.py").write_text(JOB)
    command = [sys.executable, "-m", "inprocess", "run", f"--nproc={ranks}", script, fault, connect]
    done = subprocess.run([*command, blocked_in], capture_output=True, text=True, timeout=180)
    assert done.returncode == 0, done.stderr
    assert done.stdout.split() == ["SURVIVED"] * (ranks - (fault == "kill"))
