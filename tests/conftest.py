import multiprocessing
import os

import pytest

from tests.harness import Jobs

ON_COLLECTION = "test_reentry.py", "test_leaks.py"

# Ranks are forked from here, and could not use a fork server of ours: the default from Python 3.14.
multiprocessing.set_start_method("fork", force=True)


@pytest.fixture
def jobs(tmp_path, request):
    made = Jobs(tmp_path, frozen=request.path.name not in ON_COLLECTION)
    yield made
    made.close()


@pytest.fixture
def run(jobs):
    """Runs `train(me, call)` under the wrapper on real ranks, and waits for them to end."""
    return lambda *args, **kwargs: jobs.wrap(*args, **kwargs).wait()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """In CI, only missing hardware is a reason to skip."""
    report = yield
    if os.environ.get("CI") and report.skipped and "needs hardware" not in str(report.longrepr):
        report.outcome, report.longrepr = "failed", f"skipped in CI: {report.longrepr}"
    return report
