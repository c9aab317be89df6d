"""A request context that lasts for one test or one scenario."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from os import urandom
from typing import Any

from ringfence.context import RequestContext
from ringfence.context.current import current


@contextmanager
def own_request(**options: Any) -> Iterator[RequestContext]:
    """Make a new request current. It is not entered, so the test may still do that."""
    # An owner of its own keeps a test's records apart, even in a database that workers share.
    ctx = RequestContext(**{"owner": f"test-{urandom(6).hex()}", **options})
    with made_current(ctx):
        try:
            yield ctx
        finally:
            _close(ctx)


@contextmanager
def made_current(ctx: RequestContext) -> Iterator[None]:
    """Like `ctx.bind()`, but it also unseats a context that the test entered and never left."""
    before = current.get()
    current.set(ctx)
    try:
        yield
    finally:
        current.set(before)


def _close(ctx: RequestContext) -> None:
    # A test's event loop stands idle by now. What was opened on it must be closed on it.
    for _, loop in ctx._closers:
        if loop is not None and not (loop.is_closed() or loop.is_running()):
            return loop.run_until_complete(ctx.aclose())
    return ctx.close()


def before_scenario(context: Any, scenario: object = None, **options: Any) -> None:
    """Give a Behave scenario a request of its own, as `context.request_context`.

    Import it in `environment.py`, or call it from your own hook of that name. The request is
    current in every step, and closes after `after_scenario`.

    Args:
        context: Behave's context.
        scenario: Behave's scenario, which is not used.
        **options: Arguments for `RequestContext`. The default owner is unique to the scenario.
    """
    stack = ExitStack()
    context.add_cleanup(stack.close)
    context.request_context = stack.enter_context(own_request(**options))
