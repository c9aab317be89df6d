"""A durable run's journal as it is stored: each entry is a JSON list that begins with its name.

The loop's entries go on with a path: the indexes of the calls that lead to their sub-agent.
"""

from __future__ import annotations

import json
from dataclasses import astuple, dataclass
from typing import Any, TypeAlias, cast

from ringfence._messages import Kind, Message
from ringfence._messages.saved import dump_message, load_message
from ringfence.agent.problems import Problem
from ringfence.agent.state import (
    ApprovalAsked,
    CallEnded,
    CallReserved,
    CallStarted,
    Corrected,
    Decided,
    Ended,
    Entry,
    Replied,
    Started,
    StopReason,
)
from ringfence.context import Usage
from ringfence.errors import StoreError

VERSION = 1
KIND = "run"
Path: TypeAlias = tuple[int, ...]


class Unreadable(StoreError):
    """One run's journal is damaged, or is from a newer release. The store itself is well."""


@dataclass(frozen=True, slots=True)
class Opened:
    """The first entry. `salt` begins each `CallKey`, since an id may be used again after `keep`."""

    agent: str
    salt: str
    keep: float
    conversation: str | None
    prompt: Message


@dataclass(frozen=True, slots=True)
class Reserved:
    """The run has its conversation, which then held this many messages."""

    earlier: int


@dataclass(frozen=True, slots=True)
class Mark:
    """A worker began an `attempt`, `paused` in good order, or `withdrew` the text so far."""

    name: str


@dataclass(frozen=True, slots=True)
class Shown:
    """Some pieces of the reply under way."""

    kind: Kind
    text: str


@dataclass(frozen=True, slots=True)
class Closed:
    """The last entry: the end as the hooks left it. `text` is `None` if they kept the model's."""

    ended: Ended
    text: str | None


@dataclass(frozen=True, slots=True)
class Note:
    """What a protocol that serves the run keeps with it. The loop never reads it."""

    data: dict[str, Any]


Stored: TypeAlias = Entry | Opened | Reserved | Mark | Shown | Closed | Note
ATTEMPT, PAUSED, WITHDREW = Mark("attempt"), Mark("paused"), Mark("withdrew")


def lane(agent: str | None) -> str:
    """Which workers may take a run up. Any that reads this format may delete one that ended."""
    return f"{VERSION}" if agent is None else f"{VERSION}:{agent}"


def dump(entry: Stored, path: Path = (), prompt: Message | None = None) -> str:
    """The entry as text. A `Started` leaves out a prompt that is the run's own."""
    fields: tuple[object, ...]
    match entry:
        case CallStarted(index, repeatable):
            fields = "call", path, index, repeatable
        case CallEnded(index, result):
            fields = "result", path, index, dump_message(result)
        case Replied(message, truncated, spent):
            fields = "reply", path, dump_message(message), truncated, spent
        case Started(given):
            fields = "start", path, None if given is prompt else dump_message(given)
        case Mark(name):
            fields = (name,)
        case Shown(kind, text):
            fields = "shown", kind, text
        case Opened(agent, salt, keep, conversation, first):
            fields = "open", VERSION, agent, salt, keep, conversation, dump_message(first)
        case Closed(Ended(reason, problem, cut, spoiled), text):
            fields = "end", reason, problem and astuple(problem), cut, spoiled, text
        case CallReserved(index):
            fields = "slot", path, index
        case Corrected(message):
            fields = "correction", path, dump_message(message)
        case ApprovalAsked(index, shown, sent):
            fields = "asked", path, index, dump_message(Message("assistant", "", (shown, sent)))
        case Decided(key, approve, reason):
            fields = "decided", key, approve, reason
        case Reserved(earlier):
            fields = "reserved", earlier
        case Note(data):
            fields = "note", data
    return json.dumps(fields, ensure_ascii=False, separators=(",", ":"), default=str)


def load(text: str, prompt: Message | None) -> tuple[Stored, Path]:
    match json.loads(text):
        case ["call", path, index, repeatable]:
            return CallStarted(index, repeatable), tuple(path)
        case ["result", path, index, result]:
            return CallEnded(index, load_message(result)), tuple(path)
        case ["reply", path, message, truncated, spent]:
            return Replied(load_message(message), truncated, spent), tuple(path)
        case ["start", path, given] if prompt is not None:
            return Started(prompt if given is None else load_message(given)), tuple(path)
        case ["attempt" | "paused" | "withdrew" as name]:
            return Mark(name), ()
        case ["shown", "text" | "reasoning" as kind, str(piece)]:
            return Shown(kind, piece), ()
        case ["open", 1, agent, salt, keep, conversation, first]:
            return Opened(agent, salt, keep, conversation, load_message(first)), ()
        case ["open", int(version), *_] if version > VERSION:
            raise Unreadable(
                f"The run has format {version}, and this release reads format {VERSION}. "
                "Upgrade ringfence."
            )
        case ["end", str(reason), problem, str(cut), spoiled, str() | None as final]:
            ended = Ended(cast("StopReason", reason), problem and Problem(*problem), cut, spoiled)
            return Closed(ended, final), ()
        case ["slot", path, index]:
            return CallReserved(index), tuple(path)
        case ["correction", path, message]:
            return Corrected(load_message(message)), tuple(path)
        case ["asked", path, index, calls]:
            return ApprovalAsked(index, *load_message(calls).tool_calls), tuple(path)
        case ["decided", key, approve, reason]:
            return Decided(key, approve, reason), ()
        case ["reserved", int(earlier)]:
            return Reserved(earlier), ()
        case ["note", dict(data)]:
            return Note(data), ()
    raise ValueError("an entry of an unknown shape")


def dump_usage(usage: Usage) -> list[Any]:
    counts = usage.turns, usage.tool_calls, usage.input_tokens, usage.output_tokens
    return [*counts, usage.cached_tokens, usage.cost]


def load_usage(saved: list[Any] | None) -> Usage:
    return Usage(*saved[:5], cost=saved[5]) if saved else Usage()
