"""strands-agents. Its agent holds the conversation, so each run makes one from shared parts."""

from strands import Agent, ToolContext, tool
from strands.models.model import Model
from workload import TOOLS, reply

IMPORT = "from strands import Agent, tool; tool(add)"


class Scripted(Model):
    def get_config(self):
        return {}

    async def stream(self, messages, *_, **__):
        step = await reply(
            [
                ("tool", block["toolResult"]["content"][0]["text"])
                if "toolResult" in block
                else (message["role"], block.get("text"))
                for message in messages
                for block in message["content"]
            ]
        )
        yield {"messageStart": {"role": "assistant"}}
        if isinstance(step, str):
            yield {"contentBlockDelta": {"delta": {"text": step}}}
            yield {"contentBlockStop": {}}
            yield {"messageStop": {"stopReason": "end_turn"}}
            return
        for call_id, name, arguments in step:
            use = {"toolUseId": call_id, "name": name}
            yield {"contentBlockStart": {"start": {"toolUse": use}}}
            yield {"contentBlockDelta": {"delta": {"toolUse": {"input": arguments}}}}
            yield {"contentBlockStop": {}}
        yield {"messageStop": {"stopReason": "tool_use"}}

    update_config = structured_output = None  # Abstract, and never called.


@tool(context=True)
async def read_doc(tool_context: ToolContext) -> str:
    """Read the request's document."""
    return tool_context.invocation_state["document"]


def maker(model):
    tools = [read_doc, *map(tool, TOOLS)]
    return lambda: Agent(model=model, tools=tools, callback_handler=None)


def scripted():
    make = maker(Scripted())

    async def run(prompt, document):
        result = await make().invoke_async(prompt, invocation_state={"document": document})
        return str(result).strip()

    return run


def streamed(url):
    from openai import AsyncOpenAI
    from strands.models.openai import OpenAIModel

    # Without a client of ours, it would make one for each turn.
    make = maker(OpenAIModel(client=AsyncOpenAI(base_url=url, api_key="none"), model_id="w"))

    async def run(prompt, document):
        events = make().stream_async(prompt, invocation_state={"document": document})
        return "".join([event["data"] async for event in events if "data" in event])

    return run
