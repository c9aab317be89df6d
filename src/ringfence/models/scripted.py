"""A model that follows a script, for tests and demos."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import replace
from inspect import isawaitable
from typing import TypeAlias

from ringfence._messages import Message, ModelReply, ModelRequest, ToolCall
from ringfence.errors import ModelError, UsageError

Step: TypeAlias = (
    "str | ToolCall | Sequence[ToolCall] | Message | ModelReply"
    " | Callable[[ModelRequest], Step | Awaitable[Step]]"
)


class ScriptedModel:
    """Plays one step for each turn.

    It keeps no state: it finds its step by counting the model's turns since the user's last prompt,
    so one instance serves concurrent runs. It reports about one token for four characters.

    Args:
        steps: Each is a final text, a `ToolCall`, a list of calls, an assistant `Message`, a whole
            `ModelReply`, or a function (sync or async) from the `ModelRequest` to one of these.
        latency: Seconds to wait before each reply.
    """

    name = "scripted"

    def __init__(self, steps: Iterable[Step], *, latency: float = 0.0) -> None:
        if isinstance(steps, str | ToolCall) or callable(steps):
            raise UsageError("ScriptedModel takes a list of steps. Write ScriptedModel([step]).")
        self._steps = tuple(step if callable(step) else _sealed(step) for step in steps)
        self._latency = latency

    def __repr__(self) -> str:
        return f"ScriptedModel({len(self._steps)} steps)"

    async def respond(self, request: ModelRequest) -> ModelReply:
        """Play the step for this turn. Running out of steps is a `ModelError`."""
        turn, size = 0, len(request.instructions)
        for message in request.messages:
            size += len(message.content)
            if message.role == "assistant":
                turn += 1
            elif message.role == "user" and not message.is_error:
                turn = 0
        if turn >= len(self._steps):
            raise ModelError(
                f"The script has {len(self._steps)} steps, but the run needs step {turn + 1}. "
                "End the script with a text step."
            )
        if self._latency:
            await asyncio.sleep(self._latency)
        step = self._steps[turn]
        if callable(step):
            made = step(request)
            step = _played(await made if isawaitable(made) else made)
        if isinstance(step, ModelReply):
            return step
        return ModelReply(step, size // 4 + 1, len(step.content) // 4 + len(step.tool_calls) + 1)


def _played(step: object) -> Message | ModelReply:
    if isinstance(step, str):
        return Message("assistant", step)
    if isinstance(step, ToolCall):
        return Message("assistant", "", (step,))
    if isinstance(step, list | tuple) and all(isinstance(call, ToolCall) for call in step):
        return Message("assistant", "", tuple(step))
    if isinstance(step, Message | ModelReply):
        return step
    raise UsageError(
        f"A script step cannot be {step!r:.80}. Use text, a ToolCall, a list of them, a Message, "
        "a ModelReply, or a function that returns one of these."
    )


def _sealed(step: object) -> Message | ModelReply:
    """Hold a fixed step's arguments as text, so that no two runs share one dict."""
    played = _played(step)
    if isinstance(played, ModelReply):
        return played
    try:
        calls = tuple(
            call
            if isinstance(call.arguments, str)
            else replace(call, arguments=json.dumps(call.arguments))
            for call in played.tool_calls
        )
    except (TypeError, ValueError) as error:
        raise UsageError(f"A scripted call's arguments must be JSON values: {error}.") from error
    return replace(played, tool_calls=calls)
