"""Each kind of fault and of trigger, on functions that know nothing of them."""

import re
import signal
import subprocess
import sys
import time

import pytest
import torch
import torch.distributed as dist

from inprocess import Wrapper
from inprocess._text.fault_plan import parse
from inprocess.testing import rehearse
from tests.harness import SHORT, wrapped


def counts(me, call):
    me.up(call)
    for step in range(10):
        me.log("step", step=step, iteration=call.iteration)
        call.ping(step)
        dist.barrier()
    while not call.iteration:
        dist.barrier()


@pytest.mark.parametrize(
    ("kind", "cause", "code"),
    [
        ("exception", "exception", 0),
        ("exit", "loss", 1),
        ("SIGKILL", "loss", -signal.SIGKILL),
        ("term", "loss", -signal.SIGTERM),
        ("segfault", "loss", -signal.SIGSEGV),
        ("abort", "loss", -signal.SIGABRT),
        ("health", "loss", 1),
        ("hang", "hang", 0),
        ("stop", "loss", -signal.SIGKILL),
        ("gil", "loss", -signal.SIGKILL),
    ],
)
def test_kind_strikes_once_at_its_step(run, kind, cause, code):
    job = run(counts, env={"INPROCESS_INJECT": f"{kind}:rank=1,step=5"}, **SHORT)
    assert job.completed([0, 2] if code else [0, 1, 2])
    assert (job.last["cause"], job.codes[1]) == ([cause, [1]], code)
    last = max(event["step"] for event in job.events("step", 1) if not event["iteration"])
    assert last == 5 or (kind == "health" and last > 5)


def test_steps_are_updates_in_a_function_that_never_pings(run):
    def train(me, call):
        optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)])
        for step in range(1, 6):
            me.log("step", step=step)
            optimizer.step()

    job = run(train, 1, inject="exception:rank=0,step=3")
    assert [event["step"] for event in job.events("step")] == [1, 2, 3, 1, 2, 3, 4, 5]


@pytest.mark.parametrize("remembers", [False, True])
def test_pings_between_numbered_steps_are_no_steps(run, remembers):
    def train(me, call):
        memory = call.remember(dice=torch.Generator()) if remembers else call.ping(0)
        for step in range(1, 4 * (not call.iteration)):
            me.log("step", step=step)
            for _ in range(4):
                call.ping()
            memory.commit() if remembers else call.ping(step)

    job = run(train, 1, inject="exception:rank=0,step=3")
    assert [event["step"] for event in job.events("step")] == [1, 2, 3]
    assert not job.raised


def idles(me, call):
    me.up(call)
    while not call.iteration:
        time.sleep(0.01)


@pytest.mark.parametrize(("kind", "members"), [("exception", [0, 1, 2]), ("kill", [1, 2])])
def test_time_needs_no_ping(run, kind, members):
    assert run(idles, inject=f"{kind}:rank=0,time=300ms").completed(members)


@pytest.mark.parametrize("phase", ["abort", "finalize", "health_check", "initialize"])
def test_phase_is_of_a_restart(run, phase):
    job = run(counts, inject=f"exception:rank=1,step=2; kill:rank=0,phase={phase}")
    assert job.completed([1, 2], restarts=None)
    assert job.events("step", 0)


def test_rate_strikes_the_same_ranks_for_the_same_seed(jobs):
    def train(me, call):
        while not call.iteration:
            time.sleep(0.01)

    def victims(job):
        return re.findall(r"ended: rank (\d)", job.wait().output(0))[0]

    plans = [f"exception:rate=2/s,seed={seed}" for seed in (1, 1, 2)]
    first, again, other = map(victims, [jobs.wrap(train, inject=plan) for plan in plans])
    assert first == again != other


def test_fault_that_never_fired_is_reported(run):
    job = run(counts, inject="kill:rank=0,step=99; kill:rank=1,step=3; exit:rank=1,time=1h")
    assert "'kill:rank=0,step=99' never fired" in job.output(0)
    assert "'exit:rank=1,time=1h' has not fired" in job.output(1)
    assert job.output().count(" fired") == 2


@pytest.mark.parametrize(
    ("plan", "problem"),
    [
        ("kil:rank=1,step=2", "Did you mean kill?"),
        ("kill", "give one of step="),
        ("kill:step=2", "give rank="),
        ("kill:rank=1,step=2,time=3", "give one of"),
        ("kill:rank=1,step=2,exit:rank=0,step=3", "';' between faults"),
        ("kill:rank=1,stp=2", "Did you mean step?"),
        ("kill:rank=1,rank=2,step=2", "given twice"),
        ("kill:rank=-1,step=2", "not a whole number"),
        ("kill:rank=4,step=2", "ranks are 0 to 3"),
        ("kill:rank=1,phase=lunch", "not one of"),
        ("kill:rate=0.5", "Write '6/h'"),
        ("kill:rate=1/fortnight", "rate="),
        ("kill:rank=1,step=2,duration=3", "goes with sleep"),
        ("kill:rank=1,step=2,persist=on", "goes with nan"),
        ("kill:rank=1,step=2;" * 1000, "longer than"),
    ],
    ids=lambda value: value[:30],
)
def test_malformed_plan_is_refused(plan, problem):
    with pytest.raises(ValueError, match=re.escape(problem)):
        parse(plan, 4)


def test_plan_is_read_as_people_type_it():
    first, second = parse(" SIGKILL : Rank = 1 , TIME = 2 min ;\r\n gpu_hang:rate=1 / 10s, ;")
    assert (first.kind, first.rank, first.time) == ("kill", 1, 120)
    assert (second.kind, second.rate) == ("gpu-hang", 0.1)


def test_plan_is_refused_before_the_job_starts(run):
    with pytest.raises(ValueError, match="not a kind"):
        Wrapper(inject="boom:rank=0,step=1")
    command = [sys.executable, "-m", "inprocess", "run", "--nproc=2", "--inject"]
    done = subprocess.run(
        [*command, "kill:rank=2,step=1", __file__], capture_output=True, text=True
    )
    assert done.stderr == "Error: inject='kill:rank=2,step=1': the job's ranks are 0 to 1.\n"
    if not torch.cuda.is_available():
        assert "there is no GPU" in run(counts, 1, inject="gpu-error:rank=0,step=1").raised[0]


SCRIPT = """
import sys, inprocess

@inprocess.Wrapper()
def train(call: inprocess.CallWrapper):
    for step in range(5):
        call.ping()

before = set(sys.modules)
train()
assert not {"click", "rich", "jinja2"} & before
print("rehearsal" if any("_injection" in name for name in sys.modules) else "plain")
"""


@pytest.mark.soak
def test_helper_for_test_suites_and_no_import_unless_asked(tmp_path):
    (script := tmp_path / "train.py").write_text(SCRIPT)
    assert rehearse(script, nproc=1).output.endswith("plain\n")
    done = rehearse(script, nproc=1, inject=["exception:rank=0,step=2"])
    assert [restart["cause"] for restart in done.restarts] == ["exception"]
    assert done.output.endswith("rehearsal\n")
    with pytest.raises(AssertionError, match="never fired"):
        rehearse(script, nproc=1, inject="kill:rank=0,step=6")


def test_each_call_carries_out_its_own_plan(jobs):
    def train(me, call):
        call.ping(1)
        return call.iteration

    plan = {"inject": "exception:rank=0,step=1"}
    job = jobs.spawn(lambda me: [wrapped(me, train, **plan) for _ in range(2)], 1).wait()
    assert job.returned == {0: [1, 1]}
