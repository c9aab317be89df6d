"""ringfence's pytest plugin.

It lies outside the package, and imports it only on use, because every pytest run in an environment
loads it.
"""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from ringfence import RequestContext

_MARKERS = (
    "request_context(**options): run the test in a RequestContext made with these options.",
    "allow_open_contexts: exempt the test from --ringfence-no-open-contexts.",
    "allow_model_calls: exempt the test from --ringfence-no-model-calls.",
)


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("ringfence")
    group.addoption(
        "--ringfence-no-open-contexts",
        action="store_true",
        help="Fail a test that leaves a RequestContext open, and say where it was opened.",
    )
    group.addoption(
        "--ringfence-no-model-calls",
        action="store_true",
        help="Refuse calls to model servers, and fail the test that makes one.",
    )


def pytest_configure(config: pytest.Config) -> None:
    for marker in _MARKERS:
        config.addinivalue_line("markers", marker)
    for option, guard in (("open_contexts", "OpenContexts"), ("model_calls", "ModelCalls")):
        if config.getoption(f"ringfence_no_{option}"):
            from ringfence.testing import guards

            patch = pytest.MonkeyPatch()
            config.add_cleanup(patch.undo)
            config.pluginmanager.register(getattr(guards, guard)(patch))


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    if isinstance(item, pytest.Function) and item.get_closest_marker("request_context"):
        # After the wider fixtures, which must not keep this test's context, and before its own.
        known = item._fixtureinfo.name2fixturedefs
        names = [name for name in item.fixturenames if name != "request_context"]
        wide = [name for name in names if known.get(name) and known[name][-1].scope != "function"]
        item.fixturenames = [*wide, "request_context", *(n for n in names if n not in wide)]


@pytest.fixture
def request_context(request: pytest.FixtureRequest) -> Iterator[RequestContext]:
    """A request for this test alone, current throughout. The marker of this name sets it up."""
    from ringfence.testing.scope import own_request

    options: dict[str, Any] = {}
    for marker in request.node.iter_markers("request_context"):  # The closest comes first.
        if marker.args:
            pytest.fail("The request_context marker takes keywords, as in owner='ada'.", False)
        options = {**marker.kwargs, **options}
    for name in request.fixturenames:
        # pytest-asyncio's event loop must outlive the context, whose callbacks may need it.
        if name.endswith("_scoped_runner"):
            request.getfixturevalue(name)
    with own_request(**options) as ctx:
        if "anyio_backend" in request.fixturenames:
            request.node._ringfence_context = ctx
            request.getfixturevalue("_ringfence_in_anyio")
        yield ctx


@pytest.fixture
async def _ringfence_in_anyio(request: pytest.FixtureRequest) -> AsyncIterator[None]:
    """anyio runs tests and fixtures in one task, which may be older than this test's context."""
    from ringfence.testing.scope import made_current

    ctx = vars(request.node).pop("_ringfence_context")
    with made_current(ctx):
        yield
        await ctx.aclose()
