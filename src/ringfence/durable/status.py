"""A durable run as its owner sees it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias, cast

from ringfence._messages import Message, ToolCall
from ringfence.agent import RunResult
from ringfence.agent.spec import Spec
from ringfence.agent.transcript import transcript
from ringfence.context import Usage
from ringfence.durable.format import load_usage
from ringfence.durable.story import Story

Status: TypeAlias = Literal["queued", "running", "waiting", "ended"]


@dataclass(frozen=True, slots=True)
class DurableRun:
    """A run as it was when it was read. `DurableRuns` makes these.

    Attributes:
        id: Its name among its owner's runs.
        status: `queued`, `running`, `waiting` for a person, or `ended`.
        pending: The calls that wait for a decision. Pass a call's `id` to `decide`.
        result: How it ended, or `None` until it has.
        agent: The name of its agent.
        conversation: The id of its conversation, if it has one.
        prompt: The text with which it was started.
    """

    id: str
    status: Status
    pending: tuple[ToolCall, ...]
    result: RunResult[Any] | Any
    agent: str
    conversation: str | None
    prompt: str = field(repr=False)
    _messages: tuple[Message, ...] = field(repr=False)
    _usage: Usage = field(repr=False)

    def transcript(self) -> str:
        """The run's own messages and calls so far, for a terminal."""
        result = self.result
        status = result.stop_reason if result else self.status
        return transcript(self._messages, status, self._usage, result.problem if result else None)


def status_of(story: Story, spec: Spec | None) -> DurableRun:
    """With no `spec`, the agent is unknown here, and a typed output stays text."""
    opened, state, data, result = story.opened, story.state, story.data, None
    usage = load_usage(data.get("usage"))
    if (closed := story.closed) is not None:
        ended, text = closed.ended, state.text if closed.text is None else closed.text
        output = None
        if ended.reason == "done":
            output, fault = spec.output.parse(text) if spec and spec.output else (text, None)
            output = text if fault else output  # The type has changed since.
        model = data["model"] or (spec.model if spec else None)
        first = ended.reason, text, tuple(state.history), usage, data["document"], model
        result = RunResult(*first, output, ended.problem)
    done = (step.result for step in state.steps if step.result)
    own = (*state.history[state.earlier :], *done) or (opened.prompt,)
    about = opened.agent, opened.conversation, opened.prompt.content, own, usage
    return DurableRun(story.key.id, cast("Status", story.status), story.pending(), result, *about)
