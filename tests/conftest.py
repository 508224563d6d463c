import os
import signal

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# A script's `make test &` starts with SIGINT ignored, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """In CI a rig that cannot run is a failure, not a skip. Only the captures of real hosts may be absent."""
    report = yield
    if report.skipped and os.environ.get("CI") and item.path.name != "test_captures.py":
        report.outcome, report.longrepr = "failed", f"skipped in CI: {report.longrepr}"
    return report
