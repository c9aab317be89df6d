"""The client's CPU for W, streamed in the formats other than Chat Completions, beside the peers."""

import asyncio
import os
import sys
from statistics import median
from time import process_time

from figures import duration, emit
from processes import ENVIRONMENT, model_server
from workload import TOOLS, checked

from ringfence import Agent
from ringfence.models import AnthropicModel, OpenAIModel

TARGET, ROUNDS, SECONDS = 0.2, 7, 0.25
document = [""]  # Runs are made one at a time, so that every subject can have the same tools.


async def read_doc() -> str:
    """Read the request's document."""
    return document[0]


def ringfence(wire, url):
    if wire == "responses":
        model = OpenAIModel("w", base_url=url, api_key="none", api=wire)
    else:
        model = AnthropicModel("w", base_url=url.removesuffix("/v1"), api_key="none")
    agent = Agent(tools=[read_doc, *TOOLS], model=model)

    async def run(prompt):
        return "".join([event.text async for event in agent.stream(prompt) if event.type == "text"])

    return run


def pydantic_ai(wire, url):
    from pydantic_ai import Agent
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.models.openai import OpenAIResponsesModel
    from pydantic_ai.providers.anthropic import AnthropicProvider
    from pydantic_ai.providers.openai import OpenAIProvider

    if wire == "messages":
        provider = AnthropicProvider(base_url=url.removesuffix("/v1"), api_key="none")
        model = AnthropicModel("w", provider=provider)
    else:
        model = OpenAIResponsesModel("w", provider=OpenAIProvider(base_url=url, api_key="none"))
    agent = Agent(model, tools=[read_doc, *TOOLS])

    async def run(prompt):
        async with agent.run_stream(prompt) as result:
            return "".join([p async for p in result.stream_text(delta=True, debounce_by=None)])

    return run


def openai_agents(wire, url):
    import agents
    from openai import AsyncOpenAI

    kind = agents.OpenAIResponsesModel
    tools = [agents.function_tool(fn) for fn in (read_doc, *TOOLS)]
    agent = agents.Agent("w", model=kind("w", AsyncOpenAI(base_url=url, api_key="x")), tools=tools)

    async def run(prompt):
        events = agents.Runner.run_streamed(agent, prompt).stream_events()
        raw = [event.data async for event in events if event.type == "raw_response_event"]
        return "".join(data.delta for data in raw if data.type == "response.output_text.delta")

    return run


PEERS = {
    "responses": (pydantic_ai, openai_agents),
    "messages": (pydantic_ai,),
}


async def cpu(run):
    async def with_document(prompt, text):
        document[0] = text
        return await run(prompt)

    began, runs = process_time(), 0
    while process_time() - began < SECONDS:
        await checked(with_document, runs := runs + 1)
    return (process_time() - began) / runs


async def main(url):
    for wire, peers in PEERS.items():
        team = [subject(wire, url) for subject in (ringfence, *peers)]
        rounds = [[await cpu(run) for run in team] for _ in range(ROUNDS)]
        ours, *theirs = map(median, zip(*rounds, strict=True))
        figure = f"{ours / min(theirs):.3f}× ({duration(ours)} against {duration(min(theirs))})"
        goal = f"at most {TARGET}× the fastest peer"
        emit(f"W streamed in the {wire} format", goal, figure, ours <= TARGET * min(theirs))


if __name__ == "__main__":
    os.environ.update(ENVIRONMENT)
    with model_server() as address:
        sys.exit(asyncio.run(main(address)))
