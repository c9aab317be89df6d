import gc
import os
import signal
import tempfile

import pytest
from hypothesis import settings

pytest_plugins = ["tests.clock", "tests.services", "tests.released.tree"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# Coverage doubles the cost of a process, so it follows only the tests that need it to reach a line.
MEASURED_PROCESSES = (
    "tests/cli/test_interrupt.py",
    "tests/cli/test_serve",
    "tests/context/test_forks.py",
    "tests/durable/test_celery.py",
    "tests/integrations/test_celery_deployed.py",
    "tests/mcp/test_stdio.py",
    "tests/runtime/",
    "tests/testing/test_plugin.py",
    "tests/testing/test_pollution.py",
    "tests/testing/test_scope.py",
)
COVERAGE = "COVERAGE_PROCESS_CONFIG"
coverage_settings = os.environ.get(COVERAGE)


@pytest.fixture(scope="session", autouse=True)
def _no_real_state_folder():
    """No test, and no process that one starts, keeps a run in the user's own state folder."""
    with tempfile.TemporaryDirectory() as home, pytest.MonkeyPatch.context() as patch:
        patch.setenv("RINGFENCE_HOME", home)
        yield


def pytest_configure():
    # A shell's background job ignores Ctrl-C, and passes that on to the processes of the tests.
    if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The imports make a million lasting objects, which each full collection would walk again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.collect()
        gc.freeze()
        gc.enable()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    if coverage_settings and item.nodeid.startswith(MEASURED_PROCESSES):
        os.environ[COVERAGE] = coverage_settings
    else:
        os.environ.pop(COVERAGE, None)
