"""Between A2A's messages and tasks, and our prompts and runs."""

from __future__ import annotations

import json
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from a2a.types import Artifact, ListTasksResponse, Message, Part, Role, Task, TaskState, TaskStatus
from a2a.utils.errors import ContentTypeNotSupportedError, InvalidParamsError
from google.protobuf.json_format import MessageToDict, ParseDict
from pydantic_core import to_jsonable_python

from ringfence.agent import RunHandle
from ringfence.agent.registry.handle import times
from ringfence.errors import ConflictError, UsageError
from ringfence.models import Image
from ringfence.models.formats.wire import mend

ANSWER = "answer"


@dataclass(frozen=True, slots=True)
class Opening:
    """How a task began."""

    message: Message
    at: float


def prompt_of(message: Message) -> list[str | Image]:
    if message.role != Role.ROLE_USER:
        raise InvalidParamsError("A message to an agent has the role ROLE_USER.")
    try:  # It goes back in every copy of its task, so one that cannot would break them all.
        MessageToDict(ListTasksResponse(tasks=[Task(history=[message])]))
    except Exception:
        raise InvalidParamsError("The message nests too deep or has too large a number.") from None
    return [_read(part) for part in message.parts]


def _read(part: Part) -> str | Image:
    kind = part.WhichOneof("content")
    if kind == "text":
        return part.text
    if kind == "data":
        return json.dumps(_whole(MessageToDict(part.data)), ensure_ascii=False)
    try:
        if kind == "raw":
            return (
                part.raw.decode() if part.media_type.startswith("text/") else Image.load(part.raw)
            )
    except (UnicodeDecodeError, UsageError):
        pass
    # A URL is never fetched: the caller could aim it at what only this server can reach.
    raise ContentTypeNotSupportedError(
        "Send text, data, or the bytes of a UTF-8 text file or a PNG, JPEG, GIF or WebP image."
    )


def _whole(value: Any) -> Any:
    """Protobuf makes every number a float, and a model that reads 7.0 may pass on 7.0."""
    if isinstance(value, dict):
        return {key: _whole(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_whole(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def artifact(text: str) -> Artifact:
    return Artifact(artifact_id=ANSWER, name=ANSWER, parts=[Part(text=mend(text))])


def working(run: RunHandle[Any], opening: Opening) -> Task:
    task = Task(id=run.id, context_id=opening.message.context_id, history=[opening.message])
    task.status.state = TaskState.TASK_STATE_WORKING
    task.status.timestamp.FromMicroseconds(int(opening.at * 1e6))
    return task


async def ended(run: RunHandle[Any], opening: Opening) -> Task:
    """Wait for the run, and give the task as it ended."""
    task, state, why = working(run, opening), TaskState.TASK_STATE_FAILED, ""
    try:
        result = await run.result()
    except ConflictError:
        state = TaskState.TASK_STATE_REJECTED
        why = "Another task is working in this context. Wait for it, or leave out contextId."
    except Exception:  # The registry has logged it. Its text may hold a secret.
        why = "The agent failed. The server's log has the cause."
    else:
        if result.stop_reason == "done":
            state = TaskState.TASK_STATE_COMPLETED
            task.artifacts.append(artifact(result.text))
            if not isinstance(result.output, str):
                with suppress(Exception):  # Protobuf cannot hold every value, but the text does.
                    data = to_jsonable_python(result.output, inf_nan_mode="null")
                    task.artifacts[0].parts.append(ParseDict({"data": data}, Part()))
        elif result.stop_reason == "cancelled":
            state = TaskState.TASK_STATE_CANCELED
        else:
            why = f"The agent stopped short ({result.stop_reason})."
    task.status.CopyFrom(TaskStatus(state=state, message=_said(task, why) if why else None))
    task.status.timestamp.FromMicroseconds(int(times(run)[1] * 1e6))
    return task


def _said(task: Task, text: str) -> Message:
    return Message(
        message_id=f"{task.id}-status",
        task_id=task.id,
        context_id=task.context_id,
        role=Role.ROLE_AGENT,
        parts=[Part(text=text)],
    )
