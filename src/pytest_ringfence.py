"""ringfence's pytest plugin.

It lies outside the package, and imports it only on use, because every pytest run in an environment
loads it.
"""

from __future__ import annotations

import sys
from collections.abc import AsyncIterator, Generator, Iterator
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from ringfence import RequestContext
    from ringfence.models.watch import Watch

_MARKERS = (
    "request_context(**options): run the test in a RequestContext made with these options.",
    "allow_open_contexts: exempt the test from --ringfence-no-open-contexts.",
    "allow_model_calls: exempt the test from --ringfence-no-model-calls.",
    "allow_pollution: exempt the test from --ringfence-no-pollution.",
)
_GUARDS = (
    ("open_contexts", "contexts", "OpenContexts"),
    ("model_calls", "calls", "ModelCalls"),
    ("pollution", "pollution", "Pollution"),
)
_WATCH: pytest.StashKey[Watch] = pytest.StashKey()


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
    group.addoption(
        "--ringfence-no-pollution",
        action="store_true",
        help="Fail a test that leaves the project's module or class state changed, and name it.",
    )
    group.addoption(
        "--ringfence-context",
        action="store_true",
        help="Run every test in a RequestContext of its own.",
    )


def pytest_configure(config: pytest.Config) -> None:
    for marker in _MARKERS:
        config.addinivalue_line("markers", marker)
    for option, module, guard in _GUARDS:
        if config.getoption(f"ringfence_no_{option}"):
            made = getattr(import_module(f"ringfence.testing.plugin.{module}"), guard)(config)
            config.pluginmanager.register(made)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    wanted = item.config.getoption("ringfence_context") or item.get_closest_marker(
        "request_context"
    )
    if isinstance(item, pytest.Function) and wanted:
        # After the wider fixtures, which must not keep this test's context, and before its own.
        known = item._fixtureinfo.name2fixturedefs  # noqa: SLF001
        names = [name for name in item.fixturenames if name != "request_context"]
        wide = [name for name in names if known.get(name) and known[name][-1].scope != "function"]
        item.fixturenames = [*wide, "request_context", *(n for n in names if n not in wide)]


@pytest.hookimpl(tryfirst=True, wrapper=True)
def pytest_runtest_protocol(item: pytest.Item) -> Generator[None, object, object]:
    """Listen to strict scripts and cassettes, if the suite has imported them."""
    config = item.config
    if watch := config.stash.get(_WATCH, None):
        watch.clear()
    elif "ringfence" in sys.modules:
        from ringfence.models.watch import Watch, watching

        # One for the whole session, since anyio runs a test in a task that may be older than it.
        config.stash[_WATCH] = watch = Watch()
        before = watching.get()
        watching.set((watch,))
        config.add_cleanup(partial(watching.set, before))  # type: ignore[arg-type]
    return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_fixture_setup(
    fixturedef: Any, request: pytest.FixtureRequest
) -> Generator[None, object, object]:
    watch = request.config.stash.get(_WATCH, None)
    if watch is None or fixturedef.scope == "function":
        return (yield)
    before, watch.expects_new = watch.expects_new, False  # Its script may be for a later test.
    try:
        return (yield)
    finally:
        watch.expects_new = before


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    __tracebackhide__ = True
    watch = item.config.stash.get(_WATCH, None)
    # An IsolatedAsyncioTestCase runs in a Context that it copied before any fixture ran.
    early = getattr(getattr(item, "instance", None), "_asyncioTestContext", None)
    if early is not None and "ringfence" in sys.modules:
        from ringfence.testing.scope import hand_over

        hand_over(early)
    yield
    # A unittest case reports its failure or skip without raising it.
    if watch is not None and not getattr(item, "_excinfo", None):
        watch.verify()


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
            vars(request.node)["_ringfence_context"] = ctx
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
