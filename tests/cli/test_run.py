"""`inprocess run` and torchrun, on real interpreters."""

import os
import re
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil
import pytest

from tests.harness import free_port, until

RUN = [sys.executable, "-m", "inprocess", "run"]
ROOT = Path(__file__).parents[2]

WRAPPED = """
import os, sys, time, inprocess, torch.distributed as dist

@inprocess.Wrapper(soft_timeout=3, hard_timeout=20)
def train(call: inprocess.CallWrapper):
    dist.init_process_group("gloo")
    me, attempt = call.state.initial_rank, call.iteration
    {body}
    dist.barrier()
    return attempt, dist.get_world_size()
"""


@pytest.fixture
def launch(tmp_path):
    started = []

    def start(code, *arguments, command=(*RUN, "--nproc", "2")):
        (script := tmp_path / "a script.py").write_text(code)
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        started.append(subprocess.Popen([*command, script, *arguments], cwd=tmp_path, **pipes))
        return started[-1]

    yield start
    for process in started:
        process.terminate()
        process.communicate()


def finish(process):
    return process.communicate(timeout=120)[0], process.returncode


def wrapped_script(body, tail="train()"):
    return WRAPPED.format(body=body) + textwrap.dedent(tail)


def test_passes_ranks_and_arguments(launch):
    code = "import os, sys; os.write(1, f\"{os.environ['RANK']} {sys.argv[1:]}\\n\".encode())"
    output, exit_code = finish(launch(code, "--nproc", "a b", "--help"))
    assert sorted(output.splitlines()) == [f"{r} ['--nproc', 'a b', '--help']" for r in "01"]
    assert exit_code == 0


def test_says_that_an_option_of_ours_has_gone_to_the_script(launch):
    output, exit_code = finish(launch("pass", "--inject=kill:rank=0,step=1"))
    assert (output.count("--inject comes after the script"), exit_code) == (1, 0)


def test_keeps_the_master_port_from_other_sockets_until_rank_0_listens(launch):
    code = """
import os, socket
address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
try:
    socket.socket().bind(address)
except OSError:
    socket.create_server(address).close()
    print("kept")
"""
    assert finish(launch(code, command=(*RUN, "--nproc", "1"))) == ("kept\n", 0)


@pytest.mark.parametrize(
    ("body", "tail", "code"),
    [
        ("if me == 0: os.kill(os.getpid(), 9)", "assert train() == (1, 1)", 0),
        pytest.param("if me == 1: sys.exit(0)\n    return", "train()", 0, marks=pytest.mark.soak),
        ("assert me == 0", "train()", 1),
        pytest.param(
            "assert me == 0", "try: train()\nexcept BaseException: pass", 1, marks=pytest.mark.soak
        ),
        ("call.ping(step=0); assert me == 0", "train()", 93),
        pytest.param(
            "pass", "train(); sys.exit(7 * int(os.environ['RANK']))", 7, marks=pytest.mark.soak
        ),
    ],
    ids=["rank lost", "exit 0", "bug", "bug swallowed", "no progress", "fails afterwards"],
)
def test_exit_code_says_whether_the_job_completed(launch, body, tail, code):
    output, exit_code = finish(launch(wrapped_script(body, tail)))
    assert exit_code == code, output


SLEEPER = """
import os, pathlib, signal, subprocess, time
signal.signal(signal.SIGUSR1, lambda *_: pathlib.Path(f"usr1.{os.getpid()}").touch())
if ORPHAN:
    subprocess.Popen(["sleep", "600"], start_new_session=True)
pathlib.Path(f"up.{os.getpid()}").touch()
time.sleep(600)
"""


@pytest.mark.parametrize("signum", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_passes_signals_on_and_leaves_no_orphan(launch, tmp_path, signum):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    process = launch(f"ORPHAN = {signum != signal.SIGKILL}" + SLEEPER)
    signal.signal(signal.SIGINT, before)
    until(lambda: len(list(tmp_path.glob("up.*"))) == 2)
    family = psutil.Process(process.pid).children(recursive=True)
    process.send_signal(signal.SIGUSR1)
    until(lambda: len(list(tmp_path.glob("usr1.*"))) == 2)
    process.send_signal(signum)
    assert finish(process)[1] == (-signum if signum == signal.SIGKILL else 128 + signum)
    until(lambda: all(map(has_ended, family)))


HANDLES_SIGTERM = (
    "import signal; got = []; signal.signal(15, lambda *_: got.append(1)); dist.barrier()"
)


@pytest.mark.parametrize(
    "body",
    [
        "me or os.kill(os.getppid(), 15)\n    while not got: time.sleep(0.01)\n    sys.exit()",
        "me and os.kill(os.getpid(), 15)",
    ],
    ids=["exit after the launcher's", "return after one rank's"],
)
def test_job_that_handled_sigterm_does_not_exit_0(launch, body):
    output, exit_code = finish(launch(wrapped_script(f"{HANDLES_SIGTERM}; {body}")))
    assert exit_code == 143, output


@pytest.mark.soak
def test_ctrl_z_stops_the_ranks_and_the_job_goes_on_afterwards(launch, tmp_path):
    body = "open(f'up.{me}', 'w')\n    while not os.path.exists('go'): time.sleep(0.01)"
    script = wrapped_script(body, "assert train() == (0, 2)").replace("=20", "=3.5")
    process = launch(script)
    until(lambda: len(list(tmp_path.glob("up.*"))) == 2)
    family = [psutil.Process(process.pid), *psutil.Process(process.pid).children()]
    process.send_signal(signal.SIGTSTP)
    try:
        until(lambda: all(member.status() == psutil.STATUS_STOPPED for member in family))
        time.sleep(4.5)
        (tmp_path / "go").touch()
    finally:
        process.send_signal(signal.SIGCONT)
    output, exit_code = finish(process)
    assert exit_code == 0, output


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(
    ("arguments", "env", "problem"),
    [
        (["--nproc", "2", "missing.py"], {}, "'missing.py' does not exist"),
        (["--nproc", "0", __file__], {}, "--nproc"),
        (["--nproc", "2", __file__], {"INPROCESS_SOFT_TIMEOUT": "2 minuts"}, "is not a duration"),
    ],
)
def test_bad_command_is_refused(arguments, env, problem):
    done = subprocess.run([*RUN, *arguments], env=os.environ | env, capture_output=True, text=True)
    assert done.returncode != 0
    assert problem in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.soak
def test_under_torchrun_every_fault_that_kills_no_process_is_survived(launch):
    body = "assert (me, attempt) != (0, 0)\n    time.sleep(600 * ((me, attempt) == (1, 1)))"
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    script = wrapped_script(body, "assert train() == train() == (2, 2)")
    output, exit_code = finish(launch(script, command=[*torchrun, f"--master-port={free_port()}"]))
    assert exit_code == 0, output


@pytest.mark.soak
def test_demo_learns_through_three_faults(launch):
    script = (ROOT / "examples/char_lm.py").read_text()
    process = launch(script, "--faults", "--steps", "80", command=[*RUN, "--nproc", "4"])
    output, exit_code = finish(process)
    assert exit_code == 0, output
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", output)]
    assert losses[-1] < losses[0] / 2
    assert re.findall(r"restart in .*\) (\w+)", output) == ["raised", "died", "hung"]
    first, *_, last = [pids.split(", ") for pids in re.findall(r"in pids \[(.*)\]", output)]
    assert last == first[1:]
    assert re.findall(r"step +(\d+)  rank", output) == ["20", "40", "60"]
    assert re.findall(r"from step (\d+)", output) == ["0", "20", "40", "60"]


@pytest.mark.soak
def test_serving_example_answers_every_request_and_one_replica_never_restarts(launch):
    script = (ROOT / "examples/serve_tp.py").read_text()
    output, exit_code = finish(launch(script, "--faults", command=[*RUN, "--nproc", "5"]))
    assert exit_code == 0, output
    assert sorted(re.findall(r"replica-(\d) enters", output)) == ["0", "1", "1", "1"]
    assert "all 24 answers match" in output


@pytest.mark.soak
def test_reinforcement_example_learns_through_the_loss_of_each_role(launch):
    script = (ROOT / "examples/reinforce.py").read_text()
    plan = re.search("--inject '(.*)'", script)[1]
    output, exit_code = finish(launch(script, command=[*RUN, "--nproc", "5", "--inject", plan]))
    assert exit_code == 0, output
    assert re.findall(r"begins at step (\d+)", output) == ["0", "150"]
    assert "generator-0 joined" in output
    assert float(re.search(r"the reward is (.*)", output)[1]) > 0.9


@pytest.mark.soak
def test_example_names_the_line_of_a_hang_in_the_data_loader(launch):
    script = (ROOT / "examples/find_hang.py").read_text()
    line = script[: script.index("time.sleep(3600)")].count("\n") + 1
    output, exit_code = finish(launch(script))
    assert exit_code == 0, output
    assert f"rank 1 in read at a script.py:{line}" in output
    assert "hung, under the section 'data' (2 s)" in output
