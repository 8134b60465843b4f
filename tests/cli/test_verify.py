"""`inprocess verify`. Most tests fork its ranks, since starting an interpreter takes seconds."""

import os
import re
import runpy
import signal
import subprocess
import sys
import traceback
from pathlib import Path

import psutil
import pytest
import torch
import torch._dynamo
import torch.distributed.fsdp

import inprocess._restart.worker
import inprocess._verification.verifier
import inprocess.memory._checkpoints.writer  # noqa: F401
from inprocess.cli import _verdict, main
from tests.harness import until

ROOT = Path(__file__).parents[2]
VERIFY = [sys.executable, "-m", "inprocess", "verify"]
EXAMPLE = (ROOT / "examples/char_lm.py").read_text()

SCRIPT = """
import itertools, os, sys, time, torch, inprocess, torch.distributed as dist
from torch import nn
from inprocess.initialize import RetryController
from inprocess.rank_assignment import *

@inprocess.Wrapper({wrapper})
def train(call: inprocess.CallWrapper):
    dist.init_process_group("gloo")
    {seed}
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 2))
    model = {parallel}(model)
    optimizer = torch.optim.AdamW(model.parameters())
    data = torch.Generator().manual_seed(dist.get_rank())
    kept = dict(model=model, optimizer=optimizer, data=data)
    {setup}
    memory = {remember}
    for step in {steps}:
        {before}
        optimizer.zero_grad()
        model(torch.randn(6, 4, generator=data)).square().mean().backward()
        {update}
        {commit}

train()
"""
USUAL = {
    "wrapper": "",
    "seed": "torch.manual_seed(0)",
    "parallel": "nn.parallel.DistributedDataParallel",
    "setup": "",
    "remember": "call.remember(**kept)",
    "steps": "itertools.count(memory.step)",
    "before": "",
    "update": "optimizer.step()",
    "commit": "memory.commit()",
}
TALLY = (
    "import types; tally = {'x': 1.0}; "
    "kept['tally'] = types.SimpleNamespace(state_dict=tally.copy, load_state_dict=tally.update)"
)


def script(**changes):
    return SCRIPT.format(**USUAL | changes)


class Forked:
    """Stands in for `Child`, and runs the script in a fork of this process."""

    def __init__(self, command, environ, file, mask, stdout, stderr):
        self.rank, self.process, self._code = int(environ["RANK"]), self, None
        if pid := os.fork():
            self._pid = pid
            return
        try:
            os.dup2(stdout.fileno(), 1)
            os.dup2(stderr.fileno(), 2)
            os.environ.update(environ)
            torch.seed()
            sys.argv = command[2:]
            runpy.run_path(sys.argv[0], run_name="__main__")
            os._exit(0)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)

    def poll(self):
        if self._code is None and (ended := os.waitpid(self._pid, os.WNOHANG))[0]:
            self._code = os.waitstatus_to_exitcode(ended[1])
        return self._code


@pytest.fixture
def verify(jobs, tmp_path):
    def run(code, *options, nproc=2, arguments=(), env=None):
        def command(me):
            os.chdir(tmp_path)
            _verdict.Child = Forked
            try:
                main(["verify", f"--nproc={nproc}", *options, "a script.py", *arguments])
            finally:
                me.log("left", count=len(psutil.Process().children()))

        (tmp_path / "a script.py").write_text(code)
        job = jobs.spawn(command, 1, {"MASTER_PORT": None} | (env or {})).wait(limit=180)
        assert job.by_rank("left", "count") == {0: 0}
        return job.codes[0], job.output()

    return run


def test_endless_script_passes_and_its_real_directories_are_left_alone(verify, tmp_path):
    (tmp_path / "real/step-7").mkdir(parents=True)
    (tmp_path / "real/step-7/inprocess.json").write_text("unreadable")
    code, output = verify(
        script(
            wrapper="journal_dir='real', initialize=RetryController(1, min_world_size=2)",
            remember="call.remember(**kept, checkpoint_dir=sys.argv[1], checkpoint_every=2)",
            before="open(f'rank{dist.get_rank()}', 'a').write(f'{os.getpid()} {call.iteration},')",
        ),
        arguments=["real", "--nproc"],
        env={"INPROCESS_INJECT": "kill:rank=1,step=1"},
    )
    assert code == 0, output
    assert output.startswith("The script runs three times.")
    assert "Run 3 of 3" in output
    assert "Exact: 12 steps on 2 ranks equal a run with no fault, bit for bit" in output
    assert [path.name for path in (tmp_path / "real").rglob("*")] == ["step-7", "inprocess.json"]
    seen = [*dict.fromkeys((tmp_path / "rank0").read_text().split(",")[:-1])]
    pids, attempts = zip(*map(str.split, seen), strict=True)
    assert attempts == ("0", "0", "0", "1", "2", "3")
    assert pids[2] == pids[3] != pids[4] == pids[5]


@pytest.mark.parametrize("left_out", ["optimizer", "data"])
def test_state_that_is_left_out_is_found(verify, left_out):
    code, output = verify(script(setup=f"del kept[{left_out!r}]"), "--commits=4")
    assert code == 1, output
    assert "after a fault inside the update" not in output
    assert "first differs at step 2, in model.module.0.weight on rank 0" in output
    assert "is not passed to remember()" in output


@pytest.mark.soak
def test_state_that_only_a_new_process_lacks_is_found(verify):
    setup = "seeds = globals().setdefault('outliving', {})"
    before = "data.manual_seed(seeds.setdefault(step, len(seeds)))"
    code, output = verify(script(setup=setup, before=before))
    assert code == 1, output
    assert "after a kill that a spare fills in step 6, the state first differs at step 6" in output


def test_rounding_on_four_ranks_is_tolerated_and_does_not_grow(verify):
    """The bias before the batch norm has a gradient of pure rounding, which Adam blows up."""
    code, output = verify(script(), "--commits=8", nproc=4)
    assert code == 0, output


@pytest.mark.soak
@pytest.mark.parametrize(("setup", "wanted"), [("", 0), ("del kept['optimizer']", 1)])
def test_rounding_in_16_bits_hides_no_lost_optimizer(verify, setup, wanted):
    seed = "torch.manual_seed(0); torch.set_default_dtype(torch.bfloat16)"
    code, output = verify(script(seed=seed, setup=setup), nproc=4)
    assert code == wanted, output


@pytest.mark.parametrize(("options", "wanted"), [([], 0), (["--tolerance=1e-9"], 1)])
def test_tolerance(verify, options, wanted):
    before = "tally['x'] = 1 + 1e-7 * bool(call.iteration)"
    code, output = verify(script(setup=TALLY, before=before), "--commits=3", *options)
    assert code == wanted, output
    assert ("tally.x: 1.0000001, not 1.0" if wanted else "to within 1.0e-07") in output


SHAPES = {
    "short FSDP2": {
        "parallel": "__import__('torch.distributed.fsdp').distributed.fsdp.fully_shard",
        "steps": "range(memory.step, 3)",
    },
    "several optimizers": {
        "setup": "kept['other'] = other = torch.optim.SGD(model.parameters(), 0.1, 0.9)",
        "update": "optimizer.step(); other.step()",
    },
    "no optimizer": {
        "setup": "del kept['optimizer']",
        "update": "[p.data.sub_(p.grad, alpha=0.1) for p in model.parameters()]",
    },
    "a policy that drops whole groups": {
        "wrapper": "rank_assignment=[FilterCountGroupedByKey("
        "lambda s: s.initial_rank // 2, lambda n: n == 2), ActivateAllRanks()]",
        "before": "assert dist.get_world_size() == 2",
    },
    "a layout, with stages that have an optimizer each": {
        "wrapper": "rank_assignment=inprocess.Layout(pp=2)",
        "seed": "torch.manual_seed(dist.get_rank())",
        "parallel": "",
    },
}


@pytest.mark.parametrize(
    "shape", [pytest.param(s, marks=[pytest.mark.soak] * ("optimizer" in s)) for s in SHAPES]
)
def test_other_shapes_of_script_pass(verify, shape):
    code, output = verify(script(**SHAPES[shape]), "--commits=5")
    assert code == 0, output
    assert f"Exact: {3 if 'short' in shape else 5} steps on 2 ranks" in output


@pytest.mark.soak
def test_one_active_rank_is_struck_only_by_the_exception(verify):
    code, output = verify(script(wrapper="rank_assignment=MaxActiveWorldSize(1)"), "--commits=3")
    assert code == 0, output
    assert "were not tried: they take two ranks" in output


UNJUDGED = {
    "in two runs with no fault, the state first differs at step 1": {"seed": ""},
    "call.remember() was not called in 200": {
        "remember": "None",
        "steps": "itertools.count()",
        "commit": "",
    },
    "memory.commit() was never called": {"steps": "range(2)", "commit": ""},
    "makes only 2 commits": {"steps": "range(2)"},
    "raised ValueError: \\x1b[2J[red]": {
        "before": "if step == 1: raise ValueError('\\x1b[2J[red]')"
    },
    "failed with no fault: rank": {"wrapper": "no_such_option=1"},
    "cannot judge a job with replica_groups": {"wrapper": "replica_groups='a:2'"},
    "under an enabled inprocess.Wrapper": {"wrapper": "enabled=False", "steps": "range(4)"},
    "failed after an exception in step 2": {"setup": "assert not call.iteration"},
    "a kill that a spare fills in step 2 never fired": {
        "steps": "range(memory.step, 1 if call.iteration else 9)"
    },
}


@pytest.mark.parametrize("text", UNJUDGED)
def test_what_cannot_be_judged_says_why(verify, text):
    code, output = verify(script(**UNJUDGED[text]), "--commits=3")
    assert code == 2, output
    assert text in output.partition("Cannot judge: ")[2]
    assert "\x1b" not in output


def test_script_that_gets_nowhere_is_ended(verify):
    code, output = verify("import time; time.sleep(600)", "--timeout=0.2")
    assert code == 2
    assert "raise --timeout" in output


@pytest.mark.parametrize("arguments", [["missing.py"], ["--tolerance=nan", __file__]])
def test_bad_arguments_are_no_verdict(arguments):
    done = subprocess.run([*VERIFY, "--nproc=2", *arguments], capture_output=True, text=True)
    assert done.returncode == 2
    assert "Invalid value" in done.stderr


@pytest.mark.parametrize("signum", [signal.SIGINT, signal.SIGTERM])
def test_interrupt_leaves_no_process_and_no_file(tmp_path, signum):
    (file := tmp_path / "a script.py").write_text(
        "import os, time; os.fork(); os.setsid() if os.getsid(0) != os.getpid() else 0\n"
        "open(f'{os.getpid()}.pid', 'w').close(); time.sleep(600)"
    )
    (scratch := tmp_path / "scratch").mkdir()
    process = subprocess.Popen(
        [*VERIFY, "--nproc=1", file],
        cwd=tmp_path,
        env=os.environ | {"TMPDIR": str(scratch)},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    try:
        until(lambda: len(list(tmp_path.glob("*.pid"))) == 4)
    finally:
        process.send_signal(signum)
    assert process.wait(60) == 128 + signum
    assert not [path for path in tmp_path.glob("*.pid") if psutil.pid_exists(int(path.stem))]
    assert not os.listdir(scratch)


def test_readme_example_passes(verify):
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)[1]
    code, output = verify(example)
    assert code == 0, output


@pytest.mark.soak
@pytest.mark.parametrize("left_out", ["", "optimizer=optimizer,", "generator=generator,"])
def test_example_on_real_interpreters(tmp_path, left_out):
    texts = {path.name: path.read_text() for path in ROOT.glob("examples/*.py")}
    of_one_world = (name for name, text in texts.items() if "replica_groups" not in text)
    assert [name for name in of_one_world if "remember(" in texts[name]] == ["char_lm.py"]
    assert EXAMPLE.count(left_out) == 1 or not left_out
    (file := tmp_path / "an example.py").write_text(EXAMPLE.replace(left_out, ""))
    done = subprocess.run([*VERIFY, "--nproc=4", file], capture_output=True, text=True, timeout=400)
    assert done.returncode == bool(left_out), done.stdout + done.stderr
    assert not left_out or "first differs at step 3, in model.module.embed.weight" in done.stdout
