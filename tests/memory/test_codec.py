"""Values of any size."""

import pytest
import torch

from inprocess.memory._capture import codec


@pytest.mark.parametrize("gib", [2, pytest.param(4, marks=pytest.mark.soak)])
def test_large_tensor_is_read_whole(jobs, gib):
    def main(me):
        tensor = torch.empty((gib << 30) + 1, dtype=torch.uint8)
        tensor[-1] = 7
        data = codec.to_bytes(tensor)
        return len(data) - (gib << 30), data[-1]

    assert jobs.spawn(main, 1).wait().returned == {0: [1, 7]}


@pytest.mark.soak
def test_value_too_large_for_a_message_is_refused(jobs):
    job = jobs.spawn(lambda me: codec.encode(torch.empty(1 << 32, dtype=torch.uint8)), 1).wait()
    assert job.raised == {0: "TypeError: holds a value of 4 GiB or more"}
