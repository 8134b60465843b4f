"""What holds for every policy, over random jobs that lose ranks until they cannot go on."""

import random
from collections import Counter

import pytest

from inprocess import Layout
from inprocess.exception import RestartAbort
from inprocess.rank_assignment import (
    ActivateAllRanks,
    ActiveWorldSizeDivisibleBy,
    FillGaps,
    FilterCountGroupedByKey,
    HotSpares,
    Layer,
    LayerFlag,
    MaxActiveWorldSize,
    ShiftRanks,
    Tree,
)
from tests.rank_assignment.job import Job

# Each makes a policy, and a check of (active before, active now, healthy now).


def shift(dice, hosts):
    return ShiftRanks(), lambda before, active, healthy: active == sorted(healthy)


def activate_all(dice, hosts):
    policy = [MaxActiveWorldSize(1), ActivateAllRanks()]
    return policy, lambda before, active, healthy: set(active) == healthy


def fill(dice, hosts):
    def check(before, active, healthy):
        stayed = all(old == new for old, new in zip(before, active, strict=False) if old in healthy)
        return stayed and set(active) == healthy

    return FillGaps(), check


def limits(dice, hosts):
    most, step = dice.randint(1, 20), dice.randint(1, 4)
    policy = [MaxActiveWorldSize(most), ActiveWorldSizeDivisibleBy(step)]
    return policy, lambda _, active, healthy: len(active) == min(most, len(healthy)) // step * step


def whole_groups(dice, hosts):
    size = dice.randint(1, 3)
    policy = FilterCountGroupedByKey(lambda state: state.rank // size, lambda count: count == size)
    return policy, lambda _, active, __: set(Counter(w // size for w in active).values()) == {size}


def layout(dice, hosts):
    tp, pp, local = dice.randint(1, 3), dice.randint(1, 2), dice.random() < 0.5
    size = tp * pp

    def check(before, active, healthy):
        counts = Counter(hosts[who] if local else "" for who in healthy)
        assert len(active) == sum(n // tp for n in counts.values()) // pp * size
        if local:
            assert all(
                len({hosts[w] for w in active[at : at + tp]}) == 1
                for at in range(0, len(active), tp)
            )
        old, new = ([r[at : at + size] for at in range(0, len(r), size)] for r in (before, active))
        return all(replica in new for replica in old if healthy.issuperset(replica))

    return Layout(tp=tp, pp=pp, tp_on_one_host=local), check


def tree(dice, hosts):
    flags = [None, *LayerFlag, LayerFlag.RESERVE | LayerFlag.BACKFILL]
    keys = [lambda who: "", lambda who: hosts[who][:6], lambda who: hosts[who]]
    layers = [
        Layer(
            dice.randint(1, 2),
            dice.choice([None, 2, 5]),
            lambda s, k=key: k(s.rank),
            dice.choice(flags),
        )
        for key in keys
    ]

    def check(before, active, healthy):
        for layer, key in zip(layers, keys, strict=True):
            assert max(Counter(map(key, active)).values()) <= (layer.max_ranks or len(hosts))
            assert min(Counter(map(key, healthy)).values()) >= layer.min_ranks
        return healthy.intersection(before) <= set(active)

    return Tree(layers), check


def hot_spares(dice, hosts):
    segment = dice.choice([None, 1, 2])
    wanted = (segment or 1) * dice.randint(1, 3)

    def check(before, active, healthy):
        nodes = {hosts[who] for who in active}
        assert set(active) == {who for who, host in enumerate(hosts) if host in nodes}
        assert not any(n % (segment or 1) for n in Counter(node[:6] for node in nodes).values())
        return len(nodes) == wanted and [hosts[w] for w in active] == sorted(
            hosts[w] for w in active
        )

    return HotSpares(wanted, segment, rack_id_from_node_name=True), check


@pytest.mark.parametrize(
    "make", [shift, activate_all, fill, limits, whole_groups, layout, tree, hot_spares]
)
def test_policy(make):
    attempts = 0
    for seed in range(200):
        dice = random.Random(seed)
        nodes = [f"nvl72{rack}-{node}" for rack in range(3) for node in range(dice.randint(1, 3))]
        hosts = [node for node in nodes for _ in range(dice.randint(1, 4))]
        if dice.random() < 0.3:
            dice.shuffle(hosts)
        policy, check = make(dice, hosts)
        try:
            job, before, dead = Job(policy, hosts), [], set()
            while len(everyone := job.active + job.spares) > 2:
                attempts += 1
                assert everyone == job.table.order, seed
                assert len(set(everyone)) == len(everyone), seed
                assert not dead.intersection(everyone), seed
                assert check(before, job.active, set(everyone)), seed
                before, lost = job.active, dice.sample(everyone, dice.randint(0, 2))
                dead.update(lost)
                job.lose(*lost, culprits=dice.sample(before, 1))
        except RestartAbort:
            continue
    assert attempts > 400
