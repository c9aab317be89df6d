"""Every check of the project. Plain `nox` runs the default ones; `nox -l` lists the rest."""

import os
from pathlib import Path

import nox

nox.options.default_venv_backend = "uv|virtualenv"
nox.options.reuse_venv = "yes"

PROJECT = nox.project.load_toml("pyproject.toml")
EVERYTHING = f".[{','.join(PROJECT['project']['optional-dependencies'])}]"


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
    """mypy --strict on the source."""
    session.install("-e", EVERYTHING, *group("typecheck"))
    session.run("mypy", "--strict")


@nox.session
def security(session: nox.Session) -> None:
    """Ruff's port of the bandit rules."""
    session.install("ruff")
    session.run("ruff", "check", "--select", "S", "src", "examples")


@nox.session
def tests(session: nox.Session) -> None:
    """The pytest suite, in parallel and in random order."""
    session.install("-e", EVERYTHING, *group("test"))
    for old in Path().glob(".coverage*"):
        old.unlink()
    # Many tests wait on servers, so even a small machine gains from four workers.
    workers = str(min(max(os.cpu_count() or 1, 4), 8))
    session.run("coverage", "run", "-m", "pytest", "-n", workers, *session.posargs)


@nox.session
def features(session: nox.Session) -> None:
    """The Behave features."""
    session.install("-e", EVERYTHING, *group("test"))
    session.run("coverage", "run", "-m", "behave", "--format", "progress")


@nox.session
def coverage_report(session: nox.Session) -> None:
    """Branch coverage of `tests` and `features`: 97% or more."""
    session.install("coverage>=7.10")
    session.run("coverage", "combine", "--quiet", success_codes=[0, 1])
    session.run("coverage", "report")


@nox.session(default=False)
def docs(session: nox.Session) -> None:
    """Build the manual into site/. Any warning fails."""
    session.install("-e", ".", *group("docs"))
    session.run("mkdocs", "build", "--strict")
