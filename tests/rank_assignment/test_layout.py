import pytest

from inprocess import Layout
from inprocess.exception import RestartAbort
from inprocess.rank_assignment import MaxActiveWorldSize, ShiftRanks
from tests.rank_assignment.job import Job


def groups(layout, axis, size):
    return sorted({layout.group(axis, rank, size) for rank in range(size)})


def test_order_of_the_axes():
    assert groups(Layout(tp=2), "tp", 4) == [(0, 1), (2, 3)]
    assert groups(Layout(tp=2), "dp", 4) == [(0, 2), (1, 3)]
    layout = Layout(tp=2, cp=3, pp=2)
    assert layout.coordinates(21) == (1, 1, 1, 1)
    along = [layout.group(axis, 21, 24) for axis in ("dp", "pp", "cp", "tp")]
    assert along == [(9, 21), (15, 21), (19, 21, 23), (20, 21)]
    assert [group[0] for group in groups(layout, "dp", 24)] == list(range(layout.replica_size))


def test_groups_need_whole_replicas():
    with pytest.raises(ValueError, match="3 ranks do not make whole replicas of 2"):
        Layout(tp=2).group("tp", 0, 3)


@pytest.mark.parametrize(
    ("size", "lost", "active", "spares"),
    [
        (5, [], [0, 1, 2, 3], [4]),
        (5, [2], [0, 1, 4, 3], []),
        (4, [2, 3], [0, 1], []),
        (4, [2], [0, 1], [3]),
        (4, [0], [2, 3], [1]),
        (6, [2, 5], [0, 1, 4, 3], []),
        (6, [0, 4], [5, 1, 2, 3], []),
        (7, [0, 4], [6, 1, 2, 3], [5]),
        (7, [1, 4], [0, 5, 2, 3], [6]),
        (8, [0, 3, 4, 7], [6, 1, 2, 5], []),
    ],
)
@pytest.mark.parametrize("before", [[], [ShiftRanks()]])
def test_pairs(size, lost, active, spares, before):
    job = Job([*before, Layout(tp=2)], size)
    assert (job.lose(*lost), job.spares) == (active, spares)


def test_rank_keeps_its_place_also_after_waiting_as_a_spare():
    job = Job(Layout(tp=2, pp=2), 8)
    assert job.lose(4) == [0, 1, 2, 3]
    assert job.lose(2) == [0, 1, 6, 3]
    assert job.lose(3) == [0, 1, 6, 7]


@pytest.mark.parametrize("order", [1, -1])
def test_with_a_limit_on_the_world_size(order):
    job = Job([MaxActiveWorldSize(4), Layout(tp=2)][::order], 8)
    assert job.active == [0, 1, 2, 3]
    assert job.lose(1)[::2] == [0, 2]
    assert len(job.active) == 4


def test_tp_on_one_host():
    job = Job(Layout(tp=2, pp=2, tp_on_one_host=True), list("abcabcabc"))
    assert job.active == [0, 3, 1, 4]
    assert job.lose(3) == [0, 6, 1, 4]
    assert job.lose(0) == [2, 5, 1, 4]
    job.lose(1)
    with pytest.raises(RestartAbort, match="none of the 4 healthy ranks"):
        job.lose(4, 2)
