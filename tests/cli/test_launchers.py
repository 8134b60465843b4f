"""Real launchers, each in a network of its own, and real interpreters."""

import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from inprocess._launch import schedulers
from tests.harness import free_port, until

ROOT, BIN = Path(__file__).parents[2], Path(sys.executable).parent
ISOLATED = ["unshare", "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
TORCHRUN = "torchrun --master-addr 127.0.0.1 --master-port 29500"

SCRIPT = """
import os, pathlib, sys, time, inprocess, torch, torch.distributed as dist

@inprocess.Wrapper()
def train(call: inprocess.CallWrapper):
    dist.init_process_group("gloo")
    me, size = call.state.initial_rank, dist.get_world_size()
    while not call.should_stop:
        killed = torch.tensor(len(list(pathlib.Path().glob("killed.*"))))
        dist.all_reduce(killed, dist.ReduceOp.MIN)
        pathlib.Path(f"up.{me}").touch()
        pathlib.Path(f"size.{size}").touch()
        if victims := VICTIMS[killed:]:
            if me == victims[0] and size == int(os.environ["LAUNCHED"]):
                pathlib.Path(f"killed.{me}").touch()
                os.kill(os.getpid(), 9)
        elif size == FINAL_SIZE:
            break
        time.sleep(0.02)
        call.safe_point()
    os.write(1, f"done: rank {me} of {size}, local {os.environ['LOCAL_RANK']}\\n".encode())

train()
"""


@pytest.fixture
def start(tmp_path):
    started = []

    def start(line, victims=(), final_size=0, size=4, needs=None, **env):
        if needs and (not shutil.which(needs) or os.geteuid()):
            pytest.skip(f"needs root and {needs}")
        text = f"VICTIMS, FINAL_SIZE = {victims}, {final_size}\n{SCRIPT}"
        (tmp_path / "train.py").write_text(text)
        env = os.environ | env | {"PATH": f"{BIN}:{os.environ['PATH']}", "LAUNCHED": str(size)}
        env |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        command = (
            [*ISOLATED, "bash", "-c", f"ip link set lo up && {line}"] if needs else line.split()
        )
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        started.append(subprocess.Popen(command, cwd=tmp_path, env=env, **pipes))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        print(process.communicate()[0])


def finishers(process):
    output = process.communicate(timeout=180)[0]
    assert process.returncode == 0, output
    return sorted(re.findall(r"done: rank (\d) of (\d), local (\d)", output))


KEPT = "-m inprocess run train.py"
AGENT = f"{TORCHRUN} --nnodes 2 --nproc-per-node 2"
LAUNCHERS = {
    "torchrun": (f"{TORCHRUN} --nproc-per-node 4 {KEPT}", "ip", 4),
    "two agents": (
        f"({AGENT} --node-rank 1 {KEPT} & {AGENT} --node-rank 0 {KEPT} && wait $!)",
        "ip",
        2,
    ),
    "accelerate": (f"accelerate launch --multi_gpu --num_processes 4 {KEPT}", "ip", 4),
    "mpirun": (
        "mpirun --allow-run-as-root --oversubscribe -n 4 inprocess run train.py",
        "mpirun",
        4,
    ),
    "srun": (
        f"{ROOT}/tests/cli/slurm.sh srun -N 2 -n 4 -K1 inprocess run train.py",
        "slurmctld",
        2,
    ),
}
SLOW = "two agents", "accelerate", "mpirun"


@pytest.mark.parametrize(
    "launcher",
    [pytest.param(n, marks=pytest.mark.soak if n in SLOW else ()) for n in LAUNCHERS],
)
def test_job_loses_rank_0_to_sigkill_and_exits_0(start, launcher):
    line, needs, per_node = LAUNCHERS[launcher]
    process = start(line, victims=[0], final_size=3, needs=needs)
    assert finishers(process) == [(str(rank), "3", str(rank % per_node)) for rank in (1, 2, 3)]


@pytest.mark.soak
@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_unmodified_script_loses_rank_0_to_a_spare(start, launcher):
    line, needs, _ = LAUNCHERS[launcher]
    line = line.replace(
        "train.py", f"--wrap --inject kill:rank=0,step=5 {ROOT}/examples/plain_ddp.py"
    )
    process = start(line, needs=needs, INPROCESS_SPARES="1")
    output = process.communicate(timeout=180)[0]
    assert process.returncode == 0, output
    assert "spare 3 as rank 0" in output
    assert output.count("Trained on 3 ranks") == 1


@pytest.mark.soak
@pytest.mark.parametrize("launcher", ["sbatch", "--nproc"])
def test_ranks_are_killed_in_turn_and_the_job_finishes_on_all(start, launcher):
    line, needs = "inprocess run --nproc 4 --respawn train.py", None
    if launcher == "sbatch":
        batch = f"sbatch --wait --output out {ROOT}/examples/train.sbatch train.py"
        line, needs = (
            f"{ROOT}/tests/cli/slurm.sh {batch}; code=$?; cat out; exit $code",
            "slurmctld",
        )
    process = start(line, [0, 1, 2, 3], 4, needs=needs, INPROCESS_GROW="1")
    assert [done[:2] for done in finishers(process)] == [(rank, "4") for rank in "0123"]


def batch_job(start, tmp_path, deed, script=ROOT / "examples/train.sbatch", **keywords):
    """Does `deed` to a job that trains. Returns its state once it runs no more, and its output."""
    (tmp_path / "drive").write_text(f"""
        sbatch --output out {script} train.py
        until [ -e size.4 ] || [ -z "$(squeue -h)" ]; do sleep 0.1; done
        {deed}
        while squeue -h -t RUNNING,COMPLETING | grep -q .; do sleep 0.2; done
        scontrol show job 1; cat out
    """)
    process = start(f"{ROOT}/tests/cli/slurm.sh bash drive", needs="slurmctld", **keywords)
    print(output := process.communicate(timeout=180)[0])
    done = sorted(re.findall(r"done: rank (\d) of (\d)", output))
    return re.search(r"JobState=(\w+)", output)[1], done


@pytest.mark.soak
@pytest.mark.parametrize(
    ("node", "keywords", "outcome"),
    [
        ("node02", {"final_size": 2}, ("COMPLETED", [("0", "2"), ("1", "2")])),
        ("node02", {"INPROCESS_ELASTIC": "0"}, ("PENDING", [])),
        ("node01", {}, ("PENDING", [])),
    ],
    ids=["goes on", "needs the node", "batch host"],
)
def test_batch_job_that_loses_a_node_completes_or_is_requeued(
    start, tmp_path, node, keywords, outcome
):
    assert batch_job(start, tmp_path, f"lose {node}", **keywords) == outcome


@pytest.mark.soak
def test_batch_job_that_fails_on_all_its_nodes_is_not_requeued(start, tmp_path):
    assert batch_job(start, tmp_path, "", INPROCESS_SPARES="4") == ("FAILED", [])


@pytest.mark.soak
@pytest.mark.parametrize("launcher", ["srun", "torchrun"])
def test_batch_job_stops_at_a_safe_point_on_slurms_signal(start, tmp_path, launcher):
    script = ROOT / "examples/train.sbatch"
    if launcher == "torchrun":
        blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/launchers.md").read_text(), re.S)
        step = next(block for block in blocks if "srun" in block and "torchrun" in block)
        text = re.sub(r"(?m)^srun .* inprocess run .*\n", lambda _: step, script.read_text())
        assert "torchrun" in text
        (script := tmp_path / "train.sbatch").write_text(text.replace("per-node 8", "per-node 2"))
    outcome = batch_job(start, tmp_path, "scancel --signal=USR1 1", script)
    assert outcome == ("COMPLETED", [(rank, "4") for rank in "0123"])


UNEDITED = """
import os, pathlib, time, torch, torch.distributed as dist

dist.init_process_group("gloo")
while not dist.all_reduce(done := torch.tensor(int(os.path.exists("finish")))) and not done:
    pathlib.Path("up").touch()
    time.sleep(0.02)
os.write(1, f"done: rank {dist.get_rank()} of {dist.get_world_size()}, local 0\\n".encode())
"""


@pytest.mark.soak
def test_forced_drain_moves_an_unedited_script_to_a_spare(start, tmp_path):
    (tmp_path / "unedited.py").write_text(UNEDITED)
    line = """
        for r in 0 1 2; do RANK=$r INPROCESS_NODE_NAME=node$r inprocess run --wrap unedited.py &
          pids+=($!); done
        until [ -e up ]; do sleep 0.1; done
        inprocess drain node0 --force --timeout 60 && touch finish || exit 1
        for pid in ${pids[@]}; do wait $pid || exit 1; done
    """
    env = {"WORLD_SIZE": "3", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}
    process = start(line, needs="ip", INPROCESS_SPARES="1", **env)
    assert finishers(process) == [("0", "2", "0"), ("1", "2", "0")]


@pytest.mark.soak
def test_preempted_job_with_a_replacement_in_it_exits_0(start, tmp_path):
    env = {"INPROCESS_GROW": "1", "INPROCESS_PREEMPTION_SIGNAL": "TERM"}
    process = start("inprocess run --nproc 2 --respawn train.py", [0], size=2, **env)
    until((tmp_path / "killed.0").exists)
    (tmp_path / "up.0").unlink()
    until((tmp_path / "up.0").exists)
    process.terminate()
    assert finishers(process) == [("0", "2", "0"), ("1", "2", "1")]


def test_sigterm_ends_the_job_with_no_restart(start, tmp_path):
    process = start("inprocess run --nproc 2 --respawn train.py")
    until(lambda: len(list(tmp_path.glob("up.*"))) == 2)
    process.terminate()
    assert (process.communicate(timeout=20)[0], process.returncode) == ("", 128 + signal.SIGTERM)


def backup_ranks(tmp_path, code, size=2):
    (script := tmp_path / "train.py").write_text(code)
    env = os.environ | {"WORLD_SIZE": str(size), "MASTER_ADDR": "127.0.0.1"}
    env |= {"MASTER_PORT": str(free_port())}
    command = [BIN / "inprocess", "run", script]
    started = [
        subprocess.Popen(command, env=env | {"JOB_COMPLETION_INDEX": str(index)})
        for index in range(size)
    ]
    try:
        return [process.wait(120) for process in started]
    finally:
        for process in started:
            process.kill()


FAILING = """
import os, inprocess

@inprocess.Wrapper()
def train(call: inprocess.CallWrapper):
    if call.state.initial_rank == 1:
        os.kill(os.getpid(), 9)
    call.ping(step=0)
    {}

train()
"""


@pytest.mark.parametrize(
    ("end", "codes"),
    [
        ("assert not call.iteration", [93, 93]),
        ("call.iteration and os.kill(os.getpid(), 9)", [1, 1]),
    ],
    ids=["stopped", "all lost"],
)
def test_launcher_of_a_lost_rank_exits_as_the_job_does(tmp_path, end, codes):
    assert backup_ranks(tmp_path, FAILING.format(end)) == codes


def test_script_that_cannot_start_is_not_respawned_for_ever(tmp_path):
    assert backup_ranks(tmp_path, "raise SystemExit(7)") == [7, 7]
    command = [BIN / "inprocess", "run", "--nproc", "2", "--respawn", tmp_path / "train.py"]
    assert subprocess.run(command, timeout=60).returncode == 7


def test_command_imports_no_torch():
    code = "import sys, inprocess.cli; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize(
    ("nodes", "first"),
    [
        ("node7", "node7"),
        ("a,b", "a"),
        ("gpu[007-012,20],login", "gpu007"),
        ("r[2,4]n[01-08].ib,x[1-2]", "r2n01.ib"),
        ("", None),
    ],
)
def test_first_host_of_a_node_list(nodes, first):
    assert schedulers.first_host(nodes) == first


def test_variables_yield_to_the_user_and_mean_nothing_outside_a_step():
    batch = {"SLURM_PROCID": "0", "SLURM_NTASKS": "4", "SLURM_JOB_NODELIST": "n[1-2]"}
    step = batch | {"SLURM_PROCID": "3", "SLURM_STEP_NUM_TASKS": "4", "SLURM_STEP_NODELIST": "n2"}
    assert schedulers.variables(batch) == schedulers.variables(step | {"RANK": "1"}) == {}
    assert schedulers.variables({"JOB_COMPLETION_INDEX": "2"}) == {}
    found = schedulers.variables(step | {"MASTER_PORT": "1234"})
    assert found == {"RANK": "3", "WORLD_SIZE": "4", "MASTER_ADDR": "n2"}
