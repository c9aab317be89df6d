"""What the pytest plugin's options switch on. The core is patched only while they are."""

from __future__ import annotations

import sys
from collections.abc import Callable, Generator
from functools import wraps
from traceback import walk_stack
from typing import Any

import pytest

from ringfence.context import RequestContext
from ringfence.errors import UsageError
from ringfence.models.transport import HttpModel

_NOT_THEIRS = sys.stdlib_module_names | {"ringfence"}


class OpenContexts:
    """Fails the test that leaves a context open."""

    def __init__(self, patch: pytest.MonkeyPatch) -> None:
        # Each step on the table is atomic, so the threads of a test need no lock.
        self._open: dict[Any, str] | None = None
        init, child = RequestContext.__init__, RequestContext.child
        close = RequestContext._close_if_bare

        @wraps(init)
        def noting_init(ctx: RequestContext, **options: Any) -> None:
            init(ctx, **options)
            self._note(ctx)

        @wraps(child)
        def noting_child(ctx: RequestContext, **options: Any) -> RequestContext:
            return self._note(child(ctx, **options))

        def forgetting_close(ctx: RequestContext, **options: Any) -> bool:
            if (closed := close(ctx, **options)) and (table := self._open) is not None:
                table.pop(ctx, None)
            return closed

        patch.setattr(RequestContext, "__init__", noting_init)
        patch.setattr(RequestContext, "child", noting_child)
        patch.setattr(RequestContext, "_close_if_bare", forgetting_close)

    def _note(self, ctx: RequestContext) -> RequestContext:
        if (table := self._open) is not None:
            table[ctx] = _caller()
        return ctx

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
            item.session._setupstate.teardown_exact(item.parent)  # type: ignore[arg-type]
            self._judge()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self) -> Generator[None, None, None]:
        try:
            yield
        finally:
            self._judge()

    def _still_open(self) -> dict[Any, str]:
        """Where each was opened. A child is left out if its parent is there to close it."""
        left = {ctx: where for ctx, where in (self._open or {}).copy().items() if not ctx.closed}
        return {ctx: where for ctx, where in left.items() if ctx._parent not in left}

    def _judge(self) -> None:
        places = dict.fromkeys(self._still_open().values())
        table, self._open = self._open or {}, None
        for ctx in reversed(table.copy()):  # So that the next test is not blamed, or misled.
            ctx._leave()
            ctx.close()
        if places:
            pytest.fail(
                f"The test left a RequestContext open. It was opened at {'; '.join(places)}. Use "
                "`with`, call close(), or mark the test `allow_open_contexts`.",
                pytrace=False,
            )


class ModelCalls:
    """Refuses every call to a model server."""

    def __init__(self, patch: pytest.MonkeyPatch) -> None:
        self._allowed = False
        self._refusal: str | None = None
        respond: Callable[..., Any] = HttpModel.respond

        @wraps(respond)
        async def refusing(model: HttpModel, request: object) -> Any:
            if self._allowed:
                return await respond(model, request)
            self._refusal = (
                f"The call to {model!r} was refused by --ringfence-no-model-calls. Use "
                "ScriptedModel, or mark the test `allow_model_calls`."
            )
            raise UsageError(self._refusal)

        patch.setattr(HttpModel, "respond", refusing)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        self._allowed = item.get_closest_marker("allow_model_calls") is not None
        self._refusal = None
        try:
            return (yield)
        finally:
            self._allowed = False

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> Generator[None, None, None]:
        yield
        # The error may have been swallowed: a tool's exception only goes back to its model.
        if self._refusal is not None:
            pytest.fail(self._refusal, pytrace=False)


def _caller() -> str:
    """The nearest line of the user's code, or else of ours."""
    frames = tuple(walk_stack(sys._getframe(3)))
    theirs = (
        (frame, line)
        for frame, line in frames
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _NOT_THEIRS
    )
    frame, line = next(theirs, frames[0])
    return f"{frame.f_code.co_filename}:{line}"
