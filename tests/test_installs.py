"""The package works when it is really installed, far from this checkout."""

import json
import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from tests.models.server import FakeServer, Turn

pytestmark = [pytest.mark.installs, pytest.mark.timeout(600)]
ROOT = Path(__file__).parent.parent
# What each extra is for. Without the extra, the same code must say which one to install.
USES = {
    "a2a": "from ringfence import Agent; from ringfence.a2a import A2aApp; A2aApp(Agent())",
    "celery": "import ringfence.integrations.celery as c, celery; c.install(celery.Celery())",
    "mcp": "from ringfence.mcp import McpManager, McpServer; McpManager({})",
    "otel": "from ringfence.integrations.otel import Tracing; Tracing()",
    "postgres": (
        "from ringfence.errors import StoreError; from ringfence.store import open_store\n"
        "try: open_store('postgresql:///db?host=' + __import__('os').getcwd())\n"
        "except StoreError: pass"
    ),
    "prices": (
        "from ringfence.models import OpenAIModel; from ringfence.models.prices import *\n"
        "require_price(OpenAIModel('gpt-5.4-mini', api_key='unused'))"
    ),
    "apscheduler": "import ringfence.integrations, apscheduler.schedulers.background",
}


def run(*command, check=True, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


@pytest.fixture(scope="module")
def dist(request, tmp_path_factory):
    if "installs" not in request.config.option.markexpr:
        pytest.skip("It builds and installs the package. Run: nox -s installs")
    folder = tmp_path_factory.mktemp("dist")
    run("uv", "build", "--out-dir", folder, cwd=ROOT)
    return {
        "wheel": next(folder.glob("*.whl")).as_uri(),
        "sdist": next(folder.glob("*.tar.gz")).as_uri(),
        "git": f"git+{ROOT.as_uri()}",
    }


def install(requirement, folder):
    run("uv", "venv", "--python", sys.executable, folder / "env")
    run("uv", "pip", "install", "--python", folder / "env", requirement)
    return folder / "env" / "bin"


@pytest.mark.parametrize("source", ["wheel", "sdist", "git"])
def test_the_demo_and_the_run_command_work(dist, source, tmp_path):
    command = install(f"ringfence @ {dist[source]}", tmp_path) / "ringfence"
    assert list(tmp_path.glob("env/lib/*/site-packages/ringfence/py.typed"))
    demo = json.loads(run(command, "demo", "--json", cwd=tmp_path).stdout)
    assert (demo["ringfence"]["right"], demo["ringfence"]["wrong"]) == (200, 0)

    (tmp_path / "note.md").write_bytes(b"teh cat\r\n")
    edit = Turn(calls=[("edit_document", {"find": "teh", "replace": "the"})])
    with FakeServer(edit, Turn("Fixed.")) as server:
        arguments = ["run", "Fix it", "note.md", "--model", "ollama:m", "--write"]
        run(command, *arguments, cwd=tmp_path, env=os.environ | {"OLLAMA_HOST": server.url})
    assert (tmp_path / "note.md").read_bytes() == b"the cat\r\n"


@pytest.mark.parametrize("extra", USES)
def test_an_extra_works_alone(dist, extra, tmp_path):
    python = install(f"ringfence[{extra}] @ {dist['wheel']}", tmp_path) / "python"
    assert run(python, "-c", USES[extra], cwd=tmp_path).stderr == ""


def test_a_missing_extra_is_named(dist, tmp_path):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert set(USES) == set(project["optional-dependencies"])
    python = install(f"ringfence @ {dist['wheel']}", tmp_path) / "python"
    for extra in USES.keys() - {"apscheduler"}:  # @job itself needs no library.
        failed = run(python, "-c", USES[extra], cwd=tmp_path, check=False)
        assert f" 'ringfence[{extra}]'" in failed.stderr
