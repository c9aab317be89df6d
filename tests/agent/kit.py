"""Tools and script steps that the agent's tests share."""

import asyncio

from ringfence import Agent, RequestContext, tool
from ringfence._messages.saved import check_history
from ringfence.models import ScriptedModel


@tool
async def add(a: int, b: int):
    return a + b


@tool
async def where(ctx: RequestContext):
    return ctx.document


@tool
def go_to(ctx: RequestContext, document: str):
    ctx.document = document
    return "moved"


class Hang:
    """A tool or a model step that says when it has started, and then waits for ever."""

    def __init__(self):
        self.started, self.ended = asyncio.Event(), False

        async def hang():
            self.started.set()
            try:
                await asyncio.Future()
            finally:
                self.ended = True

        self.tool, self.step = tool(hang), lambda request: hang()


def scripted(*steps, tools=(add, where, go_to), **options):
    return Agent(tools=tools, model=ScriptedModel(steps), **options)


def last(request):
    """A step that repeats the latest message."""
    return request.messages[-1].content


def results(run):
    """The tool results of a result or a conversation, once its history is shown to be valid."""
    return [m.content for m in check_history(run.messages) if m.role == "tool"]
