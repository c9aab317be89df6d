"""For a hook that changes what precedes old replies. It is not public.

Current Claude models bind a thinking block to all that came before it, and refuse a request in
which that has changed.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any

from ringfence._messages import Message, ModelReply, ModelRequest
from ringfence.models.formats.families import claude

_THOUGHTS = ("thinking", "redacted_thinking")


async def ask_with_prefix(
    hook: str,
    prefix: str,
    request: ModelRequest,
    proceed: Callable[[ModelRequest], Awaitable[ModelReply]],
) -> ModelReply:
    """Take a turn without the thinking that was done under another prefix.

    Args:
        hook: The key in `Message.extra` under which a reply that thought keeps its prefix.
        prefix: Stands for what the hook did to the history. It is empty if it did nothing.
    """
    messages = request.messages
    stale = [i for i, m in enumerate(messages) if m.extra and m.extra.get(hook, "") != prefix]
    # Models that take a budget bind nothing, and must keep their thinking until they answer.
    if stale and (family := claude(str(getattr(request.model, "name", "")))) and family.adaptive:
        kept = [*messages]
        for index in stale:
            kept[index] = _without_thought(kept[index])
        request = replace(request, messages=tuple(kept))
    reply = await proceed(request)
    if prefix and isinstance(reply, ModelReply) and _thoughts(message := reply.message):
        return replace(
            reply, message=replace(message, extra={**(message.extra or {}), hook: prefix})
        )
    return reply


def _is_thought(slot: object) -> bool:
    return isinstance(slot, dict) and slot.get("type") in _THOUGHTS


def _thoughts(message: Message) -> dict[str, Any]:
    """The parts of its `extra` that hold thinking blocks."""
    return {
        key: own
        for key, own in (message.extra or {}).items()
        if key.startswith("anthropic:") and any(map(_is_thought, own.get("layout", ())))
    }


def _without_thought(message: Message) -> Message:
    changed = {
        key: {**own, "layout": [slot for slot in own["layout"] if not _is_thought(slot)]}
        for key, own in _thoughts(message).items()
    }
    return replace(message, extra={**(message.extra or {}), **changed})
