"""A run's state, and the entries from which it is folded. Nothing here waits or does I/O."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol, TypeAlias

from ringfence._messages import Message, ToolCall
from ringfence.agent.problems import Problem

StopReason: TypeAlias = Literal[
    "done", "budget", "max_turns", "timeout", "length", "cancelled", "error"
]
NOT_RUN = "The call was cancelled; it was not run."
UNKNOWN = "The call was cancelled; outcome unknown."
_LEFT_OUT = "The call ran, but its result is left out: the model could not take it."
# A result as short as this is never what made a request too long.
_SHORT = 2000


class Step:
    """One tool call of the open turn.

    Attributes:
        reserved: It has taken its share of the limits.
        repeatable: `None` until it starts; then whether it may run again after a crash.
        sub: The state of the sub-agent that it runs, in a durable run.
    """

    __slots__ = ("asked", "call", "decided", "repeatable", "reserved", "result", "sub")

    def __init__(self, call: ToolCall) -> None:
        self.call = call
        self.asked: ApprovalAsked | None = None
        self.decided: Decided | None = None
        self.reserved = False
        self.repeatable: bool | None = None
        self.sub: State | None = None
        self.result: Message | None = None

    def start(self) -> None:
        """What `CallStarted` does, for a run that keeps no journal."""
        self.repeatable = False

    def outcome(self) -> Message:
        """Its result, or what is true of it if the run stops here."""
        if self.result is not None:
            return self.result
        text = NOT_RUN if self.repeatable is None else UNKNOWN
        return Message("tool", text, tool_call_id=self.call.id, is_error=True)


class State:
    """Where a run stands.

    Attributes:
        earlier: How many messages of `history` came from a conversation.
        steps: The calls of the latest reply, until all have ended.
        reply: The latest reply, until the model has been given something new to answer.
        number: How many replies there have been. Unlike `turns`, a new start does not reset it.
        text: The latest text of the model's that is not blank.
        spent: The budget had no tool call left when the latest reply asked for one.
    """

    __slots__ = (
        *("corrections", "earlier", "ended", "history", "number", "reply", "spent", "steps"),
        *("text", "turns"),
    )

    def __init__(self, earlier: Sequence[Message] = ()) -> None:
        self.history = tuple(earlier)  # Each request to the model holds it as it is.
        self.earlier = len(earlier)
        self.number = 0
        self.clear()

    def clear(self) -> None:
        """Forget all that a new start does not keep, except the history."""
        self.steps: Sequence[Step] = ()
        self.reply: Replied | None = None
        self.ended: Ended | None = None
        self.text = ""
        self.turns = self.corrections = 0
        self.spent = False

    def close_turn(self) -> None:
        """Move each call's outcome into the history."""
        self.history, self.steps = self.messages(), ()

    def messages(self) -> tuple[Message, ...]:
        """The history, which is valid at any moment: every call in it has a result."""
        return self.history + tuple([step.outcome() for step in self.steps])

    def lasting(self) -> tuple[Message, ...]:
        """What a conversation keeps: the history, less what would fail every later run too."""
        if self.ended is None or not self.ended.spoiled:
            return self.messages()
        if not self.turns:
            return self.history[: self.earlier]
        # The model turned down the last turn's results, so a note takes the place of each suspect.
        kept, at = list(self.history), len(self.history) - 1
        any_size = self.ended.problem is not None and self.ended.problem.code == "refused"
        while (message := kept[at]).role == "tool":
            if any_size or message.images or message.files or len(message.content) > _SHORT:
                kept[at] = Message(
                    "tool", _LEFT_OUT, tool_call_id=message.tool_call_id, is_error=message.is_error
                )
            at -= 1
        return tuple(kept)

    def unstarted(self, path: tuple[int, ...] = ()) -> Iterator[tuple[tuple[int, ...], Step]]:
        """The calls that were put to a person and have not begun, sub-agents' included."""
        for index, step in enumerate(self.steps):
            if step.result is None and step.sub is not None:
                yield from step.sub.unstarted((*path, index))
            elif step.result is None and step.asked and step.repeatable is None:
                yield path, step


class Entry(Protocol):
    """One thing that happened in a run."""

    def fold(self, state: State) -> None: ...


@dataclass(slots=True, eq=False)
class Started:
    """The run took a prompt. A hook that tries the whole run again starts it anew."""

    prompt: Message

    def fold(self, state: State) -> None:
        if len(state.history) > state.earlier:
            state.history = state.history[: state.earlier]
            state.clear()
        state.history += (self.prompt,)


@dataclass(slots=True, eq=False)
class Replied:
    """The model took a turn. `spent` says that the budget had no tool call left by then."""

    message: Message
    truncated: bool
    spent: bool

    def fold(self, state: State) -> None:
        message = self.message
        state.history += (message,)
        state.turns += 1
        state.number += 1
        state.spent = self.spent
        if message.content and not message.content.isspace():
            state.text = message.content
        if message.tool_calls:
            state.steps = [Step(call) for call in message.tool_calls]
        else:
            state.reply = self


@dataclass(slots=True, eq=False)
class Corrected:
    """The model was told what is wrong with its typed output."""

    message: Message

    def fold(self, state: State) -> None:
        state.history += (self.message,)
        state.corrections += 1
        state.reply = None


@dataclass(slots=True, eq=False)
class ApprovalAsked:
    """A call waits for a person, who sees `shown`. If they agree, `sent` is what runs."""

    index: int
    shown: ToolCall
    sent: ToolCall

    def fold(self, state: State) -> None:
        state.steps[self.index].asked = self


@dataclass(slots=True, eq=False)
class Decided:
    """A person approved or denied the call with this key, which may be a sub-agent's."""

    key: str
    approve: bool
    reason: str

    def fold(self, state: State) -> None:
        for _, step in state.unstarted():
            if step.asked and step.asked.shown.id == self.key:
                step.decided = self


@dataclass(slots=True, eq=False)
class CallReserved:
    """A call has taken its share of the limits, and waits for its turn."""

    index: int

    def fold(self, state: State) -> None:
        state.steps[self.index].reserved = True


@dataclass(slots=True, eq=False)
class CallStarted:
    """A tool is about to run. A hook may start several for one call, in turn."""

    index: int
    repeatable: bool

    def fold(self, state: State) -> None:
        step = state.steps[self.index]
        step.repeatable = self.repeatable and step.repeatable is not False
        step.sub = None


@dataclass(slots=True, eq=False)
class CallEnded:
    """A call has its result, as the hooks left it."""

    index: int
    result: Message

    def fold(self, state: State) -> None:
        state.steps[self.index].result = self.result
        for step in state.steps:
            if step.result is None:
                return
        state.close_turn()


@dataclass(slots=True, eq=False)
class Ended:
    """The run is over.

    Attributes:
        cut: The text of a reply that broke off.
        spoiled: The last request was turned down for what it held.
    """

    reason: StopReason
    problem: Problem | None = None
    cut: str = ""
    spoiled: bool = False

    def fold(self, state: State) -> None:
        if state.steps:
            state.close_turn()
        if self.cut and state.ended is None:
            state.history += (Message("assistant", self.cut, is_error=True),)
            state.text = self.cut
        state.ended = self
