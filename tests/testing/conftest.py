import os
import re
import subprocess
import sys
import textwrap

import pytest


@pytest.fixture
def run(tmp_path):
    """Run pytest itself on a file, and return its counts of outcomes and its output."""

    def run(source, *options, autoload=False):
        (tmp_path / "test_sample.py").write_text(textwrap.dedent(source))
        env = {k: v for k, v in os.environ.items() if not k.startswith("PYTEST_")}
        if not autoload:
            env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
            options = ("-p", "ringfence", *options)
        command = [sys.executable, "-m", "pytest", "-q", "--strict-markers", "-Werror", *options]
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        print(done.stdout, done.stderr)
        last = done.stdout.strip().rpartition("\n")[2]
        return {kind: int(n) for n, kind in re.findall(r"(\d+) (\w+?)s?\b", last)}, done.stdout

    return run
