"""Faults on NCCL that only the stand-in can make. tests/gpu runs on it too."""

import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from inprocess.health_check import CudaHealthCheck
from tests.gpu.rig import device, init, meet, put, stand_in, up
from tests.gpu.test_nccl import CREATIONS, each_backend, lazy_init
from tests.harness import throw, wrapped


def in_the_gap(create, backend, fault):
    """Rank 1 fails inside NCCL, when the others have already gone in."""

    def train(me, call):
        def arm():
            if (me.rank, call.iteration) == (1, 0):
                getattr(stand_in(), fault)()

        create(me, backend, arm)
        up(me, call)

    return train


@each_backend
@pytest.mark.parametrize("create", CREATIONS)
def test_peer_dies_inside_the_creation_of_a_communicator(on_gpu, backend, create):
    if (backend == "nccl2" or torch.__version__ >= "2.15") and create.__name__ == "first_send":
        create = lazy_init  # There, sends use the group's own communicator.
    assert on_gpu(in_the_gap(create, backend, "standin_die_in_init")).completed([0, 2])


def test_without_the_redirect_that_takes_the_healthy_ranks_along(on_gpu):
    train = in_the_gap(lazy_init, "nccl", "standin_die_in_init")
    job = on_gpu(train, interruptible_nccl_init=False, soft_timeout=1, hard_timeout=2)
    assert set(job.codes.values()) == {-9}


@each_backend
def test_cuda_error_in_nccl_is_a_cause(on_gpu, backend):
    job = on_gpu(in_the_gap(lazy_init, backend, "standin_fail_init"))
    assert job.completed([0, 1, 2])
    assert job.last["cause"] == ["exception", [1]]
    assert re.search("rank 1 .* raised:\n(.*\n)*.*unhandled cuda error", job.output(1))


@pytest.mark.parametrize(
    "env",
    [
        {"TORCH_NCCL_RANKS_PER_ROOT": 2},
        {"TORCH_NCCL_USE_COMM_NONBLOCKING": 1},
        {"TORCH_DISTRIBUTED_DEBUG": "DETAIL"},
    ],
)
@pytest.mark.soak
def test_other_ways_to_create_a_communicator(on_gpu, env):
    def train(me, call):
        dist.set_debug_level_from_env()
        lazy_init(me, "nccl", lambda: me.strike(call, throw))
        up(me, call)
        me.strike(call, throw, iteration=1)
        meet(me)

    assert on_gpu(train, env=env).completed([0, 1, 2], restarts=2)


def test_group_with_a_process_outside_the_job(jobs, on_gpu, tmp_path):
    def exchange(me, rank):
        os.environ["STANDIN_DIR"] = str(tmp_path)
        torch.cuda.set_device(device(me))
        group = dist.ProcessGroupNCCL(dist.FileStore(str(tmp_path / "store")), rank, 2)
        group.allreduce([tensor := put(me, 1 + rank)]).wait()
        return tensor.item()

    outside = jobs.spawn(lambda me: exchange(me, 1), 1, {"LOCAL_RANK": 1})
    assert on_gpu(lambda me, call: exchange(me, 0), size=1).returned == {0: 3}
    assert outside.wait().returned == {0: 3}


@each_backend
def test_network_error_ends_the_attempt_whatever_the_script_sets(on_gpu, backend):
    def train(me, call):
        os.environ.update(TORCH_NCCL_ASYNC_ERROR_HANDLING="3", TORCH_NCCL_DESYNC_DEBUG="1")
        init(me, backend)
        up(me, call)
        if (me.rank, call.iteration) == (2, 0):
            time.sleep(600)
        dist.all_reduce(tensor := put(me, 1))
        if (me.rank, call.iteration) == (1, 0):
            stand_in().standin_break_network()
        return tensor.item()

    job = on_gpu(train)
    assert job.completed([0, 1, 2])
    assert re.match("rank 1 .* NCCL error in a group of 3 ranks", job.last["description"])


@each_backend
def test_abort_that_fails_is_tried_again(on_gpu, backend):
    def train(me, call):
        init(me, backend)
        up(me, call)
        meet(me, other := dist.new_group())
        call.iteration or stand_in().standin_fail_aborts(1)
        me.strike(call, throw)
        meet(me, other, dist.group.WORLD)

    assert on_gpu(train).completed([0, 1, 2])


def test_rank_whose_abort_never_succeeds_leaves(on_gpu):
    def train(me, call):
        init(me)
        up(me, call)
        if (me.rank, call.iteration) == (1, 0):
            stand_in().standin_fail_aborts(1000)
        me.strike(call, throw)
        meet(me)

    job = on_gpu(train, soft_timeout=3)
    assert job.completed([0, 2])
    assert "An NCCL abort did not succeed within 3 s: DistBackendError" in job.raised[1]


def test_device_and_stream_are_put_back(jobs, tmp_path):
    def main(me):
        def train(me, call):
            found = torch.cuda.current_device(), torch.cuda.current_stream() == stream
            torch.cuda.set_stream(torch.cuda.Stream(3))
            return found if call.iteration else throw()

        torch.cuda.set_stream(stream := torch.cuda.Stream(2))
        return wrapped(me, train)

    assert jobs.spawn(main, 1).wait().returned == {0: [2, True]}


def test_function_that_never_sets_its_device_makes_no_context_on_gpu_0(on_gpu):
    def train(me, call):
        dist.init_process_group("nccl", device_id=device(me))
        up(me, call)
        with call.atomic():
            call.safe_point()
        me.strike(call, throw)
        meet(me)

    assert on_gpu(train, health_check=CudaHealthCheck()).completed([0, 1, 2])


def test_looking_at_the_device_does_not_ruin_a_capture(on_gpu):
    """A rank within a long limit is asked, several times a second, whether it waits."""

    def train(me, call):
        init(me)
        up(me, call)
        call.timeouts.rank_heartbeat_timeout = 2
        call.ping()
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            time.sleep(1.3)

    assert on_gpu(train, size=1).completed([0], restarts=0)


def test_symmetric_memory_forgets_the_old_groups(on_gpu):
    from torch.distributed import _symmetric_memory as symmetric

    def train(me, call):
        found = dict(symmetric._group_name_to_workspace_tensor | symmetric._group_name_to_store)
        symmetric._group_name_to_workspace_tensor["0"] = symmetric._group_name_to_store["1"] = None
        return found if call.iteration else throw()

    assert on_gpu(train, size=1).returned == {0: {}}


def test_readme_example(tmp_path):
    text = re.search(
        r"```python\n(.*?)```", (Path(__file__).parents[2] / "README.md").read_text(), re.S
    )[1]
    on_device = "torch.cuda.set_device(call.state.initial_rank); "
    on_device += 'torch.distributed.init_process_group("nccl")'
    text = text.replace('torch.distributed.init_process_group("gloo")', on_device)
    text = text.replace("Linear(8, 1)", "Linear(8, 1).cuda()").replace("(4, 8)", "(4, 8).cuda()")
    text = text.replace(
        "\n\n\ntrain()", "\n    print(f'done {call.iteration} {memory.step}')\n\n\ntrain()"
    )
    (tmp_path / "train.py").write_text(text)
    faults = "exception:rank=1,step=10; kill:rank=0,step=20"
    command = [
        sys.executable,
        "-m",
        "inprocess",
        "run",
        "--nproc=3",
        "--inject",
        faults,
        "train.py",
    ]
    # Kernels write nothing, so replicas are alike only if their outputs are fresh, zeroed memory.
    env = os.environ | {"STANDIN_DIR": str(tmp_path), "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    done = subprocess.run(
        command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=120
    )
    assert (done.returncode, done.stdout.count("done 2 100")) == (0, 2), done.stderr
    assert "lost" not in done.stderr


def test_threads_may_first_use_their_groups_in_any_order(on_gpu):
    def train(me, call):
        def use(index):
            time.sleep(0.3 * (index == me.rank))
            with torch.cuda.device(device(me)), torch.cuda.stream(torch.cuda.Stream()):
                meet(me, groups[index])

        init(me)
        groups = dist.new_group(), dist.new_group()
        with ThreadPoolExecutor() as pool:
            list(pool.map(use, [0, 1]))
        up(me, call)

    assert on_gpu(train, size=2).completed([0, 1], restarts=0)


def test_no_save_goes_through_after_an_abort(on_gpu):
    def train(me, call):
        init(me)
        up(me, call)
        path = me.folder / f"{me.rank}.pt"
        if call.iteration:
            return torch.load(path)
        torch.save("sound", path)
        try:
            me.strike(call, throw)
            return meet(me)
        finally:
            torch.save("in finally", path)

    assert on_gpu(train, 2).returned == {0: "sound", 1: "in finally"}


SCRIPT_ON_GPUS = """
import os, torch, torch.distributed as dist, inprocess
index, attempt = int(os.environ["LOCAL_RANK"]), inprocess.current().iteration
torch.cuda.set_device(index)
dist.init_process_group("nccl")
dist.all_reduce(one := torch.tensor([1]).cuda())
one.item()
gpu = os.environ["CUDA_VISIBLE_DEVICES"].split(",")[index]
os.write(1, f"{attempt} {dist.get_rank()} {index} {gpu} {os.getpid()}\\n".encode())
if not attempt and not dist.get_rank():
    os.kill(os.getpid(), 9)
dist.all_reduce(one)
one.item()
"""


@pytest.mark.parametrize(
    ("option", "expected"),
    [
        ("SPARES", [["0", "0", "6"], ["1", "1", "5"]]),
        pytest.param("ELASTIC", [["0", "0", "5"], ["1", "2", "6"]], marks=pytest.mark.soak),
    ],
)
def test_script_gets_local_rank_0_on_a_gpu_of_its_own(tmp_path, option, expected):
    """A spare has yet to start CUDA. A survivor has, so a fresh process takes its GPU."""
    (tmp_path / "train.py").write_text(SCRIPT_ON_GPUS)
    env = {f"INPROCESS_{option}": "1", "CUDA_VISIBLE_DEVICES": "4,5,6", "STANDIN_DIR": tmp_path}
    command = [sys.executable, "-m", "inprocess", "run", "--nproc=3", "--wrap", "train.py"]
    done = subprocess.run(
        command, cwd=tmp_path, env=os.environ | env, capture_output=True, text=True, timeout=120
    )
    lines = sorted(line.split() for line in done.stdout.splitlines())
    first, second = ([line for line in lines if line[0] == attempt] for attempt in "01")
    assert (done.returncode, [line[1:4] for line in second]) == (0, expected), done.stderr
    assert [line[4] in [before[4] for before in first] for line in second] == [False, True]
