"""openai-agents, with one shared agent and tracing off."""

from agents import (
    Agent,
    Model,
    ModelResponse,
    OpenAIChatCompletionsModel,
    RunConfig,
    RunContextWrapper,
    Runner,
    Usage,
    function_tool,
    set_tracing_disabled,
)
from agents.testing import assistant_message, function_call
from openai import AsyncOpenAI
from workload import TOOLS, reply

IMPORT = "from agents import Agent, Runner, function_tool; function_tool(add)"
CONFIG = RunConfig(tracing_disabled=True)
set_tracing_disabled(True)


class Scripted(Model):
    async def get_response(self, system_instructions, input, *_, **__):
        step = await reply(
            [
                ("tool", item["output"])
                if "output" in item
                else (item.get("role"), item.get("content"))
                for item in input
            ]
        )
        if isinstance(step, str):
            output = [assistant_message(step)]
        else:
            output = [function_call(name, text, call_id=call_id) for call_id, name, text in step]
        return ModelResponse(output=output, usage=Usage(), response_id=None)

    stream_response = None  # Abstract, and never called.


async def read_doc(ctx: RunContextWrapper[str]) -> str:
    """Read the request's document."""
    return ctx.context


def build(model):
    return Agent(name="w", model=model, tools=[function_tool(fn) for fn in (read_doc, *TOOLS)])


def scripted():
    agent = build(Scripted())

    async def run(prompt, document):
        return (await Runner.run(agent, prompt, context=document, run_config=CONFIG)).final_output

    return run


def streamed(url):
    agent = build(OpenAIChatCompletionsModel("w", AsyncOpenAI(base_url=url, api_key="none")))

    async def run(prompt, document):
        result = Runner.run_streamed(agent, prompt, context=document, run_config=CONFIG)
        raw = [e.data async for e in result.stream_events() if e.type == "raw_response_event"]
        return "".join(data.delta for data in raw if data.type == "response.output_text.delta")

    return run
