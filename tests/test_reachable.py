"""Change all that one run hands to a hook, a tool or its caller. The next owner sees none of it."""

import dataclasses
from collections.abc import Mapping, MutableMapping
from contextlib import suppress

import pytest
from pydantic import BaseModel

from ringfence import Agent, Conversation, Hook, Message, RequestContext, RequestVar, ToolCall, tool
from ringfence.models import ModelReply, ModelSettings, ScriptedModel
from tests.models.server import FakeServer, Turn

MARK = "ada-was-here"


class Filter(BaseModel):
    tags: list[str] = ["default"]


class Answer(BaseModel):
    tags: list[str]


prefs = RequestVar("prefs", default=Filter())


def vandalize(value, seen):
    """Write into every container behind a public name, and assign to every field that allows it."""
    if isinstance(value, str | bytes | int | float | type | None) or id(value) in seen:
        return
    seen[id(value)] = value
    if isinstance(value, Mapping):
        inside = list(value.values())
    elif isinstance(value, list | tuple | set | frozenset):
        inside = list(value)
    elif isinstance(value, BaseModel) or type(value).__module__.startswith("ringfence"):
        inside = []
        for name in (name for name in dir(value) if not name.startswith(("_", "model_"))):
            with suppress(Exception):
                inside.append(getattr(value, name))
        for field in dataclasses.fields(value) if dataclasses.is_dataclass(value) else ():
            with suppress(AttributeError):
                setattr(value, field.name, MARK)
    else:
        return
    for each in inside:
        vandalize(each, seen)
    if isinstance(value, MutableMapping):
        with suppress(TypeError):
            value["x-mark"] = MARK
    elif isinstance(value, list):
        value.append(MARK)
    elif isinstance(value, set):
        value.add(MARK)


def as_ada(ctx, *values):
    if ctx.owner == "ada":
        vandalize(values, {})
    return True


class Vandal(Hook):
    async def on_run(self, ctx, agent, prompt, proceed):
        as_ada(ctx, ctx, agent, prompt)
        return await proceed(prompt)

    async def on_model(self, ctx, request, proceed):
        reply = await proceed(request)
        as_ada(ctx, request, reply)
        return reply

    async def on_tool(self, ctx, call, proceed):
        result = await proceed(call)
        as_ada(ctx, call, result)
        return result


@tool(needs_approval=True)
async def find(ctx: RequestContext, words: list[str], only: Filter = Filter()):  # noqa: B008
    found = f"{words} {only} {prefs.get()}"
    as_ada(ctx, words, only, prefs.get())
    return found


CALL = ToolCall("find", {"words": ["a"]}, "1", {"vendor": {"n": [1]}})
EXAMPLES = [
    Message("user", "example"),
    Message("assistant", "", (ToolCall("find", {"words": ["b"]}, "0"),), extra={"vendor": [1]}),
    Message("tool", "found", tool_call_id="0"),
]


def settings(who):
    return ModelSettings(extra_body={who: {"n": [1]}}, extra_headers={f"x-{who}": "1"})


async def bo_ada_bo(model):
    agent = Agent(
        "Find things.",
        tools=[find],
        model=model,
        output=Answer,
        settings=settings("agent"),
        tool_filter=as_ada,
        approve=as_ada,
        hooks=[Vandal()],
    )
    told = []
    for owner in ("bo", "ada", "bo"):
        with RequestContext(owner=owner) as ctx:
            chat = Conversation(messages=EXAMPLES)
            events = [event async for event in agent.stream("go", conversation=chat)]
            as_ada(ctx, events, chat)
            told.append(repr([events, [(m, m.extra, m.tool_calls) for m in chat.messages]]))
    assert (MARK in told[1], told[2]) == (True, told[0])


@pytest.mark.parametrize("wire", ["openai", "responses", "anthropic", "ollama"])
async def test_the_next_owners_run_and_http_requests_are_untouched(wire):
    turns = Turn(calls=[("find", {"words": ["a"]})]), Turn('{"tags": []}')
    with FakeServer(*turns * 3) as server:
        await bo_ada_bo(server.model(wire, settings=settings("model")))
    sent = [(r.headers, r.body) for r in server.requests if r.path == server.requests[-1].path]
    assert (len(sent), sent[4:]) == (6, sent[:2])


async def test_a_reply_that_a_model_gives_to_every_run_is_untouched():
    first = ModelReply(Message("assistant", "", (CALL,), extra={"vendor": [1]}))
    last = Message("assistant", '{"tags": []}', extra={"vendor": [2]})
    await bo_ada_bo(ScriptedModel([first, last]))
    assert (CALL.arguments, last.extra) == ({"words": ["a"]}, {"vendor": [2]})
