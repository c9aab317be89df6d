"""langchain's create_agent, with one shared graph."""

import json
from dataclasses import dataclass
from uuid import uuid4

from langchain.agents import create_agent
from langchain.tools import ToolRuntime, tool
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AIMessageChunk
from langchain_core.outputs import ChatGeneration, ChatResult
from workload import TOOLS, reply

IMPORT = "from langchain.agents import create_agent; from langchain.tools import tool; tool(add)"


class Scripted(BaseChatModel):
    @property
    def _llm_type(self):
        return "scripted"

    def bind_tools(self, tools, **_):
        return self

    def _generate(self, *_, **__):
        raise NotImplementedError

    async def _agenerate(self, messages, stop=None, run_manager=None, **_):
        step = await reply([("user" if m.type == "human" else m.type, m.content) for m in messages])
        if isinstance(step, str):
            message = AIMessage(step)
        else:
            calls = [
                {"id": key, "name": name, "args": json.loads(text)} for key, name, text in step
            ]
            message = AIMessage("", tool_calls=calls)
        return ChatResult(generations=[ChatGeneration(message=message)])


@dataclass
class Request:
    document: str


async def read_doc(runtime: ToolRuntime[Request]) -> str:
    """Read the request's document."""
    return runtime.context.document


def build(model, **options):
    tools = [tool(fn) for fn in (read_doc, *TOOLS)]
    return create_agent(model, tools, context_schema=Request, **options)


def scripted():
    agent = build(Scripted())

    async def run(prompt, document):
        state = await agent.ainvoke({"messages": [("user", prompt)]}, context=Request(document))
        return state["messages"][-1].content

    return run


def streamed(url):
    from langchain_openai import ChatOpenAI

    agent = build(ChatOpenAI(model="w", base_url=url, api_key="none"))

    async def run(prompt, document):
        state = {"messages": [("user", prompt)]}
        chunks = agent.astream(state, context=Request(document), stream_mode="messages")
        return "".join([m.content async for m, _ in chunks if isinstance(m, AIMessageChunk)])

    return run


async def durable(path):
    import aiosqlite
    from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

    agent = build(Scripted(), checkpointer=AsyncSqliteSaver(await aiosqlite.connect(path)))

    async def run(prompt, document):
        state, thread = {"messages": [("user", prompt)]}, {"thread_id": uuid4().hex}
        options = {"context": Request(document), "durability": "sync"}
        state = await agent.ainvoke(state, {"configurable": thread}, **options)
        return state["messages"][-1].content

    return run
