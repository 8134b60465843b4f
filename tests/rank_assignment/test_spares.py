"""The option `spares`."""

import pytest
import torch.distributed as dist

import inprocess
from inprocess.rank_assignment import ShiftRanks
from tests.harness import die


def test_ranks_and_world_size_stay_until_no_spare_is_left(run):
    def train(me, call):
        me.up(call)
        for iteration, victim in enumerate([0, 1, 2]):
            me.strike(call, die, victim, iteration)
        dist.barrier()

    job = run(train, 5, {"INPROCESS_SPARES": "2"}, rank_assignment=ShiftRanks())
    assert [event["members"] for event in job.events("up", 2)] == [[0, 1, 2], [3, 1, 2], [3, 4, 2]]
    assert job.raised.keys() == {3, 4}
    assert "no spare is left to keep the world size at 3, after rank 2" in job.raised[3]


def test_spares_that_leave_no_rank_or_meet_another_policy_are_refused(run):
    assert "leaves none of the 2 processes" in run(lambda me, call: None, 2, spares=2).raised[0]
    with pytest.raises(ValueError, match="both choose the spares"):
        inprocess.Wrapper(spares=1, min_nodes=1)
