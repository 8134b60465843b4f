"""How long after a section's limit its rank is interrupted, while three peers wait for it."""

import statistics
import tempfile
import time

import torch.distributed as dist

from tests.harness import Jobs

ROUNDS = 8


def lateness(jobs, limit):
    def train(me, call):
        me.up(call)
        with call.section("work"):
            if me.rank == 1 and call.iteration < ROUNDS:
                began = time.monotonic()
                try:
                    time.sleep(3600)
                finally:
                    me.log("interrupted", late=time.monotonic() - began - limit)
            time.sleep(0.05 * (me.rank != 1))
        dist.barrier()

    job = jobs.wrap(train, 4, rank_section_timeouts={"work": limit}).wait()
    return [event["late"] for event in job.events("interrupted")]


def main():
    with tempfile.TemporaryDirectory() as folder:
        for limit in (0.2, 2.0):
            late = lateness(Jobs(tempfile.mkdtemp(dir=folder)), limit)
            median, worst = statistics.median(late) * 1000, max(late) * 1000
            print(f"section of {limit} s: {median:.1f} ms late, {worst:.1f} ms at worst")


if __name__ == "__main__":
    main()
