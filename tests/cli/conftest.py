from pathlib import Path

import pytest

from tests.cli.harness import editing
from tests.models.server import FakeServer


@pytest.fixture(autouse=True)
def home(tmp_path_factory, monkeypatch):
    """A state folder of the test's own, which does not exist yet."""
    path = tmp_path_factory.mktemp("state") / "ringfence"
    monkeypatch.setenv("RINGFENCE_HOME", str(path))
    return path


@pytest.fixture
def model_server():
    """A model that changes "teh" to "the"."""
    with FakeServer(editing()) as server:
        yield server


@pytest.fixture
def make(tmp_path, monkeypatch):
    """Makes files in an empty working directory."""
    monkeypatch.chdir(tmp_path)

    def make(*names, data=b"teh cat\n"):
        for path in map(Path, names):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)
        return Path(names[0])

    return make
