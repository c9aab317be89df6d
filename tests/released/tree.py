"""The source tree of the first release, taken from git, and a way to run its code."""

import io
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

RELEASE = "20ebbd914b460e51e95d87d2a6fd4680aa872095"
ROOT = Path(__file__).parents[2]


def export(repository, target):
    """Unpack the release. Where there is no history, skip, even in CI: nothing can supply it."""
    if not (repository / ".git").exists():
        pytest.skip("The first release is read from git, and this copy is not a clone.")
    try:
        done = subprocess.run(["git", "archive", RELEASE], cwd=repository, capture_output=True)
    except FileNotFoundError:
        pytest.skip("The first release is read from git, which is not installed.")
    if done.returncode:
        said = done.stderr.decode(errors="replace").strip()
        pytest.skip(f"This clone lacks the first release ({said}). Run: git fetch --unshallow")
    with tarfile.open(fileobj=io.BytesIO(done.stdout)) as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)  # From Python 3.11.4.
        archive.extractall(target)
    return target


@pytest.fixture(scope="session")
def released_tree(tmp_path_factory):
    """The folder that holds the release's files. Tests share it, so they must not change it."""
    return export(ROOT, tmp_path_factory.mktemp("released"))


@pytest.fixture(scope="session")
def released_env(released_tree):
    """The environment of a process in which `import ringfence` gives the release."""
    env = {name: value for name, value in os.environ.items() if "COVERAGE" not in name}
    env["PYTHONPATH"] = str(released_tree / "src")
    code = "import importlib.util as u; print(u.find_spec('ringfence').origin)"
    assert Path(python("-c", code, env=env).strip()).is_relative_to(released_tree)
    return env


def python(*arguments, **options):
    """Run Python, insist that it succeeds, and return what it printed."""
    command = [sys.executable, *map(str, arguments)]
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    done = subprocess.run(command, encoding="utf-8", **streams | options)
    assert done.returncode == 0, f"{done.stdout}{done.stderr or ''}"
    return done.stdout
