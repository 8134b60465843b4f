"""200 faults of numerics at random points, of which none may cost a good process its place."""

import random

import attrs
import pytest

from tests.memory.miscomputing import Course, verdicts, weights
from tests.memory.training import with_spares

FAULTS, STEPS, ACTIVE = 20, 60, 3


@pytest.mark.soak
@pytest.mark.parametrize("seed", range(10))
def test_no_good_rank_is_evicted(jobs, run, tmp_path, seed):
    """Each job has a bad process, and one-off NaNs, flipped bits and bad batches at 19 more steps.

    Half of the jobs have no spare. Those and FSDP2 lack the three replicas to outvote a bit.
    """
    dice, kind, spare = random.Random(seed), "fsdp" if seed % 3 == 2 else "ddp", seed % 2 == 0
    kinds = ["nan", "batch", *["bitflip"] * (kind == "ddp" and spare)]
    steps = sorted(dice.sample(range(2, STEPS - 1), FAULTS))
    bad, bad_from = dice.randrange(ACTIVE), dice.choice(steps)
    plan, poison, expected, good = [], [], [], list(range(ACTIVE))
    for step in steps:
        fault, victim = dice.choice(kinds), dice.choice(good)
        if step == bad_from:
            plan.append(f"nan:rank={bad},step={step},persist=on")
            expected.append(("hardware", step, [bad]))
            good = [who for who in range(ACTIVE + spare) if who != bad]
        elif fault == "batch":
            poison.append((step + len(poison), dice.randrange(24)))
            expected.append(("data", step))
        elif fault == "bitflip" and step + 1 not in steps:  # That step has no ping to fire at.
            plan.append(f"bitflip:rank={victim},step={step}")
            expected.append(("drift", step + 1, [victim]))
        else:
            plan.append(f"nan:rank={victim},step={step}")
            expected.append(("transient", step, [victim]))
    course, journal = Course(kind, STEPS, epoch=STEPS + FAULTS), tmp_path / "journal"
    job = jobs.wrap(
        attrs.evolve(course, poison=tuple(poison), skip_after=2),
        ACTIVE + spare,
        check_numerics=True,
        replica_check_interval=1,
        inject=";".join(plan),
        journal_dir=str(journal),
        **with_spares(ACTIVE),
    ).wait(limit=600)
    assert list(job.raised) == [bad]
    assert [found[:2] if found[0] == "data" else found for found in verdicts(journal)] == expected
    assert not job.events("applied")
    clean = run(attrs.evolve(course, without=tuple(batch for batch, _ in poison)), ACTIVE)
    assert weights(job) == pytest.approx(weights(clean), rel=0, abs=1e-9)
