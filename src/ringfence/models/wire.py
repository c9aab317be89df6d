"""What both wire formats need in order to write a request and to read a reply."""

from __future__ import annotations

import hashlib
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, TypeVar

from pydantic_core import from_json, to_json

from ringfence._messages import Kind, Message, ModelReply, ToolCall
from ringfence.errors import UsageError
from ringfence.models.failures import Failure

T = TypeVar("T")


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


def cached(item: T, key: str, encode: Callable[[T], bytes]) -> bytes:
    """A message's or a tool's bytes. Threads that race here store equal values."""
    return encode(item)


def assemble(fields: dict[str, Any], extra: Mapping[str, Any], **lists: list[bytes]) -> bytes:
    """A request body from small fields and lists that are already encoded.

    The user's `extra` wins over both, and `None` leaves a field out.
    """
    parts = [dump({k: v for k, v in {**fields, **extra}.items() if v is not None})[:-1]]
    for name, items in lists.items():
        if items and name not in extra:
            parts += (b',"', name.encode(), b'":[', b",".join(items), b"]")
    parts.append(b"}")
    return b"".join(parts)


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


def schema(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """A tool's schema, with the two keys that the vendors insist on."""
    return {"type": "object", "properties": {}, **parameters}


def token(text: str | None, longest: int) -> str:
    """A past call's id or name, or a stable stand-in if a vendor would refuse it."""
    text = text or ""
    if len(text) <= longest and re.fullmatch(r"[A-Za-z0-9_-]+", text):
        return text
    return "x" + hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:24]


def count(value: object) -> int:
    """A number of tokens from a server, which must never give a budget anything back."""
    return value if isinstance(value, int) and value > 0 else 0


class Reader(ABC):
    """Builds one reply from one attempt's events.

    Attributes:
        pieces: Text and reasoning that has not been shown yet.
        stop: The finish reason, once there is one. Without it the reply is not whole.
        done: The server has said that nothing follows.
    """

    def __init__(self, key: str) -> None:
        self.key = key
        self.pieces: list[tuple[Kind, str]] = []
        self.stop: str | None = None
        self.done = False
        self._half = ""

    @abstractmethod
    def feed(self, data: bytes) -> None:
        """Take one event."""

    @abstractmethod
    def reply(self) -> ModelReply:
        """The whole reply."""

    def show(self, kind: Kind, text: str) -> None:
        """Queue a piece for the watcher, holding back the first half of a surrogate pair."""
        if self._half or not text.isascii():
            text, self._half = self._half + text, ""
            if "\ud800" <= text[-1] <= "\udbff":
                text, self._half = text[:-1], text[-1]
            text = mend(text)
        if text:
            self.pieces.append((kind, text))

    def call(self, name: str, text: str, id: str, extra: dict[str, Any], cut: bool) -> ToolCall:
        """A call as the loop wants it. One that was cut before its arguments must not parse."""
        text = text if text.strip() else "{" if cut else "{}"
        return ToolCall(mend(name), mend(text), mend(id), {self.key: extra} if extra else None)

    @staticmethod
    def refusal(said: object) -> Failure:
        """The failure for a reply that the provider withheld."""
        return Failure("refused to answer", "Change the request, or use another model.", said=said)
