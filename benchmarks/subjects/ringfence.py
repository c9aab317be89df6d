"""ringfence, through its public API. Like the peers, it gets a model that wraps `reply`."""

import asyncio

from workload import TOOLS, reply, search

from ringfence import Agent, Budget, Message, RequestContext, ToolCall, tool
from ringfence.models import ModelReply, OpenAIModel

IMPORT = "from ringfence import Agent, RequestContext, tool; tool(add)"


class Scripted:
    async def respond(self, request):
        step = await reply([(m.role, m.content) for m in request.messages])
        if isinstance(step, str):
            return ModelReply(Message("assistant", step), 1, 1)
        calls = tuple(ToolCall(name, arguments, call_id) for call_id, name, arguments in step)
        return ModelReply(Message("assistant", "", calls), 1, 1)


async def read_doc(ctx: RequestContext) -> str:
    """Read the request's document."""
    return ctx.document


def scripted(tools=(read_doc, *TOOLS), budget=None):
    agent = Agent(tools=tools, model=Scripted())

    async def run(prompt, document):
        with RequestContext(document=document, budget=budget):
            return (await agent.run(prompt)).output

    return run


def streamed(url):
    agent = Agent(tools=[read_doc, *TOOLS], model=OpenAIModel("w", base_url=url, api_key="none"))

    async def run(prompt, document):
        with RequestContext(document=document):
            return "".join([e.text async for e in agent.stream(prompt) if e.type == "text"])

    return run


def suspending():
    async def read_doc(ctx: RequestContext) -> str:
        await asyncio.sleep(0)
        return ctx.document

    async def add(a: int, b: int) -> int:
        await asyncio.sleep(0)
        return a + b

    budget = Budget(max_turns=10, max_tool_calls=20, max_tokens=10_000, timeout=60)
    return scripted([read_doc, add, *TOOLS[1:]], budget)


def sync_tools():
    def read_doc(ctx: RequestContext) -> str:
        return ctx.document

    def add(a: int, b: int) -> int:
        return a + b

    return scripted([read_doc, add, *TOOLS[1:]])


def fifty_tools():
    return scripted([read_doc, *TOOLS, *(tool(search, name=f"search_{n}") for n in range(45))])


async def durable(path):
    from ringfence.durable import DurableRuns
    from ringfence.store import open_store

    agent = Agent(tools=[read_doc, *TOOLS], model=Scripted())
    runs = await DurableRuns(open_store(f"sqlite:///{path}"), [agent]).__aenter__()

    async def run(prompt, document):
        with RequestContext(owner="ada", document=document) as ctx:
            started = await runs.start(ctx, agent, prompt)
            return (await runs.wait(ctx, started.id)).result.output

    return run
