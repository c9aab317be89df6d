"""A worker is stopped before and after each write of one run, which must end as it would have."""

import asyncio
import random
from collections import Counter
from itertools import count

import pytest

from ringfence import Agent, Budget, Message, RequestContext, RequestVar, ToolCall, tool
from ringfence.durable import DurableRuns
from ringfence.errors import StoreError
from ringfence.models import ModelReply, ScriptedModel
from ringfence.store import open_store
from ringfence.store.inner import journals
from ringfence.tools import CallKey
from tests.durable.kit import ada, events, lapse, said, text_of

notes = RequestVar("notes", factory=list, portable=True)
plan = RequestVar("plan", default="", portable=True)


class World:
    """The run, all its effects, and a store that kills its worker at the chosen writes."""

    def __init__(self, seed, idempotent):
        self.seed = seed

        async def effect(name, key):
            assert not self.dead, "A tool started on a dead worker."
            assert f"did {name}" not in self.stored, f"{name} had ended, and ran again."
            assert self.keys.setdefault(name, key) == key
            self.ran[name] += 1
            await self.dawdle()
            return f"did {name}"

        @tool(idempotent=idempotent, max_calls=2, serial=seed % 2 == 0)
        async def look(ctx: RequestContext, key: CallKey, what: str):
            done = await effect(what, key)
            plan.set("set by look")
            notes.get().append(what)
            return done

        @tool(idempotent=idempotent, needs_approval=True)
        async def pay(ctx: RequestContext, key: CallKey, what: str):
            return f"{await effect(what, key)} on {ctx.document}"

        @tool(idempotent=idempotent)
        async def move(ctx: RequestContext, key: CallKey, what: str):
            done, ctx.document = await effect(what, key), what
            return done

        @tool(idempotent=True)
        async def report(ctx: RequestContext):
            left = ctx.remaining.max_tool_calls
            return f"{ctx.owner} {ctx.document} {plan.get()} {sorted(notes.get())} {left}"

        def call(name, what):
            return ToolCall(name, {"what": what})

        clerk = Agent(
            tools=[move, pay],
            model=self.model("clerk", call("move", "sub.md"), call("pay", "fee"), said),
            name="clerk",
        )
        first = [call("look", "a"), call("look", "b"), call("pay", "refund")]
        second = [ToolCall("clerk", {"prompt": "bill"}), call("look", "c")]
        self.agent = Agent(
            tools=[look, pay, move, report, clerk.as_tool()],
            model=self.model("boss", first, second, call("move", "x.md"), ToolCall("report"), said),
        )

    def model(self, name, *steps):
        script, world = ScriptedModel(steps), self

        class Streaming:
            async def respond(self, request):
                turn = f"{name}'s turn {sum(m.role == 'assistant' for m in request.messages)}."
                assert f'"content":"{turn}' not in world.stored, f"{turn} was asked for again."
                message = (await script.respond(request)).message
                for kind, piece in (("text", turn), ("reasoning", "hm"), ("text", message.content)):
                    if request.emit:
                        await request.emit(kind, piece)
                    await world.dawdle()
                reply = Message("assistant", turn + message.content, message.tool_calls)
                return ModelReply(reply, 10, 1)

        return Streaming()

    async def dawdle(self):
        for _ in range(self.random.randrange(6)):
            await asyncio.sleep(0)

    async def mortal_commit(self, *changes):
        if changes[0].lease is None:
            return await self.commit(*changes)
        self.writes += 1
        self.dead |= (self.writes, "before") in self.deaths
        await self.dawdle()
        if not self.dead:
            await self.commit(*changes)
            self.stored += "".join(changes[0].entries)
        self.dead |= (self.writes, "after") in self.deaths
        if self.dead:
            raise StoreError("killed")
        return None

    async def play(self, *deaths):
        self.random, self.deaths, self.writes = random.Random(self.seed), deaths, 0
        self.ran, self.keys, self.stored, self.dead = Counter(), {}, "", False
        self.store = open_store("memory:")
        self.commit = journals(self.store).commit
        journals(self.store).commit = self.mortal_commit
        runs, ctx = DurableRuns(self.store, [self.agent]), ada()
        start = ada(document="start.md", budget=Budget(max_tool_calls=20))
        run = await runs.start(start, self.agent, "go", conversation="chat")
        reader = asyncio.create_task(events(runs, run.id))
        while run.status != "ended":
            self.dead = False
            await lapse(self.store, run.id)
            if run.pending:
                await runs.decide(ctx, run.id, run.pending[0].id, approve=True)
            try:
                run = await DurableRuns(self.store, [self.agent]).resume(ctx, run.id)
            except StoreError:
                run = await runs.get(ctx, run.id)
        await runs.cancel(ctx, run.id)
        runs._books.watchers.tell(("ada", "run", run.id))
        seen = await reader
        assert seen == await events(runs, run.id)
        assert [event.seq for event in seen] == list(range(1, len(seen) + 1))
        assert [event.type for event in seen].count("done") == 1
        replies = (m.content for m in run.result.messages if m.role == "assistant")
        assert text_of(seen) == "".join(replies)
        assert len(set(self.keys.values())) == len(self.keys)
        return run.result


def deaths():
    for write in count(1):
        yield from ((write, "before"), (write, "after"))


@pytest.mark.parametrize("seed", range(2))
async def test_a_run_of_idempotent_tools_ends_as_it_would_have(seed):
    world = World(seed, idempotent=True)
    expected = await world.play()
    assert expected.output.endswith("|did x.md|ada x.md set by look ['a', 'b'] 12")
    assert "did fee on sub.md|look was skipped" in expected.output
    for death in deaths():
        result = await world.play(death, (death[0] + 2 + seed, death[1]))
        assert (result.messages, result.document) == (expected.messages, "x.md"), death
        assert result.usage.tool_calls == expected.usage.tool_calls
        assert result.usage.tokens == expected.usage.tokens
        if world.writes < death[0]:
            break
    assert death[0] > 20


@pytest.mark.parametrize("seed", range(2))
async def test_no_other_tool_runs_twice(seed):
    world, unknown = World(seed, idempotent=False), 0
    for death in deaths():
        result = await world.play(death)
        assert (result.stop_reason, max(world.ran.values())) == ("done", 1), death
        for name in ("a", "b", "refund", "sub.md", "fee", "x.md"):
            assert f"did {name}" in result.output or "outcome unknown" in result.output
        unknown += "outcome unknown" in result.output
        if world.writes < death[0]:
            break
    assert unknown > 5
