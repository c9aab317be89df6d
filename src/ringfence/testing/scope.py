"""A request context that lasts for one test or one scenario."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import Context
from os import urandom
from typing import Any

from ringfence._runtime.substitute import substitute
from ringfence.context import RequestContext, inner
from ringfence.context.inner import current
from ringfence.models.watch import Watch, watching
from ringfence.testing.model_calls import refusing_calls

_NO_CALLS = "ringfence-no-model-calls"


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


def hand_over(context: Context) -> None:
    """Give an older `Context` the test's request, its model override and its watches."""
    for variable in (current, substitute, watching):
        context.run(variable.set, variable.get())  # type: ignore[arg-type]


def _close(ctx: RequestContext) -> None:
    # A test's event loop stands idle by now. What was opened on it must be closed on it.
    for loop in inner.closer_loops(ctx):
        if loop is not None and not (loop.is_closed() or loop.is_running()):
            return loop.run_until_complete(ctx.aclose())
    return ctx.close()


def before_scenario(context: Any, scenario: object = None, **options: Any) -> None:
    """Give a Behave scenario a request of its own, as `context.request_context`.

    Import it in `environment.py`, or call it from your own hook of that name. The request is
    current in every step, and closes after `after_scenario`. With Behave's
    `-D ringfence-no-model-calls`, a scenario that calls a model server fails, unless it has the
    tag `@allow_model_calls`.

    Args:
        context: Behave's context.
        scenario: Behave's scenario.
        **options: Arguments for `RequestContext`. The default owner is unique to the scenario.
    """
    stack = ExitStack()
    context.add_cleanup(stack.close)
    watch, before = Watch(), watching.get()
    stack.callback(_verify, watch, scenario or getattr(context, "scenario", None))
    stack.callback(watching.set, before)
    watching.set((*before, watch))
    if hasattr(context, "config") and context.config.userdata.getbool(_NO_CALLS):
        allowed = "allow_model_calls" in context.tags
        stack.enter_context(refusing_calls(_NO_CALLS, watch, lambda: allowed))
    context.request_context = stack.enter_context(own_request(**options))


def _verify(watch: Watch, scenario: Any) -> None:
    """Fail a scenario that would have passed. One that failed, or was skipped, has said why."""
    if all(step.status.name == "passed" for step in getattr(scenario, "all_steps", ())):
        watch.verify()
