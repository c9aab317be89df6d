"""What every format needs in order to write a request."""

from __future__ import annotations

import base64
import hashlib
import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from pydantic_core import from_json, to_json

from ringfence._messages import File, Image, Message, ModelRequest, ToolCall
from ringfence.errors import UsageError
from ringfence.models.failures import Failure


def dump(value: object) -> bytes:
    """JSON that any server can read: a lone surrogate becomes U+FFFD."""
    try:
        return to_json(value, inf_nan_mode="null", fallback=dict)
    except ValueError:
        try:
            text = mend(json.dumps(value, ensure_ascii=False, default=dict))
            return to_json(from_json(text), inf_nan_mode="null")
        except (TypeError, ValueError, RecursionError) as error:
            raise UsageError(
                f"A request holds a value that is not JSON ({error}). Check extra_body, and any "
                "message that was made by hand."
            ) from error


def load(data: bytes) -> Any:
    """Parse an event, even one that holds half a character."""
    try:
        return from_json(data)
    except ValueError:
        return json.loads(data.decode(errors="replace"))


def mend(text: str) -> str:
    """Join the halves of surrogate pairs, and replace those that stay alone."""
    if text.isascii():
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def overlay(fields: Mapping[str, Any], extra: Mapping[str, Any]) -> dict[str, Any]:
    """A body: the user's `extra` wins over our fields, and `None` leaves one out."""
    return {name: value for name, value in {**fields, **extra}.items() if value is not None}


def nested(fields: Mapping[str, Any], extra: Mapping[str, Any], *names: str) -> dict[str, Any]:
    """As `overlay`, but within these fields key by key, since each holds several settings."""
    body = overlay(fields, extra)
    for name in names:
        if fields.get(name) and isinstance(extra.get(name), Mapping):
            body[name] = overlay(fields[name], extra[name])
    return body


def own(item: Message | ToolCall, key: str) -> Mapping[str, Any]:
    """The fields that this very endpoint sent with a message or a call."""
    fields = item.extra.get(key) if item.extra else None
    return fields if isinstance(fields, Mapping) else {}


def arguments(call: ToolCall) -> Mapping[str, Any]:
    """A past call's arguments. Servers refuse a history in which they are not an object."""
    if not isinstance(call.arguments, str):
        return call.arguments
    with suppress(ValueError):
        if isinstance(parsed := from_json(mend(call.arguments)), dict):
            return parsed
    return {}


def token(text: str | None, longest: int) -> str:
    """A past call's id or name, or a stable stand-in if a vendor would refuse it."""
    text = text or ""
    if len(text) <= longest and re.fullmatch(r"[A-Za-z0-9_-]+", text):
        return text
    return "x" + hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:24]


def count(value: object) -> int:
    """A number of tokens from a server, which must never give a budget anything back."""
    return value if isinstance(value, int) and value > 0 else 0


def parts(
    message: Message, request: ModelRequest, reads: Callable[[Image | File], bool]
) -> list[str | Image | File]:
    """A message's parts, as a model that `reads` only some kinds can take them.

    A text file becomes text. What cannot be read is refused in a new prompt. Further back it
    becomes a note, so that the conversation can go on with this model.
    """
    found: list[str | Image | File] = []
    for part in message.parts:
        if isinstance(part, File) and part.media_type.startswith("image/"):
            part = Image(part.url)
        elif isinstance(part, File) and part.media_type.startswith("text/"):
            part = _as_text(part)
        if not (isinstance(part, str) or reads(part)):
            what = f"a file of type {part.media_type}" if isinstance(part, File) else "a picture"
            what += "" if part.url.startswith("data:") else " given by its address"
            if message is request.messages[-1] and message.role == "user":
                fix = "Send it in another form, such as text, or use another model."
                raise Failure(f"cannot read {what}", fix, code="refused")
            part = f"[Left out, since this model cannot read it: {what}.]"
        found.append(part)
    return found


def _as_text(file: File) -> str:
    try:
        text = base64.b64decode(payload(file)).decode(errors="replace")
    except ValueError:
        raise UsageError(f"The data of {file!r} is not base64. Use File.load().") from None
    return f"<file name={json.dumps(file.name, ensure_ascii=False)}>\n{text}\n</file>"


def payload(part: Image | File) -> str:
    """The base64 of an embedded picture or file."""
    return part.url.partition(",")[2]


def is_pdf(part: Image | File) -> bool:
    return isinstance(part, File) and part.media_type == "application/pdf"


def file_name(file: File) -> str:
    """OpenAI goes by a name's ending, and refuses a file that has none."""
    name = file.name or "file"
    return f"{name}.pdf" if is_pdf(file) and not name.lower().endswith(".pdf") else name
