"""`--ringfence-no-pollution`."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from functools import wraps
from importlib.machinery import SourceFileLoader
from itertools import islice
from threading import RLock
from types import ModuleType
from typing import Any, TypeAlias

import pytest
from _pytest import runner
from _pytest.assertion.rewrite import AssertionRewritingHook

from ringfence.errors import UsageError
from ringfence.testing.objects import untraced
from ringfence.testing.state.picture import Changes, Picture, Variable
from ringfence.testing.state.project import Project
from ringfence.testing.state.reading import read_namespace

Execute: TypeAlias = Callable[[Any, ModuleType], None]
MAX_LINES = 20
MAX_CHANGES = 3  # For each variable.


class Pollution:
    """Fails the test that leaves the project's module or class state changed."""

    def __init__(self, config: pytest.Config) -> None:
        try:
            self._project = Project.at(config.rootpath)
        except UsageError as error:
            raise pytest.UsageError(str(error)) from None
        self._lock = RLock()  # A test's threads import too.
        self._picture: Picture | None = None
        self._stale = True
        self._watching = self._ending = self._allowed = False
        self._excusing = 0
        # The picture to compare with: for what this test had changed before some excused work, and
        # for what earlier tests left changed, which a test may put right.
        self._owed: dict[Variable, Picture] = {}
        self._clean: dict[Variable, Picture] = {}
        self._found: list[str] = []
        self._held: list[pytest.TestReport] | None = None
        patch = pytest.MonkeyPatch()
        config.add_cleanup(patch.undo)
        for loader in SourceFileLoader, AssertionRewritingHook:  # The second loads test modules.
            patch.setattr(loader, "exec_module", self._excusing_imports(loader.exec_module))

    def _excusing_imports(self, execute: Execute) -> Execute:
        @wraps(execute)
        def importing(loader: object, module: ModuleType) -> None:
            if not self._project.owns(module.__name__, getattr(module, "__file__", None)):
                return execute(loader, module)
            with self._excused():
                self._note_load(vars(module))
                return execute(loader, module)

        return importing

    @pytest.hookimpl
    def pytest_runtest_protocol(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> bool | None:
        """Hold the reports back until teardown, so that the test itself can be what fails."""
        hooks = item.config.hook.pytest_runtest_protocol.get_hookimpls()
        if any(not (h.wrapper or h.hookwrapper or h.plugin in (self, runner)) for h in hooks):
            return None  # Another plugin runs the tests, so a finding is an error at teardown.
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        self._held = []
        try:
            reports = runner.runtestprotocol(item, log=False, nextitem=nextitem)
        finally:
            self._held = None
        for report in reports:
            item.ihook.pytest_runtest_logreport(report=report)
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        return True

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, None, None]:
        with self._lock:
            self._ending, self._owed, self._found = False, {}, []
            # An allowed test is watched too, since a later one may put right what it leaves.
            self._allowed = item.get_closest_marker("allow_pollution") is not None
            if self._stale:
                untraced(self._refresh)
            self._watching = True
        return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any) -> Generator[None, object, object]:
        if fixturedef.scope == "function":
            return (yield)
        # Finalizers run last to first, so these two lie around the fixture's teardown.
        fixturedef.addfinalizer(self._resume)
        try:
            with self._excused():
                return (yield)
        finally:
            fixturedef.addfinalizer(self._before_wide_teardown)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_teardown(self) -> Generator[None, None, None]:
        self._ending = True
        try:
            return (yield)
        finally:
            self._settle()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if report.when == "call" and self._held is not None:
            self._held.append(report)
        elif report.when == "teardown" and self._found and not self._allowed:
            more = len(self._found) - MAX_LINES
            lines = [*self._found[:MAX_LINES], *[f"and {more} more"] * (more > 0)]
            text = "\n".join(
                (
                    "The test left shared state changed:",
                    *(f"  - {line}" for line in lines),
                    "Restore it, as monkeypatch does. If it is shared on purpose, name it in "
                    "pollution-allow under [tool.ringfence], or mark the test `allow_pollution`.",
                )
            )
            blamed = next((r for r in self._held or () if not hasattr(r, "wasxfail")), report)
            if blamed.failed:
                blamed.sections.append(("ringfence", text))
            else:
                blamed.outcome, blamed.longrepr = "failed", text
        return report

    def _before_wide_teardown(self) -> None:
        if self._ending:
            self._settle()
        self._pause()

    @contextmanager
    def _excused(self) -> Iterator[None]:
        """What an import or a wider fixture changes is not the test's doing."""
        self._pause()
        try:
            yield
        finally:
            self._resume()

    def _note_load(self, namespace: dict[str, Any]) -> None:
        """A first import is excused, but a test answers for the variables that it reloads."""
        with self._lock:
            self._project.loads[id(namespace)] += 1
            if self._watching and self._excusing == 1 and self._picture:
                for name in read_namespace(namespace):
                    self._owed.setdefault((id(namespace), name), self._picture)

    def _pause(self) -> None:
        with self._lock:
            if self._watching and not self._excusing:
                for variable, (before, _) in untraced(self._advance).items():
                    self._owed.setdefault(variable, before)
            self._excusing += 1

    def _resume(self) -> None:
        with self._lock:
            self._excusing -= 1
            self._stale = True
            if self._watching and not self._excusing:
                untraced(self._refresh)

    def _refresh(self) -> None:
        """Bring the picture up to date after excused work, which seldom changes anything."""
        if not (self._picture and self._picture.is_whole() and self._picture.is_current()):
            self._picture = Picture(self._project)
        self._stale = False

    def _advance(self) -> dict[Variable, tuple[Picture, Changes]]:
        """Bring the picture up to date, and say what has changed since the last."""
        before = self._picture
        if before is None or before.is_current():
            return {}
        self._picture = Picture(self._project)
        return {name: (before, lines) for name, lines in before.changes(self._picture).items()}

    def _settle(self) -> None:
        with self._lock:
            watching, self._watching = self._watching, False
            changed = untraced(self._advance) if watching and not self._excusing else {}
            if not watching or (now := self._picture) is None:
                return
            for variable, before in self._owed.items():
                changed[variable] = before, before.changes(now, [variable]).get(variable, {})
            for variable, (before, lines) in changed.items():
                if not lines:
                    continue
                clean = self._clean.setdefault(variable, before)
                if left := clean.changes(now, [variable]).get(variable):
                    self._found += islice(_still_wrong(lines, left), MAX_CHANGES)
                else:
                    del self._clean[variable]


def _still_wrong(changes: Changes, left: Changes) -> Iterator[str]:
    """A test may put right one part of a variable, while an earlier test's change stays."""
    for path, verb in changes.items():
        if path in left or any(path.startswith(p) or p.startswith(path) for p in left):
            yield f"{path} {verb}"
