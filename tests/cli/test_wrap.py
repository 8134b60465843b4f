"""`inprocess run --wrap`, on scripts that know nothing of the library."""

import json
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner

from inprocess._script import __main__ as wrapping
from inprocess._script.script import Script
from inprocess.cli import main
from tests.harness import free_port, until
from tests.stacks.course import isolated

RUN = [sys.executable, "-m", "inprocess", "run"]
EXAMPLE = Path(__file__).parents[2] / "examples" / "plain_ddp.py"

SURROUNDINGS = """
import json, sys
main = sys.modules["__main__"]
print(json.dumps([
    __name__, __file__, __package__, __spec__ and __spec__.name, sys.argv, sys.path[0],
    vars(main) is globals(), sorted(globals()),
]))
"""


def launch(folder, *words, **env):
    done = subprocess.run(
        words, cwd=folder, env=os.environ | env, capture_output=True, text=True, timeout=180
    )
    return done.returncode, done.stdout, done.stderr


def spawn(jobs, text, size=1, **env):
    """As `--wrap` would run it, in ranks that are forked."""
    (script := jobs._folder / "a script.py").write_text(textwrap.dedent(text))

    def rank(me):
        os.chdir(me.folder)
        sys.argv = ["", str(script)]
        wrapping.main()

    return jobs.spawn(rank, size, {f"INPROCESS_{k.upper()}": v for k, v in env.items()})


@pytest.mark.parametrize(
    "words", [["link.py"], ["-m", "package.train"], ["-m", "package"], ["package"]], ids=" ".join
)
def test_script_sees_what_python_would_show_it(jobs, tmp_path, words):
    (tmp_path / "package").mkdir()
    (tmp_path / "package" / "__init__.py").touch()
    for name in "train", "__main__":
        (tmp_path / "package" / f"{name}.py").write_text(SURROUNDINGS)
    (tmp_path / "link.py").symlink_to(tmp_path / "package" / "train.py")
    words = [*words, "--wrap", "a b"]

    def rank(me):
        os.chdir(tmp_path)
        sys.argv = ["", *words]
        wrapping.main()

    expected = json.loads(launch(tmp_path, sys.executable, *words)[1])
    assert json.loads(jobs.spawn(rank, 1).wait().output()) == expected


def test_each_attempt_has_new_globals_and_nothing_of_the_last_lives_on(jobs):
    text = """
        import atexit, logging, multiprocessing, os, sys, weakref, torch, inprocess
        attempt = inprocess.current().iteration
        log = logging.getLogger("theirs")
        log.addHandler(logging.StreamHandler())
        if attempt:
            log.warning(f"{'model' in globals()} {sys.model()} {sys.argv[1:]} {os.path.isdir('a')}")
            atexit._run_exitfuncs()
            sys.exit()
        model = torch.nn.Linear(1, 1)
        sys.model, sys.cache = weakref.ref(model), lambda: model
        atexit.register(lambda: print("the first attempt's handler"))
        sys.argv.append("more")
        os.makedirs("a/b")
        os.chdir("a/b")
        raise OSError("transient")
    """
    job = spawn(jobs, text).wait()
    assert job.codes == {0: 0}
    assert job.output().count("False None [] True\n") == 1
    assert "attempt's handler" not in job.output()
    assert "still referenced" not in job.output()


def test_own_modules_are_imported_anew_from_the_code_that_the_job_began_with(jobs, tmp_path):
    (tmp_path / "project").mkdir()
    (tmp_path / "project" / "config.py").write_text(
        "import logging, os\n"
        "RANK, rate = int(os.environ['RANK']), 1\n"
        "(log := logging.getLogger('theirs')).addHandler(logging.StreamHandler())\n"
    )
    text = """
        import os, torch.distributed as dist
        from project import config
        dist.init_process_group("gloo")
        config.rate *= 10
        dist.barrier()
        if dist.get_world_size() == 2 and not config.RANK:
            open(config.__file__, "w").write("edited(")
            os.kill(os.getpid(), 9)
        dist.barrier()
        config.log.warning(f"rank {config.RANK}, rate {config.rate}")
    """
    output = spawn(jobs, text, 2, elastic="1").wait().output(1)
    assert [line for line in output.splitlines() if "rate" in line] == ["rank 0, rate 10"]


def test_own_package_is_whole_again_and_its_old_values_are_freed(jobs, tmp_path):
    (tmp_path / "project" / "no_init").mkdir(parents=True)
    (tmp_path / "project" / "__init__.py").touch()
    (tmp_path / "project" / "no_init" / "data.py").write_text("SAMPLES = set()\ndef load(): ...")
    text = """
        import gc, sys, weakref, inprocess, torch, project.no_init.data
        vars(sys).setdefault("samples", weakref.ref(project.no_init.data.SAMPLES))
        gc.freeze()
        assert inprocess.current().iteration
        torch.optim.Optimizer.add_param_group = lambda *given: None  # It imports the compiler.
        torch.optim.Optimizer([torch.zeros(1)], {})
        print("left:", sys.samples())
    """
    assert "left: None" in spawn(jobs, text).wait().output()


def test_error_of_a_second_entry_names_the_launcher_that_would_cure_it(jobs, tmp_path):
    (tmp_path / "operators.py").write_text(
        "import torch\ntorch.library.define('theirs::double', '(Tensor x) -> Tensor')\n"
    )
    job = spawn(jobs, "import inprocess, operators\ninprocess.current().ping()\n1 / 0").wait()
    assert job.raised[0].startswith("RuntimeError: Tried to register")
    assert "Launched by `inprocess run`" in job.output()


@pytest.mark.parametrize("handler", ["sys.exit(1)", "raise SystemExit('it failed')"])
def test_exit_from_a_handler_is_that_exception(jobs, handler):
    text = f"""
        import logging.config, sys, inprocess, torch.distributed as dist
        logging.config.dictConfig(dict(version=1))  # It disables the loggers that exist.
        dist.init_process_group("gloo")
        try:
            1 / (inprocess.current().iteration + 1 - dist.get_rank())
            dist.barrier()
        except Exception:
            {handler}
    """
    job = spawn(jobs, text, 2).wait()
    assert job.codes == {0: 0, 1: 0}
    assert "raised ZeroDivisionError" in job.output()


def test_handled_error_is_no_fault_after_the_file_was_edited(jobs):
    text = """
        import time, inprocess
        print("attempt", inprocess.current().iteration)
        with open(__file__, "r+") as file:
            text = file.read()
            file.seek(0)
            file.write("# A note.\\n" * 4 + text)
        try:
            raise OSError("flaky")
        except OSError:
            time.sleep(1.6)
    """
    assert spawn(jobs, text, soft_timeout=3).wait().output().endswith("attempt 0\n")


def test_job_that_can_get_no_replacement_ends_and_names_the_options(jobs):
    text = """
        import os, torch.distributed as dist
        dist.init_process_group("gloo")
        dist.get_rank() and os.kill(os.getpid(), 9)
        dist.barrier()
    """
    assert re.search("size at 2.* spares .* elastic ", spawn(jobs, text, 2).wait().raised[0])


@isolated
def test_warm_up_of_a_script_leaves_nothing_to_its_real_run(jobs, tmp_path):
    torch.optim.SGD([torch.zeros(1)])  # For its imports.
    (tmp_path / "config.py").write_text("import os\nRANK = int(os.environ['RANK'])")
    text = """
        import os, time, config, inprocess, torch, torch.distributed as dist
        call = inprocess.current()
        dist.init_process_group("gloo")
        if call.warming_up:
            open("warming", "a")
        torch.optim.SGD([torch.zeros(1)]).step()
        while not os.path.exists("warming"):
            time.sleep(0.01)
        if not call.iteration and not config.RANK:
            os.kill(os.getpid(), 9)
        dist.all_gather_object(ranks := [None] * 2, config.RANK)
        print("ranks", ranks)
    """
    job = spawn(jobs, text, 3, spares="1", warm_spares="1").wait()
    assert job.output().count("ranks [0, 1]") == 2


@pytest.mark.parametrize("words", [["train.py"], ["-m", "train"]], ids=" ".join)
def test_clean_up_that_blocks_ends_the_attempt(jobs, tmp_path, words):
    text = """
        import inprocess, torch.distributed as dist
        dist.init_process_group("gloo")
        other = dist.new_group()
        try:
            assert inprocess.current().iteration or not dist.get_rank()
            dist.barrier()
        except AssertionError:
            dist.barrier(other)
            raise
    """
    (tmp_path / "train.py").write_text(textwrap.dedent(text))

    def rank(me):
        os.chdir(tmp_path)
        sys.argv = ["", *words]
        wrapping.main()

    env = {"INPROCESS_SOFT_TIMEOUT": 100, "INPROCESS_HARD_TIMEOUT": 120}
    assert jobs.spawn(rank, 2, env).wait().codes == {0: 0, 1: 0}


@pytest.mark.soak
def test_settings_that_can_be_made_only_once_are_made_again(tmp_path):
    (tmp_path / "train.py").write_text(
        "import multiprocessing, torch, inprocess\n"
        "def work(): print('child')\n"
        "if __name__ == '__main__':\n"
        "    multiprocessing.set_start_method('spawn')\n"
        "    torch.set_num_interop_threads(3)\n"
        "    assert inprocess.current().iteration\n"
        "    (child := multiprocessing.Process(target=work)).start()\n"
        "    child.join()\n"
    )
    assert launch(tmp_path, *RUN, "--nproc=1", "--wrap", "-m", "train")[:2] == (0, "child\n")


@pytest.mark.parametrize(
    ("resumes", "saves", "code"), [(True, True, 0), (True, False, 93), (False, True, 93)]
)
@isolated
def test_optimizer_steps_tell_whether_it_gets_anywhere(jobs, resumes, saves, code):
    """The same exception ends each attempt, after as many steps."""
    torch.optim.SGD([torch.zeros(1)])  # For its imports.
    text = f"""
        import os, torch
        model = torch.nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        if not os.path.exists("saved"):
            torch.save((0, model.state_dict()), "saved")
        first = 0
        if {resumes}:
            first, weights = torch.load("saved")
            model.load_state_dict(weights)
        for step in range(first, 14):
            model(torch.rand(1)).backward()
            optimizer.step()
            if step == first + 2:
                raise OSError("transient")
            if {saves}:
                torch.save((step + 1, model.state_dict()), "saved")
    """
    assert spawn(jobs, text).wait().codes == {0: code}


@pytest.mark.parametrize(("steps", "code"), [("2", 93), ("attempt % 2 + 1", 0)])
@isolated
def test_script_that_saves_out_of_sight_ends_only_if_it_fails_at_one_step(jobs, steps, code):
    torch.optim.SGD([torch.zeros(1)])  # For its imports.
    text = f"""
        import inprocess, torch
        attempt, model = inprocess.current().iteration, torch.nn.Linear(1, 1)
        model.load_state_dict({{"weight": torch.rand(1, 1)}}, strict=False)
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range({steps}):
            optimizer.step()
        assert attempt > 6, attempt
    """
    assert spawn(jobs, text).wait().codes == {0: code}


@isolated
def test_script_that_repeats_its_last_epoch_and_fails_there_again_ends(jobs):
    torch.optim.SGD([torch.zeros(1)])  # For its imports.
    text = """
        import os, torch
        optimizer = torch.optim.SGD([torch.zeros(1)])
        for epoch in range(torch.load("last")["EPOCHS_RUN"] if os.path.exists("last") else 0, 9):
            optimizer.step()
            assert epoch < 3
            torch.save({"EPOCHS_RUN": epoch, "weight": torch.rand(1)}, "last")
    """
    assert spawn(jobs, text).wait().codes == {0: 93}


@isolated
def test_steps_show_in_status_and_are_no_pings(jobs):
    torch.optim.SGD([torch.zeros(1)])  # For its imports.
    text = """
        import os, time, torch, inprocess
        optimizer = torch.optim.SGD([torch.zeros(1)])
        for _ in range(7):
            optimizer.step()
        for _ in range(250):  # A long evaluation.
            time.sleep(0.01)
        print("evaluated in attempt", inprocess.current().iteration)
        while not os.path.exists("asked"):
            time.sleep(0.01)
    """
    job = spawn(jobs, text, soft_timeout=1.5)
    until(lambda: "evaluated" in job.output())
    status = CliRunner().invoke(main, ["status", "--json", "--pid", str(job.pids[0])])
    (job.folder / "asked").touch()
    assert json.loads(status.output)["step"] == 7
    assert "evaluated in attempt 0" in job.wait().output()


@pytest.mark.parametrize("failure", ["raise ValueError('batch size')", "raise SystemExit(1)"])
def test_script_that_needs_its_world_size_is_told_of_spares(jobs, failure):
    text = f"""
        import os, torch.distributed as dist
        dist.init_process_group("gloo")
        if dist.get_world_size() != 3:
            {failure}
        if dist.get_rank() == 2:
            os.kill(os.getpid(), 9)
        dist.barrier()
    """
    job = spawn(jobs, text, 3, elastic="1").wait()
    assert "set INPROCESS_SPARES=1" in job.output()
    assert not job.returned


@pytest.mark.parametrize(
    ("text", "wrapped"),
    [
        ("import inprocess\n@inprocess.Wrapper()\ndef f(): ...", True),
        ("def f():\n  import inprocess as ft\n  ft.Wrapper()(g)()", True),
        ("from inprocess.wrapper import Wrapper as W", True),
        ("import inprocess, gym\ninprocess.current(), gym.Wrapper  # inprocess.Wrapper", False),
        ("not Python (", False),
    ],
)
@pytest.mark.parametrize("words", [["package/train.py"], ["-m", "package.train"]])
def test_wrapper_in_the_script_itself_is_seen(tmp_path, monkeypatch, text, wrapped, words):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "package").mkdir()
    (tmp_path / "package" / "train.py").write_text(text)
    assert Script(words).is_wrapped() == wrapped


@pytest.mark.parametrize("imported", [False, True])
def test_script_that_is_wrapped_is_not_wrapped_twice(jobs, tmp_path, imported):
    own = """
        import inprocess
        @inprocess.Wrapper(initialize=lambda state: print("hook"))
        def train(call: inprocess.CallWrapper):
            assert call.iteration
    """
    (tmp_path / "library.py").write_text(textwrap.dedent(own))
    text = "from library import train" if imported else textwrap.dedent(own)
    job = spawn(jobs, f"{text}\nprint('top')\ntrain()").wait()
    lines = job.output().splitlines()
    assert job.codes == {0: 0}
    assert (lines.count("top"), lines.count("hook")) == ((2, 0) if imported else (1, 2))
    assert job.output().count("Leave --wrap out") == imported


def test_injection_into_a_script_with_no_wrapper_is_an_error(tmp_path):
    (tmp_path / "train.py").touch()
    code, _, err = launch(tmp_path, *RUN, "--nproc=2", "--inject=kill:rank=0,step=1", "train.py")
    assert code == 1
    assert "Add --wrap" in err


@pytest.mark.soak
def test_verify_takes_a_script_with_three_lines_added(tmp_path):
    text = EXAMPLE.read_text().replace("import torch\n", "import torch, inprocess\n")
    remember = "memory = inprocess.current().remember(model=model, optimizer=optimizer)"
    text = text.replace("first = 0", f"{remember}\nfirst = memory.step")
    text = text.replace("optimizer.step()", "optimizer.step()\n    memory.commit()")
    (tmp_path / "train.py").write_text(text)
    code, out, err = launch(tmp_path, *RUN[:-1], "verify", "--nproc=2", "--wrap", "train.py")
    assert (code, out[:6]) == (0, "Exact:"), out + err
    alone = {
        "RANK": "0",
        "WORLD_SIZE": "1",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
    }
    code, out, err = launch(tmp_path, sys.executable, "train.py", **alone)
    assert (code, out[:12]) == (0, "Trained on 1"), err
