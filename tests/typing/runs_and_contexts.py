"""What type checkers infer for runs and contexts. An `ignore` marks a refusal."""

# pyright: reportUnnecessaryTypeIgnoreComment=true

from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from dataclasses import replace
from typing import Any, Literal, assert_type

from pydantic import BaseModel

from ringfence import (
    Agent,
    Budget,
    Event,
    Hook,
    Message,
    RequestContext,
    RequestVar,
    RunRegistry,
    RunResult,
    ToolCall,
    Usage,
    carry,
    current_context,
    fan_out,
    isolated,
)
from ringfence.errors import ModelError
from ringfence.models import ModelReply, ModelRequest, ScriptedModel
from ringfence.testing import Cassette, override_model


class Report(BaseModel):
    title: str


class Question(BaseModel):
    text: str


async def outputs() -> None:
    assert_type((await Agent().run("")).output, str)
    assert_type((await Agent(output=Report).run("")).output, Report)
    assert_type(Agent(output=list[int]).run_sync("").output, list[int])
    assert_type(Agent(output=Report | Question).run_sync("").output, Report | Question)
    assert_type(Agent(output=Report | None).run_sync("").output, Report | None)
    assert_type(Agent(output=Literal["yes", "no"]).run_sync("").output, Literal["yes", "no"])
    assert_type(Agent(output=Report).replace(max_turns=2).run_sync("").output, Report)
    Agent(max_turn=2)  # type: ignore[call-overload]
    Agent().run_sync(7)  # type: ignore[arg-type]


def show(event: Event[Report]) -> None: ...


async def events() -> None:
    async for event in Agent(output=Report).stream(""):
        show(event)
        if event.type == "tool_call":
            assert_type(event.call.name, str)
        elif event.type == "done":
            assert_type(event.result.output, Report)
        elif event.type == "text":
            print(event.call.name)  # type: ignore[union-attr]
        if event.result:
            assert_type(event.result.output, Report)


@isolated
async def own_loop(ctx: RequestContext, prompt: str) -> AsyncIterator[str]:
    yield prompt


async def registry(runs: RunRegistry, ctx: RequestContext) -> None:
    assert_type((await runs.start(Agent(output=Report), "").result()).output, Report)
    async for event in runs.events(ctx, runs.start(own_loop, "Hi", id="7").id):
        assert_type(event.text, str)


@isolated
def numbers(last: int) -> Iterator[int]:
    yield last


def contexts(required: bool) -> None:
    assert_type(current_context(), RequestContext)
    assert_type(current_context(required=False), RequestContext | None)
    assert_type(current_context(required=required), RequestContext | None)
    assert_type(current_context().remaining, Budget)
    assert_type(RequestVar[int]("n", default=0).get(), int)
    assert_type(carry(len)(""), int)
    assert_type(numbers(3), Iterator[int])
    numbers("3")  # type: ignore[arg-type]


async def summarise(ctx: RequestContext, ticket: int) -> Report:
    return Report(title=str(ticket))


def count(ctx: RequestContext, word: str) -> int:
    return len(word)


async def batches(words: list[str]) -> None:
    async with fan_out(summarise, [1, 2], budget=Budget(max_turns=5)) as batch:
        async for done in batch:
            assert_type(done.item, int)
            assert_type(done.value, Report | None)
    with fan_out(count, words) as counts:
        ended = list(counts)
    assert_type(ended[0].value, int | None)
    assert_type(sum((each.usage for each in ended), Usage()), Usage)


class Guard(Hook):
    async def on_run(
        self,
        ctx: RequestContext,
        agent: Agent[Any],
        prompt: Message,
        proceed: Callable[[Message], Awaitable[RunResult[Any]]],
    ) -> RunResult[Any]:
        return await proceed(replace(prompt, content=prompt.content.strip()))

    async def on_model(
        self,
        ctx: RequestContext,
        request: ModelRequest,
        proceed: Callable[[ModelRequest], Awaitable[ModelReply]],
    ) -> ModelReply:
        return await proceed(replace(request, tools=request.tools[:1]))

    async def on_tool(
        self, ctx: RequestContext, call: ToolCall, proceed: Callable[[ToolCall], Awaitable[Message]]
    ) -> Message:
        return await proceed(call)


def hooks() -> None:
    Agent(hooks=[Guard()])
    Agent(hooks=[Guard])  # type: ignore[list-item]


def in_tests() -> None:
    script = ScriptedModel([ToolCall("find"), ModelError("429"), Report(title="")], strict=True)
    with override_model(script) as seen, override_model(["Hi", ToolCall("find")], agent="triage"):
        assert_type(seen.requests, list[ModelRequest])
    Agent(model=Cassette("triage.json", script))
