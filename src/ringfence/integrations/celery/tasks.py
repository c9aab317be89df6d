"""What is wrapped around a task's class, outside whatever its bases do."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import Context, copy_context
from functools import partial, wraps
from typing import Any

from ringfence._runtime.substitute import empty_context
from ringfence.context import RequestContext, current_context, inner
from ringfence.integrations.celery import header
from ringfence.integrations.celery.header import HEADER
from ringfence.integrations.restoring import Restorer
from ringfence.integrations.time_limits import time_limits

# The attribute of an app that gives its `Restorer`.
INSTALLED = "ringfence_installed"


def fence(kind: type[Any]) -> None:
    """Change the class in place, as Celery does when it binds one."""
    if isinstance(vars(kind).get("__trace__"), _Tracer):
        return
    kind.__trace__ = _Tracer()
    for name, around in (
        ("__call__", _call),
        ("apply", _apply),
        ("delay_on_commit", _on_commit),
        ("apply_async_on_commit", _on_commit),
    ):
        if any(name in vars(base) for base in kind.__mro__):
            setattr(kind, name, _wrapped(kind, name, around))


def _wrapped(kind: type[Any], name: str, around: Callable[..., Any]) -> Callable[..., Any]:
    own = vars(kind).get(name)

    @wraps(getattr(kind, name), updated=())
    def method(task: Any, /, *args: Any, **kwargs: Any) -> Any:
        def plain(on: Any) -> Any:
            # Looked up at each call, since a worker and other libraries patch the bases later.
            return getattr(super(kind, on), name) if own is None else own.__get__(on, type(on))

        if not hasattr(task.app, INSTALLED):  # A class that another app uses too.
            return plain(task)(*args, **kwargs)
        return around(task, plain, args, kwargs)

    return method


class _Tracer:
    """Holds the function with which a worker runs a task, its signals and its handlers.

    That runs in a copy of the thread's `Context`, so what a library sets in `task_prerun` reaches
    this task and no later one.
    """

    def __set__(self, task: object, trace: Callable[..., Any] | None) -> None:
        vars(task)["__trace__"] = trace and partial(_trace, trace)

    def __get__(self, task: object, owner: type | None = None) -> Any:
        return None if task is None else vars(task).get("__trace__")


def _trace(trace: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return _without_request().run(trace, *args, **kwargs)


def _without_request() -> Context:
    context = copy_context()
    context.run(inner.current.set, None)
    return context


def _call(task: Any, plain: Any, args: Any, kwargs: Any) -> Any:
    message, body = task.request, partial(plain(task), *args, **kwargs)
    if message.called_directly or getattr(message, "ringfence_running", False):
        if current_context(required=False) is not None:
            return body()  # A plain call, in the same request.
        return copy_context().run(_run, task, header.outgoing(task.app), body)
    message.headers = {HEADER: None, **(message.headers or {})}
    message.ringfence_running = True
    try:
        return _without_request().run(_run, task, message.headers[HEADER], body)
    finally:
        message.ringfence_running = False


def _run(task: Any, sent: object, body: Callable[[], Any]) -> Any:
    restorer: Restorer = getattr(task.app, INSTALLED).restorer()
    with time_limits():
        if (snapshot := header.receive(sent)) is None:
            ctx = RequestContext(prompt_cache=restorer.prompt_cache)
        else:
            ctx = restorer.restore(snapshot)
            if not isinstance(ctx.model, str | None):
                header.supplied.set((ctx.owner, ctx.model, snapshot["model"]))
        with ctx:
            return body()


def _apply(task: Any, plain: Any, args: Any, options: Any) -> Any:
    return empty_context().run(plain(task), *args, **header.stamped(task.app, options))


def _on_commit(task: Any, plain: Any, args: Any, kwargs: Any) -> Any:
    """Django sends the task when the transaction ends, which may be in another's request."""
    sent = header.outgoing(task.app)

    def send(method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        context = copy_context()
        context.run(header.pinned.set, sent)
        return context.run(method, *args, **kwargs)

    stand_in = object.__new__(type(task))
    vars(stand_in).update(
        vars(task), delay=partial(send, task.delay), apply_async=partial(send, task.apply_async)
    )
    return plain(stand_in)(*args, **kwargs)
