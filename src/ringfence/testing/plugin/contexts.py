"""`--ringfence-no-open-contexts`. The core is patched only while it is on."""

from __future__ import annotations

import gc
import sys
from collections.abc import Callable, Generator
from functools import partial, wraps
from traceback import walk_stack
from typing import Any, NamedTuple
from weakref import ref

import pytest

from ringfence.context import RequestContext, inner

_NOT_THEIRS = sys.stdlib_module_names | {"ringfence"}


class _Opened(NamedTuple):
    get: Callable[[], RequestContext | None]
    where: str


class OpenContexts:
    """Fails the test that leaves a context open."""

    def __init__(self, config: pytest.Config) -> None:
        # By id. Each step on the table is atomic, so the threads of a test need no lock.
        self._open: dict[int, _Opened] | None = None
        patch = pytest.MonkeyPatch()
        config.add_cleanup(patch.undo)
        for name in ("__init__", "child", "fork"):
            patch.setattr(RequestContext, name, self._noting(getattr(RequestContext, name)))

    def _noting(self, make: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(make)
        def noting(ctx: RequestContext, *args: Any, **options: Any) -> Any:
            made = make(ctx, *args, **options)
            new = made or ctx
            # A run's own context has a parent before `child` returns, or never calls it.
            if (table := self._open) is not None and (made or inner.root(ctx) is ctx):
                where, theirs = _caller()
                # What ringfence makes for itself and lets go of is not the test's to close.
                table[id(new)] = _Opened((lambda: new) if theirs else ref(new), where)
                new.on_close(partial(_forget, table, id(new)))
            return made

        return noting

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, None, None]:
        self._open = None if item.get_closest_marker("allow_open_contexts") else {}
        return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any) -> Generator[None, object, object]:
        if fixturedef.scope == "function":
            return (yield)
        table, self._open = self._open, None  # A wider fixture's context may outlive this test.
        try:
            return (yield)
        finally:
            self._open = table

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        of_fixtures = self._still_open()
        yield
        if self._still_open().keys() - of_fixtures.keys():
            # A fixture may yet close it. After this phase, pytest could report only an error.
            item.session._setupstate.teardown_exact(item.parent)  # type: ignore[arg-type]  # noqa: SLF001
            self._judge()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self) -> Generator[None, None, None]:
        try:
            yield
        finally:
            self._judge()

    def _still_open(self) -> dict[RequestContext, str]:
        """Where each was opened. A child is left out if its parent is there to close it."""
        noted = [(get(), where) for get, where in (self._open or {}).copy().values()]
        left = {ctx: where for ctx, where in noted if ctx is not None and not ctx.closed}
        return {ctx: where for ctx, where in left.items() if inner.parent(ctx) not in left}

    def _judge(self) -> None:
        if self._still_open():
            gc.collect()
        places = dict.fromkeys(self._still_open().values())
        table, self._open = self._open or {}, None
        for opened in reversed(table.copy().values()):  # So that the next test is not misled.
            if (ctx := opened.get()) is not None:
                inner.leave(ctx)
                ctx.close()
        if places:
            pytest.fail(
                f"The test left a RequestContext open. It was opened at {'; '.join(places)}. Use "
                "`with`, call close(), or mark the test `allow_open_contexts`.",
                pytrace=False,
            )


def _forget(table: dict[int, _Opened], key: int) -> None:
    table.pop(key, None)


def _caller() -> tuple[str, bool]:
    """The nearest line of the user's code, or else of ours, and whether the user made the call."""
    frames = [
        (frame.f_globals.get("__name__", ""), f"{frame.f_code.co_filename}:{line}")
        for frame, line in walk_stack(sys._getframe(1))  # noqa: SLF001
        if frame.f_globals is not globals()
    ]
    maker = next((name for name, _ in frames if not name.startswith("ringfence.context.")), "")
    theirs = (where for name, where in frames if name.partition(".")[0] not in _NOT_THEIRS)
    return next(theirs, frames[0][1]), not maker.startswith("ringfence.")
