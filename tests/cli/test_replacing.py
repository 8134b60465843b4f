"""`inprocess run` replaces lost processes under --wrap, and recycles those that cannot go on."""

import json
import textwrap

import pytest
from click.testing import CliRunner

from inprocess.cli import main
from tests.cli.test_wrap import EXAMPLE, RUN, launch

soak = pytest.mark.soak

HEAD = """
import json, os, sys, torch, torch.distributed as dist, inprocess
call = inprocess.current()
def say(**fields):
    fields |= dict(attempt=call.iteration, pid=os.getpid(), rank=int(os.environ["RANK"]))
    os.write(1, json.dumps(fields).encode() + b"\\n")
"""


def run(folder, text, *flags, nproc=2, **env):
    (folder / "train.py").write_text(HEAD + textwrap.dedent(text))
    code, out, err = launch(folder, *RUN, f"--nproc={nproc}", *flags, "train.py", **env)
    return code, [json.loads(line) for line in out.splitlines()], err


def test_world_keeps_its_size_with_no_option_set(tmp_path):
    plan = "--inject", "kill:rank=0,step=5"
    code, out, err = launch(tmp_path, *RUN, "--nproc=2", "--wrap", *plan, EXAMPLE, "--checkpoint=c")
    assert (code, out) == launch(tmp_path, *RUN, "--nproc=2", EXAMPLE)[:2], err
    assert "runs on 2 ranks, a new process as rank 0" in err
    assert "still referenced" not in err


ONCE = """
    say(entered=True)
    if os.environ["RANK"] in {ranks!r}:
        torch.library.define("theirs::double", "(Tensor x) -> Tensor")
    dist.init_process_group("gloo")
    model = torch.nn.Linear(1, 1)
    memory = call.remember(model=model)
    say(resumed=memory.step, mark=memory.values.get("mark"))
    for step in range(memory.step, 9):
        dist.barrier()
        memory.values["mark"] = step
        memory.commit()
"""
TWO_FAULTS = "--wrap", "--inject=exception:rank=0,step=3", "--inject=exception:rank=0,step=6"


@pytest.mark.parametrize(
    ("nproc", "ranks"),
    [(1, "0"), *(pytest.param(*p, marks=soak) for p in [(2, "01"), (3, "1"), (3, "012")])],
)
def test_process_that_cannot_run_the_script_twice_is_recycled_with_its_memory(
    tmp_path, nproc, ranks
):
    text = ONCE.format(ranks=ranks)
    code, said, err = run(tmp_path, text, *TWO_FAULTS, nproc=nproc, INPROCESS_MAX_REPLACEMENTS="0")
    resumed = [line for line in said if "resumed" in line and line["rank"] == 0]
    assert (code, [(line["resumed"], line["mark"]) for line in resumed]) == (
        0,
        [(0, None), (3, 2), (6, 5)],
    ), err
    assert resumed[2]["attempt"] == resumed[1]["attempt"] + 1, "it is done at once the second time"
    assert err.count("cannot run the function a second time") == 1
    for rank in range(nproc):
        pids = {line["pid"] for line in said if line["rank"] == rank}
        assert (len(pids) > 1) == (str(rank) in ranks)


@soak
def test_error_that_a_fresh_process_has_too_ends_the_job(tmp_path):
    text = """
        assert not os.path.exists("spoiled"), "the data is spoiled"
        dist.init_process_group("gloo")
        dist.barrier()
        call.ping()
        open("spoiled", "w").close()
        raise OSError("transient")
    """
    code, _, err = run(tmp_path, text, "--wrap")
    assert code == 1
    assert err.count("cannot run the function a second time") == 1
    assert err.rstrip().endswith("the data is spoiled")


@soak
@pytest.mark.parametrize("nproc", [1, 2])
def test_job_that_loses_every_process_goes_on_from_its_newest_checkpoint(tmp_path, nproc):
    text = """
        dist.init_process_group("gloo")
        optimizer = torch.optim.SGD([weight := torch.zeros(3)])
        say(arguments=sys.argv[1:])
        first = torch.load(sys.argv[1].removeprefix("--from="))["step"] if sys.argv[1:] else 0
        for step in range(first + 1, 6):
            optimizer.step()
            if not dist.get_rank():
                torch.save({"step": step, "weight": weight}, "draft")
                os.rename("draft", f"it's step {step}")
                torch.save(torch.get_rng_state(), "generator")
            dist.barrier()
            if step == 3 and not call.iteration:
                os.kill(os.getpid(), 9)
    """
    flags = "--wrap", "--resume-args", "--from={checkpoint} 'a b'"
    code, said, err = run(tmp_path, text, *flags, nproc=nproc)
    resumed = [f"--from={tmp_path}/it's step 3", "a b"]
    assert (code, [line["arguments"] for line in said]) == (0, [[]] * nproc + [resumed] * nproc), (
        err
    )


@soak
@pytest.mark.parametrize("nproc", [1, 2])
def test_process_that_is_killed_at_the_same_step_every_time_ends_the_job(tmp_path, nproc):
    text = """
        dist.init_process_group("gloo")
        torch.optim.SGD([torch.zeros(3)]).step()
        dist.barrier()
        dist.get_rank() or os.kill(os.getpid(), 9)
        dist.barrier()
    """
    assert run(tmp_path, text, "--wrap", nproc=nproc)[0] == 93


@soak
def test_second_call_may_save_over_the_first_calls_checkpoint(tmp_path):
    text = """
        for fold in range(2):
            @inprocess.Wrapper()
            def train():
                optimizer = torch.optim.SGD([torch.zeros(1)])
                for step in range(3):
                    optimizer.step()
                    torch.save([fold, step], "last")
            train()
    """
    assert run(tmp_path, text, nproc=1)[0] == 0


@soak
def test_fresh_process_loses_no_output_and_clears_no_checkpoint_ahead_of_its_call(tmp_path):
    text = """
        import shutil
        shutil.rmtree("out", ignore_errors=True)
        os.mkdir("out")
        log = open("log", "a")
        @inprocess.Wrapper(inject="exception:rank=0,step=2")
        def train():
            torch.library.define("theirs::double", "(Tensor x) -> Tensor")
            optimizer = torch.optim.SGD([torch.zeros(1)])
            for step in range(3):
                optimizer.step()
                torch.save(step, "out/last")
                log.write("saved")
        train()
    """
    code, _, err = run(tmp_path, text, nproc=1)
    assert (code, (tmp_path / "log").read_text()) == (93, "saved"), err
    assert (tmp_path / "out/last").exists()


@pytest.mark.soak
def test_wrong_argument_ends_the_job_at_once(tmp_path):
    text = "import argparse; say(); argparse.ArgumentParser().parse_args(['--wrong'])"
    code, said, _ = run(tmp_path, text, "--wrap")
    assert (code, {line["attempt"] for line in said}) == (2, {0})


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        (["--resume-args=--resume"], "needs --wrap"),
        (["--wrap", "--resume-args=--resume '{checkpoint}"], "cannot be split"),
        (["--wrap", "--resume-args=--resume {ckpt}"], "only {checkpoint} is filled in"),
    ],
)
def test_wrong_resume_arguments_are_refused(flags, problem):
    assert problem in CliRunner().invoke(main, ["run", "--nproc=1", *flags, __file__]).output
