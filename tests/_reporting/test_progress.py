"""Jobs that go nowhere."""

import pytest
import torch.distributed as dist

from inprocess._reporting.reporter import read_iteration
from inprocess.health_check import FaultCounter
from inprocess.initialize import RetryController
from tests.harness import die, throw


def reaching(steps):
    """Attempt n pings 0 and then `steps[n]`, and fails. The one after the last returns."""

    def train(me, call):
        me.log("ran")
        if call.iteration < len(steps):
            if steps[call.iteration] is not None:
                call.ping(step=0)
                call.ping(step=steps[call.iteration])
            throw()

    return train


@pytest.mark.parametrize(
    ("steps", "options", "runs"),
    [
        ([0] * 9, {}, 3),
        ([0] * 9, {"initialize": RetryController(8)}, 3),
        ([5] * 9, {}, 4),
        ([5, 5, 5, 6, 6, 6], {}, None),
        ([9, 1, 2, 3, 4], {}, 4),
        ([5, None, None, None, None], {}, 4),
        ([None] * 6, {}, None),
        ([0] * 6, {"max_no_progress_cycles": 0}, None),
        ([0] * 6, {"max_no_progress_cycles": 1}, 1),
        ([2, 4, 6, 8], {"min_progress_iterations": 3}, 3),
        ([3, 6, 9, 12], {"min_progress_iterations": 3}, None),
    ],
)
def test_pinged_steps(run, steps, options, runs):
    job = run(reaching(steps), size=1, **options)
    assert (len(job.events("ran")), job.codes[0]) == ((runs, 93) if runs else (len(steps) + 1, 0))


def test_attempt_that_lost_the_coordinator_is_not_scored_and_the_count_survives(run):
    def train(me, call):
        me.up(call)
        call.ping(step=0)
        me.strike(
            call, *((die, 0) if call.iteration == 2 else (throw, 1)), iteration=call.iteration
        )
        dist.barrier()

    job = run(train)
    assert job.last["iteration"] == 3
    assert job.codes == {0: -9, 1: 93, 2: 93}
    assert job.output().count("ends with code 93: 3 attempts in a row made no progress") == 1


@pytest.mark.parametrize(
    ("texts", "runs"),
    [
        ([None, None, None, None], None),
        (["7"] * 9, 4),
        (["1", "2", "3", "4"], None),
        (["x"] * 5, None),
    ],
)
def test_iteration_file(run, tmp_path, texts, runs):
    def train(me, call):
        me.log("ran")
        if call.iteration < len(texts):
            if texts[call.iteration]:
                (tmp_path / "latest").write_text(texts[call.iteration])
            throw()

    job = run(train, size=1, checkpoint_iteration_file=tmp_path / "latest")
    assert (len(job.events("ran")), job.codes[0]) == ((runs, 93) if runs else (len(texts) + 1, 0))


@pytest.mark.parametrize(
    "data",
    [b"42", b"42\n", b"\xef\xbb\xbf42\r\n", b"\r\n\r\n 0042 \r\n\r\n", "42\r\n".encode("utf-16")],
)
def test_iteration_file_as_people_save_it(tmp_path, data):
    (tmp_path / "latest").write_bytes(data)
    assert read_iteration(tmp_path / "latest") == 42


@pytest.mark.parametrize("data", [b"", b"release", b"4\n2", b"4.2", b"-1", b"1" * 10**4, b"\xff"])
def test_iteration_file_that_is_not_one_number(tmp_path, data):
    (tmp_path / "latest").write_bytes(data)
    with pytest.raises(ValueError, match="not one whole number"):
        read_iteration(tmp_path / "latest")


def test_attempt_whose_culprit_then_fails_its_health_check_is_not_scored(run):
    def train(me, call):
        me.up(call)
        call.ping(step=0)
        me.strike(call, throw)
        dist.barrier()

    job = run(train, health_check=FaultCounter(0), max_no_progress_cycles=1)
    assert job.completed([0, 2])
