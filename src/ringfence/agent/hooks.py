"""The one way to step into a run: for logging, tracing and guardrails."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from typing import Any, TypeAlias

from ringfence._messages import Message, ModelReply, ModelRequest, ToolCall
from ringfence.agent.results import RunResult
from ringfence.context import RequestContext
from ringfence.errors import UsageError

Step: TypeAlias = Callable[..., Awaitable[Any]]


class Hook:
    """Wraps the steps of a run. Subclass it, and override what you need.

    Each method gets the run's context, the step's input, and `proceed`, which carries out the step.
    It may change the input, change the outcome, answer by itself, or raise to end the run; with
    `Refused`, the run ends with a result. One hook serves many runs at once, so keep what belongs
    to a run in a `RequestVar`.
    """

    async def on_run(
        self,
        ctx: RequestContext,
        agent: Any,
        prompt: Message,
        proceed: Callable[[Message], Awaitable[RunResult[Any]]],
    ) -> RunResult[Any]:
        """Wrap a whole run of the `Agent`. For a durable run, it wraps each attempt."""
        return await proceed(prompt)

    async def on_model(
        self,
        ctx: RequestContext,
        request: ModelRequest,
        proceed: Callable[[ModelRequest], Awaitable[ModelReply]],
    ) -> ModelReply:
        """Wrap a model call. A changed request goes to the model, but not into the history."""
        return await proceed(request)

    async def on_tool(
        self,
        ctx: RequestContext,
        call: ToolCall,
        proceed: Callable[[ToolCall], Awaitable[Message]],
    ) -> Message:
        """Wrap a tool call. Raise `ToolError` to refuse this call and let the run go on."""
        return await proceed(call)


def overridden(hooks: Iterable[Hook], name: str) -> tuple[Step, ...]:
    """The hooks' own versions of one method. The rest cost a run nothing."""
    return tuple(
        getattr(hook, name) for hook in hooks if getattr(type(hook), name) is not vars(Hook)[name]
    )


def wrapped(step: Step, hooks: tuple[Step, ...], kind: type, *leading: object) -> Step:
    """`step` inside the hooks, the first of them outermost. Each must return a `kind`."""
    for hook in hooks[::-1]:
        step = partial(_enter, hook, kind, leading, step)
    return step


async def _enter(hook: Step, kind: type, leading: tuple[Any, ...], step: Step, value: Any) -> Any:
    outcome = await hook(*leading, value, step)
    if not isinstance(outcome, kind):
        raise UsageError(
            f"{getattr(hook, '__qualname__', 'A hook')} returned a "
            f"{type(outcome).__name__}. Return what `proceed` gave, or another {kind.__name__}."
        )
    return outcome
