"""A history as text for a person."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator

from ringfence._messages import Message
from ringfence._runtime.escape import printable
from ringfence.agent.problems import Problem
from ringfence.context import Usage

MAX_RESULT_CHARS = 2000


def transcript(
    messages: Iterable[Message], status: str, usage: Usage, problem: Problem | None = None
) -> str:
    """One labelled block for each message. Later lines are indented, so none can pose as one."""
    cost = f", ${usage.cost:.4f}" if usage.cost else ""
    spent = f"{usage.turns} turn(s), {usage.tool_calls} tool call(s), {usage.tokens:,} tokens{cost}"
    why = f"\n{problem.code}: {problem.message}" if problem else ""
    blocks = (*_blocks(messages), f"[{status}] {spent}{why}")
    return "\n".join("\n  ".join(map(printable, block.split("\n"))) for block in blocks)


def _blocks(messages: Iterable[Message]) -> Iterator[str]:
    names: dict[str | None, str] = {}
    for message in messages:
        text = " ".join(
            part if isinstance(part, str) else f"[{type(part).__name__.lower()}]"
            for part in message.parts
        )
        if message.role == "tool":
            if len(text) > MAX_RESULT_CHARS:
                text = f"{text[:MAX_RESULT_CHARS]} [{len(text):,} characters in all]"
            label = "error" if message.is_error else "result"
            yield f"{label} of {names.get(message.tool_call_id, 'a call')}: {text}"
        elif message.role == "user":
            yield f"{'correction' if message.is_error else 'user'}: {text}"
        elif text or not message.tool_calls:
            yield f"assistant{' (cut off)' * message.is_error}: {text}"
        for call in message.tool_calls:
            names[call.id], sent = call.name, call.arguments
            if not isinstance(sent, str):
                sent = json.dumps(dict(sent), ensure_ascii=False, default=str)
            yield f"call: {call.name} {sent}"
