"""pydantic-ai-slim, with one shared agent."""

from pydantic_ai import Agent, RunContext
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.usage import RequestUsage
from workload import TOOLS, reply

IMPORT = "from pydantic_ai import Agent, Tool; Tool(add)"
ROLES = {"user-prompt": "user", "tool-return": "tool"}


async def respond(messages, _):
    parts = [part for message in messages for part in message.parts if part.part_kind in ROLES]
    step = await reply([(ROLES[part.part_kind], str(part.content)) for part in parts])
    if isinstance(step, str):
        parts = [TextPart(step)]
    else:
        parts = [ToolCallPart(name, arguments, call_id) for call_id, name, arguments in step]
    # With no usage, FunctionModel would spend time on an estimate.
    return ModelResponse(parts, usage=RequestUsage(input_tokens=1, output_tokens=1))


async def read_doc(ctx: RunContext[str]) -> str:
    """Read the request's document."""
    return ctx.deps


def build(model, **options):
    return Agent(model, name="w", deps_type=str, tools=[read_doc, *TOOLS], **options)


def scripted():
    agent = build(FunctionModel(respond))

    async def run(prompt, document):
        return (await agent.run(prompt, deps=document)).output

    return run


def streamed(url):
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    agent = build(OpenAIChatModel("w", provider=OpenAIProvider(base_url=url, api_key="none")))

    async def run(prompt, document):
        async with agent.run_stream(prompt, deps=document) as result:
            return "".join([t async for t in result.stream_text(delta=True, debounce_by=None)])

    return run


def durable(path):
    from dbos import DBOS
    from pydantic_ai.durable_exec.dbos import DBOSDurability

    quiet = {"log_level": "ERROR", "run_admin_server": False}
    DBOS(config={"name": "bench", "system_database_url": f"sqlite:///{path}", **quiet})
    agent = build(FunctionModel(respond), capabilities=[DBOSDurability()])

    @DBOS.workflow()
    async def run(prompt, document):
        return (await agent.run(prompt, deps=document)).output

    DBOS.launch()
    return run
