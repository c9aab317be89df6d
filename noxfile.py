"""Every check of the project. Plain `nox` runs the default ones; `nox -l` lists the rest."""

import os
import re
import shutil
import sys
from itertools import chain
from pathlib import Path

import nox

nox.options.default_venv_backend = "uv|virtualenv"
nox.options.reuse_venv = "yes"

PROJECT = nox.project.load_toml("pyproject.toml")
EVERYTHING = f".[{','.join(PROJECT['project']['optional-dependencies'])}]"
# Many tests wait on servers, so even a small machine gains from four workers.
WORKERS = str(min(max(os.cpu_count() or 1, 4), 8))
PYTEST = ("pytest", "-n", WORKERS, "--dist", "worksteal")
BEHAVE = ("behave", "--format", "progress", "--logging-level", "CRITICAL")


def run_suite(session: nox.Session) -> None:
    session.run(*PYTEST, *session.posargs)
    session.run(*BEHAVE)


def install_for_tests(session: nox.Session, *pins: str) -> None:
    session.install("-e", EVERYTHING, *pins, *group("test"))
    # It asks for an older redis than Celery allows, and works on the newer one.
    session.install("--no-deps", "arq")
    # Hundreds of tests start a process, and with this set each would compile its imports anew.
    session.env["PYTHONDONTWRITEBYTECODE"] = None


def path_with(session: nox.Session, package: str) -> str:
    """PATH, led by a conda-forge package's programs if micromamba is there to install it."""
    if not shutil.which("micromamba"):
        return os.environ["PATH"]
    prefix = Path(session.cache_dir, package.replace("=", "")).absolute()
    if not prefix.exists():
        create = ("micromamba", "create", "-y", "-q", "-p", str(prefix), "-c", "conda-forge")
        session.run(*create, package, external=True)
    return f"{prefix / 'bin'}{os.pathsep}{os.environ['PATH']}"


def group(*names: str) -> tuple[str, ...]:
    return nox.project.dependency_groups(PROJECT, *names)


@nox.session
def lint(session: nox.Session) -> None:
    """Style, formatting and the layers."""
    session.install("-e", ".", *group("lint"))
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("lint-imports")


@nox.session
def typecheck(session: nox.Session) -> None:
    """mypy --strict on the source, and both mypy and pyright on the typing examples."""
    session.install("-e", EVERYTHING, *group("typecheck"))
    session.run("mypy", "--strict", "src", "tests/typing")
    session.run("pyright", "tests/typing", env={"PYRIGHT_PYTHON_IGNORE_WARNINGS": "1"})


@nox.session
def security(session: nox.Session) -> None:
    """Ruff's port of the bandit rules."""
    session.install("ruff")
    session.run("ruff", "check", "--select", "S", "src", "examples")


@nox.session
def tests(session: nox.Session) -> None:
    """The pytest suite, in parallel and in random order."""
    install_for_tests(session)
    for old in Path().glob(".coverage*"):
        old.unlink()
    session.run("coverage", "run", "-m", *PYTEST, "--ringfence-no-pollution", *session.posargs)


@nox.session
def features(session: nox.Session) -> None:
    """The Behave features."""
    install_for_tests(session)
    session.run(*BEHAVE)


@nox.session
def coverage_report(session: nox.Session) -> None:
    """Branch coverage of `tests`: 97% or more."""
    session.install("coverage>=7.10")
    session.run("coverage", "combine", "--quiet", success_codes=[0, 1])
    session.run("coverage", "report")


@nox.session(default=False)
def docs(session: nox.Session) -> None:
    """Build the manual into site/. Any warning, or a public name left out, fails."""
    session.install("-e", ".", *group("docs"))
    session.run("mkdocs", "build", "--strict", env={"NO_MKDOCS_2_WARNING": "1"})
    # mkdocstrings leaves out, with no warning, a name that it cannot resolve.
    page = Path("site/reference/api/index.html").read_text("utf-8")
    names = re.findall(r"(?m)^ringfence[\w.]+(?![\w.]| =)", Path("tests/surface.txt").read_text())
    shown = re.findall(r'id="ringfence(?:\.[a-z0-9]+)*\.(\w+)"', page)
    if absent := [name for name in names if name.rpartition(".")[2] not in shown]:
        session.error(f"Add these to docs/reference/api.md: {', '.join(absent)}")


@nox.session(default=False)
def conformance(session: nox.Session) -> None:
    """The official MCP conformance suite, against our server and client. It needs Node 22."""
    session.install("-e", ".[mcp]", "pytest")
    path = path_with(session, "nodejs=22")
    session.run("python", "-m", "tests.mcp.conformance", env={"PATH": path})


@nox.session(default=False)
def temporal(session: nox.Session) -> None:
    """The manual's Temporal recipe, on a real server. It needs the Temporal CLI."""
    session.install("-e", ".", "temporalio", *group("test"))
    path = path_with(session, "temporalio-cli")
    test = "tests/durable/test_temporal.py"
    session.run("pytest", "-m", "temporal", test, *session.posargs, env={"PATH": path})


@nox.session(default=False, python=["3.11", "3.12", "3.13", "3.14"])
def pythons(session: nox.Session) -> None:
    """The whole suite on each supported Python."""
    install_for_tests(session)
    run_suite(session)


@nox.session(default=False, python="3.14t")
def free_threaded(session: nox.Session) -> None:
    """The concurrency tests, with no GIL."""
    plugins = [name for name in group("test") if name.startswith("pytest")]
    # psycopg's binary build has no free-threaded wheel, so this one uses the system's libpq.
    tools: tuple[str, ...] = (
        "httpx",
        "hypothesis",
        "jsonschema",
        "mypy",
        "psutil",
        "psycopg",
        "uvicorn",
    )
    tools += ("anthropic", "fastapi", "ollama", "openai")
    session.install("-e", ".[a2a]", *plugins, *tools)
    # Fails if a dependency has no free-threaded build, since Python then turns the GIL back on.
    check = "import sys, aiohttp; from ringfence import Agent; assert not sys._is_gil_enabled()"
    session.run("python", "-c", check)
    parts = "runtime context tools agent store limits documents memory plans assign"
    durable = (f"durable/test_{name}.py" for name in ("runs", "approval", "worker", "simulation"))
    paths = [f"tests/{part}" for part in (*parts.split(), *durable, "a2a/test_facade.py")]
    session.env["PYTHON_GIL"] = "0"  # So that no test's own import turns it on.
    # The test of greenlets is left out, with gevent.
    session.run("pytest", "-n", WORKERS, *paths, "-k", "not greenlets", *session.posargs)


@nox.session(default=False, python="3.11")
def lowest(session: nox.Session) -> None:
    """The whole suite on the lowest declared version of each dependency."""
    extras = PROJECT["project"]["optional-dependencies"].values()
    declared = [*PROJECT["project"]["dependencies"], *chain(*extras)]
    pins = [requirement.replace(">=", "==") for requirement in declared]
    install_for_tests(session, *pins)
    run_suite(session)


@nox.session(default=False)
def installs(session: nox.Session) -> None:
    """The wheel, the sdist, a git URL and each extra alone, in empty environments."""
    session.install("-e", ".", "uv", *group("test"))
    session.run("pytest", "-m", "installs", "tests/test_installs.py", *session.posargs)


@nox.session(default=False)
def real_model(session: nox.Session) -> None:
    """The command and every wire format, against a real model server."""
    session.install("-e", ".", *group("test", "real-model"))
    session.run("pytest", "-m", "real_model", "-s", "tests/real_model", *session.posargs)


@nox.session(default=False)
def live(session: nox.Session) -> None:
    """A short check on each vendor whose key is set. It costs a few cents."""
    session.install("-e", ".", *group("test"))
    session.run("pytest", "-m", "live", "tests/live", *session.posargs)


@nox.session(default=False, venv_backend="none")
def workflows(session: nox.Session) -> None:
    """Check the GitHub Actions workflow. It needs actionlint on PATH."""
    session.run("actionlint")


# The targets are stated for Python 3.12 or later.
BENCH_PYTHON = None if sys.version_info >= (3, 12) else "3.12"


@nox.session(default=False, python=BENCH_PYTHON)
def bench(session: nox.Session) -> None:
    """The benchmarks, against their targets. `-- --help` lists the sections."""
    session.install("-e", ".[celery,postgres]", *group("bench"))
    session.run("python", "benchmarks/run.py", *session.posargs)


@nox.session(default=False, python=BENCH_PYTHON)
def soak(session: nox.Session) -> None:
    """Ten minutes of faults at 1,000 concurrent loops: no crossed state, and nothing grows."""
    session.install("-e", ".[mcp,postgres]", "psutil", "pytest")
    session.run("python", "benchmarks/soak.py", *session.posargs)
    session.run("python", "benchmarks/soak_durable.py")
