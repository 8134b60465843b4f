import gc

import pytest


@pytest.fixture
def run(jobs):
    """Freezes each rank's heap first: collecting what it inherited costs more than the test."""
    return lambda *args, **kwargs: jobs.wrap(
        *args, hooks=lambda _: gc.freeze() or {}, **kwargs
    ).wait()
