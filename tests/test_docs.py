"""Every Python example in the README and the manual runs."""

import os
import re
import subprocess
import sys
from pathlib import Path
from textwrap import dedent

import pytest

ROOT = Path(__file__).parent.parent
# An example that needs a server or a key says so in a comment above it, and is only compiled.
EXAMPLE = re.compile(r"(<!-- needs: [^\n]*-->\s*)?^ *```python\n(.*?)^ *```", re.M | re.S)
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if "```python" in page.read_text("utf-8")],
    ids=lambda page: str(page.relative_to(ROOT)),
)
def test_the_examples_of_a_page_run_in_order(page, tmp_path):
    script = ""
    for needs, code in EXAMPLE.findall(page.read_text("utf-8")):
        compile(dedent(code), str(page), "exec")
        script += "" if needs else dedent(code)
    (tmp_path / "example.py").write_text(script, "utf-8")
    env = {name: value for name, value in os.environ.items() if not name.endswith("_API_KEY")}
    done = subprocess.run(
        [sys.executable, "example.py"], cwd=tmp_path, env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "Traceback" not in done.stderr
