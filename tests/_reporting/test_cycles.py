"""Cycle files, and the nested restarter's lines."""

import json
import os
import re
import sys
from pathlib import Path

import pytest

from inprocess import nested_restarter as nested
from inprocess.exception import RestartAbort
from inprocess.rank_assignment import MaxActiveWorldSize
from tests.harness import die, throw, usual


def test_one_file_for_each_attempt_also_when_rank_0_dies(run, tmp_path):
    def train(me, call):
        me.log("current", info=json.loads(Path(os.environ["NVRX_CURRENT_CYCLE_INFO"]).read_text()))
        usual(die, victim=0)(me, call)

    def env(rank):
        return {"INPROCESS_NODE_NAME": f"n{rank}", "SLURM_JOB_ID": 77, "SLURM_RESTART_COUNT": 2}

    folder = tmp_path / "cycles"
    job = run(train, env=env, cycle_info_dir=folder, rank_assignment=MaxActiveWorldSize(2))
    assert [event["info"]["cycle_number"] for event in job.events("current", 1)] == [0, 1]
    names = ["cycle_info.77.2.0", "cycle_info.77.2.1", "cycle_info.77.current"]
    assert sorted(os.listdir(folder)) == names
    first, second, current = (json.loads((folder / name).read_text()) for name in names)
    times = [
        info.pop(f"cycle_{edge}_time") for info in (first, second) for edge in ("start", "end")
    ]
    assert times == sorted(times)
    same = {"version": 1, "job_id": "77", "attempt_index": 2}
    nodes = {"active_nodes": ["n0", "n1"], "standby_nodes": ["n2"], "active_ranks": [0, 1]}
    assert first == same | nodes | {"cycle_number": 0}
    assert (current["active_ranks"], current["standby_nodes"]) == ([1, 2], [])


def test_folder_that_cannot_be_written_costs_one_warning(run):
    job = run(usual(throw), cycle_info_dir=Path(__file__, "cycles"))
    assert job.completed([0, 1, 2])
    assert job.output().count("cannot write to cycle_info_dir") == 1


def give_up():
    raise RestartAbort


RESTARTED = ["initialize", "handling stage=starting", "handling stage=completed", "finalized"]


@pytest.mark.parametrize("victim", [1, 2])
@pytest.mark.parametrize(
    ("fault", "lines"),
    [
        (throw, RESTARTED),
        (die, RESTARTED),
        (lambda: sys.exit(3), RESTARTED),
        (give_up, [*RESTARTED[:2], "aborted"]),
    ],
)
def test_nested_restarter_prints_each_line_once(run, fault, lines, victim):
    job = run(
        usual(fault, victim),
        rank_assignment=lambda roster: roster.seat(sorted(roster.healthy, reverse=True)[:2]),
        initialize=nested.NestedRestarterHandlingCompleted(),
        abort=nested.NestedRestarterHandlingStarting(),
        completion=nested.NestedRestarterFinalized(),
        terminate=nested.NestedRestarterAborted(),
    )
    printed = re.findall(r"^\[NestedRestarter\] name=\[InProcess\] state=(.*)", job.output(), re.M)
    assert sorted(printed) == sorted(lines)
