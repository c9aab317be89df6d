"""Agents and helpers that the tests of durable runs share."""

import asyncio

from ringfence import Agent, RequestContext, ToolCall, tool
from ringfence.durable import DurableRuns
from ringfence.durable.format import KIND
from ringfence.models import ScriptedModel
from ringfence.store.inner import Change, Key, journals
from ringfence.tools import CallKey

REFUND = ToolCall("refund", {"order": "7"})


def ada(**options):
    return RequestContext(owner="ada", **options)


def said(request):
    """A step that repeats the prompts and the tools' results."""
    return "|".join(m.content for m in request.messages if m.role != "assistant")


def agent_of(*steps, **options):
    return Agent(model=ScriptedModel(steps), **options)


def refunder(paid, *steps, needs_approval=True, idempotent=False, **options):
    @tool(needs_approval=needs_approval, idempotent=idempotent)
    async def refund(ctx: RequestContext, key: CallKey, order: str, whole: bool = True):
        paid.append((ctx.owner, order, key))
        return f"paid {order}"

    return agent_of(*(steps or (REFUND, said)), tools=[refund], **options)


class Gate:
    """A tool that says when it has started, and ends when it is let through."""

    def __init__(self, **options):
        self.entered, self.open, self.calls = asyncio.Event(), asyncio.Event(), 0

        async def gate():
            self.calls += 1
            self.entered.set()
            await self.open.wait()
            return "through"

        self.tool = tool(gate, **options)


async def finished(store, agent, prompt="go", ctx=None, **options):
    """Start a run, and drive it here."""
    runs, ctx = DurableRuns(store, [agent], **options), ctx or ada()
    return await runs.resume(ctx, (await runs.start(ctx, agent, prompt)).id)


async def lapse(store, id, owner="ada"):
    """What the end of a lease does, without the wait."""
    await journals(store).commit(Change(key=Key(owner, KIND, id), force=True))


async def events(runs, id, after=0):
    return [event async for event in runs.events(ada(), id, after=after)]


def text_of(events):
    """What a reader shows once it has obeyed each `reset`."""
    shown = ""
    for event in events:
        if event.type == "text":
            shown += event.text
        elif event.type == "reset":
            assert shown.endswith(event.text)
            shown = shown.removesuffix(event.text)
    return shown
