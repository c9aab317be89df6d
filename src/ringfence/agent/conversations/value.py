"""What a conversation carries from one run to the next."""

from __future__ import annotations

import json
import logging
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from ringfence._messages import Message, Model
from ringfence._messages.saved import field, saved_format
from ringfence.errors import LimitError, UsageError

log = logging.getLogger("ringfence")
NEWEST_FORMAT = 2
MAX_MESSAGES = 20_000
MAX_JSON_CHARS = 256 << 20
_NAMES = ("document", "model", "caller_document", "caller_model")


@dataclass(frozen=True, slots=True)
class Carried:
    """A conversation's value.

    Attributes:
        caller_document: The document that the last run's caller named, as for `caller_model`.
        had_model: It last ran on a `Model` object, which could not be saved.
    """

    messages: tuple[Message, ...] = ()
    document: str | None = None
    model: Model | str | None = None
    caller_document: str | None = None
    caller_model: Model | str | None = None
    had_model: bool = False

    def continued(self, document: str | None, model: Model | str | None) -> Carried:
        """Where a run starts whose caller has this document and model."""
        if len(self.messages) >= MAX_MESSAGES:
            raise LimitError(f"The conversation has {MAX_MESSAGES:,} messages. Start a new one.")
        value = self
        # A caller who names none has no opinion; one who names another has moved on.
        if document is not None and document != self.caller_document:
            value = replace(value, document=document, caller_document=document)
        if model is not None and (model != self.caller_model or self.model is None):
            value = replace(value, model=model, caller_model=model)
        return value

    def warn_of_lost_model(self) -> None:
        if self.had_model and self.model is None:
            text = (
                "This conversation last ran on a Model object, which is never saved, so the "
                "agent's own model and key will answer. Give the model again, with "
                "RequestContext(model=), or choose it with Agent(model=fn)."
            )
            warnings.warn(text, RuntimeWarning, stacklevel=2)
            if log.hasHandlers():  # Python shows a warning once, and this is about each tenant.
                log.warning(text)

    def header(self) -> dict[str, Any]:
        """All but the messages, as JSON values. The format is the oldest that holds them."""
        names = {name: getattr(self, name) for name in _NAMES}
        header = {name: value if isinstance(value, str) else None for name, value in names.items()}
        lost = self.had_model if self.model is None else not isinstance(self.model, str)
        version = max(map(saved_format, self.messages), default=1)
        return {"version": version, **header, **({"had_model": True} if lost else {})}


def from_header(data: object, messages: Sequence[Message] = ()) -> Carried:
    if not 1 <= (version := field(data, "version", int)) <= NEWEST_FORMAT:
        raise UsageError(
            f"The conversation has format {version}, and this release reads up to format "
            f"{NEWEST_FORMAT}. Upgrade ringfence."
        )
    names = {name: field(data, name, str | None) for name in _NAMES}
    return Carried(tuple(messages), **names, had_model=field(data, "had_model", bool, False))


def check_size(chars: int) -> None:
    if chars > MAX_JSON_CHARS:
        raise LimitError("The conversation would be over 256 MiB as JSON. Start a new one.")


def json_size(text: str) -> int:
    """How long this JSON is once it is all ASCII, as `to_json` writes it."""
    return len(text) if text.isascii() else len(json.dumps(json.loads(text)))
