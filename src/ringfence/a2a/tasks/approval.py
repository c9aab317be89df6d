"""Asking an A2A client to approve calls, and reading its answer."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from a2a.types import Message, Task
from a2a.utils.errors import InvalidParamsError
from google.protobuf.json_format import MessageToDict

from ringfence.a2a import convert
from ringfence.agent.events import plain
from ringfence.agent.state import Decided
from ringfence.models import ToolCall

_AGREES = r"(y|yes|ok|okay|approved?|confirm(ed)?|allow|proceed|go ahead|do it)"
# All of the text, since "yes, but only half" approves nothing.
_YES = re.compile(rf"[\s\"']*{_AGREES}([\s,.!]+({_AGREES}|please|it|thanks))*[\s.!\"']*", re.I)
_NO = re.compile(r"[\s\"']*(n|no|deny|denied|reject(ed)?|decline)\b", re.I)


def ask(task: Task, pending: Sequence[ToolCall]) -> None:
    calls = [{"id": c.id, "name": c.name, "arguments": plain(c.arguments)} for c in pending]
    # As JSON, so that no argument can pass for a line of the question.
    lines = "".join(f"\n{c['name']} {json.dumps(c['arguments'])}" for c in calls)
    text = f'Do you approve? Answer just "yes", or "no" and the reason.{lines}'
    data = convert.data_part({"pending": calls})
    convert.say(task, text, *data, name=f"question-{len(task.history)}")


def decisions(message: Message, pending: Sequence[ToolCall]) -> list[Decided]:
    """What the message decides. It decides nothing unless it is clear."""
    if data := [MessageToDict(part.data) for part in message.parts if part.HasField("data")]:
        given = [decided for each in data for decided in _stated(each, pending)]
        if len({decided.key for decided in given}) < len(given):
            raise InvalidParamsError(
                "The message decides one call twice. Give each call's id once."
            )
        return given
    text = "\n".join(part.text for part in message.parts).strip()
    if len(text) < 200 and _YES.fullmatch(text):
        return [Decided(call.id, True, "") for call in pending]
    return [Decided(call.id, False, text) for call in pending if _NO.match(text)]


def is_answer(message: Message) -> bool:
    """Whether it would decide a call, if one waited."""
    with suppress(InvalidParamsError):
        return bool(decisions(message, [ToolCall("any")]))
    return any("approve" in part.data.struct_value for part in message.parts)


def _stated(data: Any, pending: Sequence[ToolCall]) -> list[Decided]:
    fields = {"id": None, "reason": ""} | (data if isinstance(data, dict) else {})
    approve, reason = fields.get("approve"), fields["reason"]
    # An unknown key may be a misspelt id, and without one the answer would hold for every call.
    if not (len(fields) == 3 and isinstance(approve, bool) and isinstance(reason, str)):
        raise InvalidParamsError(
            'An answer as data is {"approve": true} or false. It may add a "reason", and the "id" '
            "of one call."
        )
    if not (calls := [call for call in pending if fields["id"] in (None, call.id)]):
        raise InvalidParamsError("No call of that id waits. Read the task again with GetTask.")
    return [Decided(call.id, approve, reason) for call in calls]
