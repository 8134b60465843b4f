"""A slow GPU, as the events on its stream show it."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed import all_reduce

from tests.gpu.rig import ON_STAND_IN, init, keep_busy, needs_gpu, put

pytestmark = needs_gpu


def aside(total, side):
    """As FSDP2 does."""
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        all_reduce(total)
    torch.cuda.current_stream().wait_event(side.record_event())


WAYS = {
    "async": lambda total, side: dist.all_reduce(total, async_op=True).wait(),
    "blocking": lambda total, side: all_reduce(total),
    "on another stream": aside,
}


@pytest.mark.parametrize("way", WAYS)
def test_a_slow_gpu_is_named_and_no_event_is_waited_for(on_gpu, way):
    def train(me, call):
        init(me)
        total, side = put(me, 0), torch.cuda.Stream()
        for step in range(45):
            keep_busy(0.02 * (1 + 2 * me.rank))
            WAYS[way](total, side)
            call.ping()
            if ON_STAND_IN and step % 3 == 1:
                assert not torch.cuda.current_stream().query()
            if step % 3 == 2:
                torch.cuda.synchronize()

    job = on_gpu(train, size=2)
    assert len(job.returned) == 2
    assert "attempt" not in job.output()
    assert ("rank 1 (" in job.output(), job.output().count("is slow")) == (True, 1)
