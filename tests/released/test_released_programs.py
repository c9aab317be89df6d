"""The first release's scenarios and documented examples, unchanged, on today's code."""

import os
import re
import shutil
import subprocess
from textwrap import dedent

import pytest

from tests.released.tree import ROOT, export, python

EXAMPLE = re.compile(r"(<!-- needs: [^\n]*-->\s*)?^ *```python\n(.*?)^ *```", re.M | re.S)
PAGES = 20


@pytest.fixture
def env(tmp_path):
    env = {name: value for name, value in os.environ.items() if not name.endswith("_API_KEY")}
    return env | {"RINGFENCE_HOME": str(tmp_path / "home")}


@pytest.fixture(scope="session")
def scripts(released_tree):
    """For each page, its examples in order, but for those that need a server or a key."""
    pages = [released_tree / "README.md", *sorted(released_tree.glob("docs/**/*.md"))]
    found = {page.name: EXAMPLE.findall(page.read_text("utf-8")) for page in pages}
    joined = {
        name: "".join(dedent(code) for needs, code in examples if not needs)
        for name, examples in found.items()
    }
    return [(name, script) for name, script in joined.items() if script]


def test_its_scenarios_pass(released_tree, tmp_path, env):
    # Without its src/, so that only today's package can be imported.
    for part in ("features", "tests", "examples"):
        shutil.copytree(released_tree / part, tmp_path / part)
    options = ("--format", "progress", "--logging-level", "CRITICAL")
    assert "51 scenarios passed" in python("-m", "behave", *options, cwd=tmp_path, env=env)


@pytest.mark.parametrize("page", range(PAGES))
def test_the_examples_of_its_manual_run(scripts, page, tmp_path, env):
    assert len(scripts) == PAGES
    name, script = scripts[page]
    (tmp_path / "example.py").write_text(script, "utf-8")
    said = python("example.py", cwd=tmp_path, env=env, stderr=subprocess.STDOUT)
    assert "Traceback" not in said, name


def test_without_history_the_release_is_skipped_with_the_reason(tmp_path):
    with pytest.raises(pytest.skip.Exception, match="not a clone"):
        export(tmp_path, tmp_path)
    if (ROOT / ".git").exists():
        subprocess.run(["git", "init", "-q"], cwd=tmp_path, check=True)
        with pytest.raises(pytest.skip.Exception, match="--unshallow"):
            export(tmp_path, tmp_path)
