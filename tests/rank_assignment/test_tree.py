import pytest

from inprocess.exception import RestartAbort, RestartError
from inprocess.rank_assignment import Layer, LayerFlag, ShiftRanks, Tree
from tests.rank_assignment.job import Job

RESERVE, BACKFILL = LayerFlag.RESERVE, LayerFlag.BACKFILL


def hosts_of(size, **limits):
    return Layer(key_or_fn=lambda state: state.rank // size, **limits)


@pytest.mark.parametrize("before", [[], [ShiftRanks()]])
def test_first_whole_spare_host_takes_the_place(before):
    layers = [Layer(max_ranks=4, flag=RESERVE), hosts_of(2, min_ranks=2, max_ranks=2, flag=RESERVE)]
    job = Job([*before, Tree(layers)], 8)
    assert job.active == [0, 1, 2, 3]
    assert (job.lose(1), job.spares) == ([4, 5, 2, 3], [6, 7])
    assert job.lose(3) == [4, 5, 6, 7]
    assert job.lose(4) == [6, 7]


@pytest.mark.parametrize(
    ("root", "host", "active"),
    [
        (None, BACKFILL, [0, 3, 2, 4, 5, 6, 7]),
        (BACKFILL, BACKFILL, [0, 7, 2, 3, 4, 5, 6]),
        (BACKFILL, None, [0, 2, 3, 4, 5, 6, 7]),
    ],
)
def test_backfill(root, host, active):
    assert Job(Tree([Layer(flag=root), hosts_of(4, flag=host)]), 8).lose(1) == active


@pytest.mark.parametrize(
    ("root", "host", "active"),
    [
        (RESERVE, RESERVE, [[0, 1, 3, 5], [0, 1, 3, 6]]),
        (None, RESERVE, [[0, 1, 3, 5], [0, 1, 3]]),
        (RESERVE, None, [[0, 1, 3], [0, 1, 3]]),
        (None, RESERVE | BACKFILL, [[0, 1, 3, 5], [0, 1, 3]]),
    ],
)
def test_search_for_a_spare_starts_near_and_stops_at_a_layer_without_reserve(root, host, active):
    job = Job(Tree([Layer(max_ranks=4, flag=root), hosts_of(3, max_ranks=2, flag=host)]), 9)
    assert job.active == [0, 1, 3, 4]
    assert [job.lose(4), job.lose(5)] == active


def test_activation_is_depth_first():
    assert Job(Tree([Layer(max_ranks=4), Layer(key_or_fn=lambda s: s.rank % 2)]), 6).active == [
        0,
        2,
        4,
        1,
    ]


def test_branches_are_dropped_children_first():
    layers = [Layer(min_ranks=4), hosts_of(4, min_ranks=3), hosts_of(2, min_ranks=2)]
    job = Job(Tree(layers), 8)
    assert (job.lose(1), job.spares) == ([4, 5, 6, 7], [])
    with pytest.raises(RestartAbort):
        job.lose(7)


def test_filter_makes_spares():
    job = Job(Tree([Layer(flag=RESERVE)], lambda size: size - size % 4), 8)
    assert (job.lose(1), job.spares) == ([0, 2, 3, 4], [5, 6, 7])
    assert job.lose(0) == [5, 2, 3, 4]
    with pytest.raises(RestartError, match=r"world_size_filter\(2\) returned 3"):
        Job(Tree([Layer()], lambda size: size + 1), 2)
