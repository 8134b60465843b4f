"""An attempt that has not resumed sets no checkpoint back."""

import io
import os
import shutil
import subprocess
import threading
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors import safe_open
from safetensors.torch import save_file

from tests.harness import die, throw
from tests.stacks.course import isolated


def run(jobs, save, load=lambda: 0, fault=throw, victim=1, size=2, saver=None, **options):
    """Trains for 8 steps and saves after every other one. The victim fails after the seventh."""
    torch.optim.SGD([torch.zeros(1)])  # For its imports.

    def train(me, call):
        os.chdir(me.folder)
        dist.init_process_group("gloo")
        optimizer = torch.optim.SGD([torch.zeros(1)])
        first = torch.tensor(load() if call.iteration and dist.get_rank() == 0 else 0)
        dist.broadcast(first, 0)
        for step in range(first + 1, options.get("steps", 8) + 1):
            dist.barrier()
            optimizer.step()
            if step % 2 == 0 and (saver() if saver else dist.get_rank() == 0):
                save(step)
            dist.barrier()
            if step == 7 and (call.iteration, me.rank) == (0, victim):
                fault()

    return jobs.wrap(train, size, **{k: v for k, v in options.items() if k != "steps"}).wait()


def to_path(step):
    torch.save(step, "last")


def to_file(step):
    torch.save(step, open("last", "wb"))  # noqa: SIM115


def through_a_buffer(step):
    torch.save([torch.zeros(1), step], buffer := io.BytesIO())
    Path("last").write_bytes(buffer.getvalue())


def by_rename(step):
    torch.save(step, "new")
    os.replace("new", "last")


def by_copy(step):
    torch.save(step, f"epoch{step}")
    shutil.copyfile(f"epoch{step}", "last")


def after_removal(step):
    Path("last").unlink(missing_ok=True)
    torch.save(step, "last")


def in_a_cleared_folder(step):
    shutil.rmtree("out", ignore_errors=True)
    os.mkdir("out")
    Path("out/a note").touch()
    torch.save(step, "out/last")
    os.path.lexists("last") or os.symlink("out/last", "last")


@pytest.mark.parametrize(
    "saves",
    [
        (to_file, in_a_cleared_folder),
        pytest.param((to_path, by_rename, by_copy, after_removal), marks=pytest.mark.soak),
    ],
)
@isolated
def test_overwriting_or_deleting_ends_the_job_and_leaves_the_file(jobs, saves):
    for save in saves:
        job = run(jobs, save)
        assert (job.codes, torch.load(job.folder / "last")) == ({0: 93, 1: 93}, 6), save
        assert "which holds 6" in job.output()
        assert "--resume-args" in job.output()
        assert "It has read no checkpoint, so it starts over, which costs 7 steps." in job.output()
        assert (job.folder / "out/a note").exists() == (save is in_a_cleared_folder)


@pytest.mark.soak
@isolated
def test_safetensors_and_distributed_checkpoints_are_guarded_and_count_when_read(jobs):
    def as_tensors(step):
        save_file({"step": torch.tensor(step)}, "last")

    def read_tensors():
        with safe_open("last", "pt") as file:
            return file.get_tensor("step").item()

    def as_folder(step):
        dcp.save({"step": torch.tensor(step)}, checkpoint_id="last", no_dist=True)

    def read_folder():
        dcp.load(state := {"step": torch.tensor(0)}, checkpoint_id="last", no_dist=True)
        return state["step"].item()

    for save, load in (as_tensors, read_tensors), (as_folder, read_folder):
        os.chdir((job := run(jobs, save)).folder)
        assert (job.codes[0], load()) == (93, 6)
        assert run(jobs, save, load).codes == {0: 0, 1: 0}


@isolated
def test_record_outlives_the_coordinator_that_made_the_saves(jobs):
    job = run(jobs, to_path, fault=die, victim=0, size=3, spares=1)
    assert (job.codes[2], torch.load(job.folder / "last")) == (93, 6)


@isolated
def test_any_read_on_any_rank_is_a_resumption(jobs):
    def staged():
        subprocess.run(["cp", "last", "staged"], check=True)
        return torch.load("staged", mmap=True)

    for load in staged, lambda: torch.load(io.BytesIO(Path("last").read_bytes())):
        job = run(jobs, to_path, load, saver=lambda: dist.get_rank() == 1, steps=12)
        assert (job.codes, torch.load(job.folder / "last")) == ({0: 0, 1: 0}, 12)
        assert "starts over" not in job.output()


@pytest.mark.soak
@isolated
def test_reading_a_cache_or_an_own_save_is_no_resumption(jobs):
    def with_a_cache(step):
        torch.load("cache") if os.path.exists("cache") else torch.save(torch.ones(7), "cache")
        through_a_buffer(step)

    def read_back(step):
        dist.get_rank() or torch.save([torch.zeros(1), step], f"step{step}")
        dist.barrier()
        torch.load(f"step{step}")
        dist.barrier()
        dist.get_rank() or through_a_buffer(step)

    for job in run(jobs, with_a_cache), run(jobs, read_back, saver=lambda: True):
        assert (job.codes[0], torch.load(job.folder / "last")[1]) == (93, 6)


@isolated
def test_late_save_of_the_failed_attempt_counts_as_its_own(jobs):
    torch.optim.SGD([torch.zeros(1)])  # For its imports.

    def train(me, call):
        path = me.folder / "last"
        if call.iteration:
            me.log("entered")
            me.kept[0].join()
            return torch.load(path)
        (optimizer := torch.optim.SGD([torch.zeros(1)])).step()
        torch.save(1, path)
        optimizer.step()
        me.kept.append(
            threading.Thread(target=lambda: (me.await_event("entered"), torch.save(2, path)))
        )
        me.kept[0].start()
        return throw()

    assert jobs.wrap(train, 1).wait().returned == {0: 2}


@isolated
def test_files_that_hold_no_more_training_may_be_written_again(jobs):
    def save(step):
        torch.save({"rate": 0.1}, open("arguments", "wb"))  # noqa: SIM115
        torch.save(torch.rand(1), f"step{step}")

    assert run(jobs, save).codes == {0: 0, 1: 0}


@isolated
def test_restart_line_gives_the_cost_of_starting_over(jobs):
    output = run(jobs, lambda step: None).output()
    assert "ms). No checkpoint was seen, and without one it starts over, which costs 7" in output


@isolated
def test_job_ends_if_its_saves_went_with_local_rank_0(jobs):
    def on_local_rank_0(step):
        if os.environ["LOCAL_RANK"] == "0":
            torch.save(step, "last")

    def while_it_improves(step):
        if dist.get_rank() == 0 and step < 7:
            torch.save(step, "last")

    def without_rank_0(save):
        return run(
            jobs, save, lambda: torch.load("last"), die, 0, 3, lambda: True, spares=1, steps=20
        )

    job = without_rank_0(on_local_rank_0)
    assert job.codes[1] == job.codes[2] == 93
    assert "on the process with LOCAL_RANK 0, which is gone" in job.output()
    assert without_rank_0(while_it_improves).codes[2] == 0


@isolated
def test_remember_counts_as_resuming(jobs):
    torch.optim.SGD([torch.zeros(1)])  # For its imports.

    def train(me, call):
        optimizer = torch.optim.SGD((model := torch.nn.Linear(1, 1)).parameters())
        memory = call.remember(model=model, optimizer=optimizer)
        for step in range(memory.step, 6):
            optimizer.step()
            memory.commit()
            torch.save(step, me.folder / "last")
            if step == 3 and not call.iteration:
                throw()

    job = jobs.wrap(train, 1).wait()
    assert (job.codes, "starts over" in job.output()) == ({0: 0}, False)
