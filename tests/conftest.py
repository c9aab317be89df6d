import signal
import tempfile

import pytest
from hypothesis import settings

pytest_plugins = ["tests.services", "tests.released.tree"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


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
