"""agno, with one shared agent and no database."""

from dataclasses import dataclass

from agno.agent import Agent
from agno.models.base import Model
from agno.models.response import ModelResponse
from agno.run import RunContext
from workload import TOOLS, reply

IMPORT = "from agno.agent import Agent; from agno.tools import tool; tool(add)"


@dataclass
class Scripted(Model):
    id: str = "scripted"

    async def ainvoke(self, messages, **_):
        step = await reply([(m.role, str(m.content)) for m in messages])
        if isinstance(step, str):
            return ModelResponse(role="assistant", content=step)
        calls = [
            {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
            for call_id, name, arguments in step
        ]
        return ModelResponse(role="assistant", tool_calls=calls)

    invoke = invoke_stream = ainvoke_stream = None  # Abstract, and never called.
    _parse_provider_response = _parse_provider_response_delta = None


async def read_doc(run_context: RunContext) -> str:
    """Read the request's document."""
    return run_context.dependencies["document"]


def scripted():
    agent = Agent(model=Scripted(), tools=[read_doc, *TOOLS], telemetry=False)

    async def run(prompt, document):
        return (await agent.arun(prompt, dependencies={"document": document})).content

    return run


def streamed(url):
    from agno.models.openai import OpenAIChat

    model = OpenAIChat(id="w", base_url=url, api_key="none")
    agent = Agent(model=model, tools=[read_doc, *TOOLS], telemetry=False)

    async def run(prompt, document):
        events = agent.arun(prompt, dependencies={"document": document}, stream=True)
        return "".join([e.content or "" async for e in events if e.event == "RunContent"])

    return run
