"""Between A2A's messages and tasks, and our prompts and runs."""

from __future__ import annotations

import json
import mimetypes
import re
from base64 import b64decode
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from a2a.types import Artifact, ListTasksResponse, Message, Part, Role, Task, TaskState
from a2a.utils.errors import ContentTypeNotSupportedError, InvalidParamsError
from google.protobuf.json_format import MessageToDict, ParseDict
from pydantic_core import to_jsonable_python

from ringfence.agent import RunResult
from ringfence.errors import UsageError
from ringfence.models import File, Image
from ringfence.models.formats.wire import mend

ANSWER = "answer"
BUSY = "Another task is working in this context. Wait for it, or leave out contextId."
# It keeps callers out of the application's other conversations.
PREFIX = "a2a:"
_TEXTUAL = re.compile(r"text/|application/([\w.-]+\+)?(json|xml|yaml)\s*(;|$)", re.IGNORECASE)


def prompt_of(message: Message) -> list[str | Image | File]:
    if message.role != Role.ROLE_USER:
        raise InvalidParamsError("A message to an agent has the role ROLE_USER.")
    try:
        _check(message)
    except Exception:
        raise InvalidParamsError("The message nests too deep or has too large a number.") from None
    return [_read(part) for part in message.parts]


def _read(part: Part) -> str | Image | File:
    kind = part.WhichOneof("content")
    if kind == "text":
        return part.text
    if kind == "data":
        return json.dumps(_whole(MessageToDict(part.data)), ensure_ascii=False)
    with suppress(UnicodeDecodeError, UsageError):
        if kind == "raw":
            if _TEXTUAL.match(part.media_type or mimetypes.guess_type(part.filename)[0] or ""):
                return part.raw.decode("utf-8-sig")
            file = File.load(part.raw, part.filename)
            return file if file.media_type == "application/pdf" else Image.load(part.raw)
    # A URL is never fetched: the caller could aim it at what only this server can reach.
    raise ContentTypeNotSupportedError(
        "Send text, data, or the bytes of a UTF-8 text or JSON file, a PDF, or a PNG, JPEG, GIF or "
        "WebP image."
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


def task_of(id: str, context: str, state: TaskState, since: float) -> Task:
    task = Task(id=id, context_id=context)
    task.status.state = state
    task.status.timestamp.FromMicroseconds(int(since * 1e6))
    return task


def end_state(reason: str | None) -> TaskState:
    states = {"done": TaskState.TASK_STATE_COMPLETED, "cancelled": TaskState.TASK_STATE_CANCELED}
    return states.get(reason or "", TaskState.TASK_STATE_FAILED)


def add_result(task: Task, result: RunResult[Any]) -> None:
    """Give the task its answer, or say why it has none."""
    if (why := result.problem) is None:
        task.artifacts.append(artifact(result.text))
        if not isinstance(result.output, str):
            task.artifacts[0].parts.extend(data_part(result.output))
    elif result.stop_reason != "cancelled":
        say(task, f"The agent stopped short ({result.stop_reason}). {why.message}")


def data_part(value: object) -> list[Part]:
    """One part, or none: protobuf cannot hold every value, so the same must be said as text."""
    with suppress(Exception):
        part = ParseDict({"data": to_jsonable_python(value, inf_nan_mode="null")}, Part())
        _check(Message(parts=[part]))
        return [part]
    return []


def files_of(results: Iterable[RunResult[Any]]) -> Iterator[Artifact]:
    """An artifact for each file or image that a tool returned."""
    given = (m for result in results for m in result.messages if m.role == "tool")
    files = dict.fromkeys(part for m in given for part in m.parts if not isinstance(part, str))
    for number, file in enumerate(files, 1):
        part = Part(filename=mend(file.name) if isinstance(file, File) else "", url=mend(file.url))
        if embedded := re.match(r"data:([^;,]*)[^,]*;base64,", file.url):
            with suppress(ValueError):  # Then it goes as the URL that it is.
                part.raw, part.media_type = b64decode(file.url[embedded.end() :]), embedded[1]
        yield Artifact(artifact_id=f"file-{number}", name=part.filename, parts=[part])


def say(task: Task, text: str, *more: Part, name: str = "status") -> None:
    said = Message(
        message_id=f"{task.id}-{name}",
        task_id=task.id,
        context_id=task.context_id,
        role=Role.ROLE_AGENT,
        parts=[Part(text=mend(text)), *more],
    )
    task.status.message.CopyFrom(said)


def _check(message: Message) -> None:
    """A message goes back in every copy of its task, so one that cannot would break them all."""
    MessageToDict(ListTasksResponse(tasks=[Task(history=[message])]))
