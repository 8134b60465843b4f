"""The ladder's decisions, against jobs whose faults are known."""

import itertools

import pytest

from inprocess._membership.protocol import messages as m
from inprocess._membership.protocol.attempts import ladder

PEERS = {rank: m.Peer(rank, "host", "machine", "", 0, rank) for rank in range(16)}


def decide(replay, check, active=3, spares=1):
    reports = {0: m.Report(replay=replay, check=check), 1: m.Report(replay=replay)}
    return ladder.decide(reports, PEERS, range(active), range(active, active + spares))


def climb(active, spares, bad_processes=(), bad_ranks=(), group=1):
    """Replays step 7 until there is a verdict. A failure spreads within a `group` of ranks."""
    replay = m.Replay()
    while True:
        order = list(range(active + spares))
        if pair := ladder.exchange(replay):
            order[pair[0]], order[pair[1]] = pair[1], pair[0]
        failing = {r // group for r in range(active) if order[r] in bad_processes or r in bad_ranks}
        arose = [rank for rank in range(active) if rank // group in failing]
        named = {rank: order[rank] for rank in arose[: ladder.MOST_SUSPECTS]}
        check = m.Check(7, "bad" if arose else "clean", named, len(arose) - len(named))
        if (decision := decide(replay, check, active, spares)).verdict:
            return decision
        assert not decision.ends_job
        replay = decision.replay


def subsets(size):
    return (set(some) for n in range(size + 1) for some in itertools.combinations(range(size), n))


@pytest.mark.parametrize(("spares", "group"), [(0, 1), (0, 2), (1, 1), (1, 2)])
def test_only_a_bad_process_is_ever_evicted(spares, group):
    for processes, ranks in itertools.product(subsets(4 + spares), subsets(4)):
        if ranks or processes - {4}:
            assert processes.issuperset(climb(4, spares, processes, ranks, group).evicted)


@pytest.mark.parametrize(("spares", "group"), [(0, 1), (0, 2), (1, 1), (1, 4)])
def test_one_bad_process_is_found_wherever_its_failure_spreads(spares, group):
    assert [climb(4, spares, {bad}, (), group).evicted for bad in range(4)] == [
        (0,),
        (1,),
        (2,),
        (3,),
    ]


def test_failure_on_many_ranks_is_tried_on_no_other_process():
    decision = climb(12, 1, bad_ranks=range(12))
    assert (decision.verdict, decision.replay.count, decision.ends_job) == ("data", 2, True)


def test_failure_on_another_rank_in_the_replay_clears_the_first():
    replay = decide(m.Replay(), m.Check(7, "bad", {1: 1})).replay
    second = m.Check(7, "bad", {2: 2})
    assert ladder.transient(replay, second).ranks == (1,)
    again = decide(replay, second).replay
    assert (again.stage, again.suspects) == ("again", {2: 2})


@pytest.mark.parametrize("order", [1, -1])
def test_check_is_judged_only_with_the_replay_that_it_was_made_in(order):
    """The coordinator died after some ranks had heard of the start, or a replacement has joined."""

    def after(*reports):
        return ladder.decide(dict(enumerate(reports[::order])), PEERS, range(3), [3])

    bad = m.Check(7, "bad", {1: 1})
    again = decide(m.Replay(), bad).replay
    moved = decide(again, bad).replay
    assert after(m.Report(replay=again), m.Report(check=bad)).replay == again
    assert after(m.Report(replay=moved), m.Report(replay=again, check=bad)) == ladder.Decision(
        moved
    )
    assert after(m.Report(), m.Report(replay=moved, check=m.Check(7))).evicted == (1,)


def test_replay_outlasts_another_fault_only_on_the_same_data():
    replay = m.Replay(7, "moved", {1: 1}, stand_in=3, size=3)
    assert decide(replay, None) == ladder.Decision(replay)
    assert ladder.fitted(replay, [4, 1, 2, 3], 3) == replay
    for order, active in ([1, 2, 3], 3), ([0, 1, 3], 2), ([0, 1, 2], 3), ([0, 3, 2], 3):
        assert not ladder.fitted(replay, order, active).stage


def test_replicas_that_keep_disagreeing_end_the_job():
    replay, ended = m.Replay(), []
    for step in 10, 20, 20, 10, 20:
        replay, *_, ends_job = decide(replay, m.Check(step, "drift"))
        ended.append(ends_job)
    assert ended == [False, False, False, False, True]
