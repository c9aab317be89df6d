"""In other frameworks' loops, a tool's write lasts in a request, and not in a ContextVar."""

import asyncio
from contextvars import ContextVar

import pytest

from ringfence import RequestContext, active_document, current_context

plain = ContextVar("plain", default="lost")


async def on_pydantic_ai(first, second):
    from pydantic_ai import Agent
    from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
    from pydantic_ai.models.function import FunctionModel

    async def script(messages, info):
        if len(messages) < 5:
            return ModelResponse([ToolCallPart((first, second)[len(messages) // 2].__name__)])
        return ModelResponse([TextPart("Done.")])

    await Agent(FunctionModel(script), tools=[first, second]).run("Go.")


async def on_openai_agents(first, second):
    from agents import Agent, RunConfig, Runner, function_tool
    from agents.testing import ScriptedModel, assistant_message, function_call

    steps = [[function_call(fn.__name__, {}, call_id=fn.__name__)] for fn in (first, second)]
    model = ScriptedModel([*steps, [assistant_message("Done.")]])
    agent = Agent(name="agent", model=model, tools=[function_tool(first), function_tool(second)])
    await Runner.run(agent, "Go.", run_config=RunConfig(tracing_disabled=True))


async def on_langgraph(first, second):
    from langchain_core.messages import AIMessage
    from langgraph.graph import START, MessagesState, StateGraph
    from langgraph.prebuilt import ToolNode, tools_condition

    async def script(state):
        waiting = (first, second)[len(state["messages"]) // 2 :]
        calls = [{"name": fn.__name__, "args": {}, "id": fn.__name__} for fn in waiting[:1]]
        return {"messages": [AIMessage("", tool_calls=calls)]}

    graph = StateGraph(MessagesState).add_node(script).add_node("tools", ToolNode([first, second]))
    graph.add_edge(START, "script").add_edge("tools", "script")
    graph.add_conditional_edges("script", tools_condition)
    await graph.compile().ainvoke({"messages": [("user", "Go.")]})


@pytest.mark.parametrize("loop", [on_pydantic_ai, on_openai_agents, on_langgraph])
@pytest.mark.parametrize("on_thread", [True, False])
async def test_the_next_tool_sees_its_own_requests_write(loop, on_thread):
    everyone, seen = asyncio.Barrier(5), {}

    def write():
        """Open the owner's document."""
        active_document.set(f"doc-{current_context().owner}")
        plain.set("kept")
        return "Opened."

    async def awrite():
        """Open the owner's document."""
        return write()

    async def read():
        """Read the open document."""
        await everyone.wait()  # Each request has written before any reads.
        seen[current_context().owner] = (active_document.get(), plain.get())
        return "Read."

    async def serve(owner):
        async with RequestContext(owner=owner) as ctx:
            await loop(write if on_thread else awrite, read)
            return ctx.document

    assert await asyncio.gather(*map(serve, "abcde")) == [f"doc-{owner}" for owner in "abcde"]
    assert seen == {owner: (f"doc-{owner}", "lost") for owner in "abcde"}
