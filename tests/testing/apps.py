"""Small applications for the leak finder: each with a fault, and as it should be written."""

import asyncio

from ringfence import Agent, RunRegistry, active_document, cached_prompt
from ringfence.a2a import A2aLocalFacade
from ringfence.assign import Assigner
from ringfence.models import ScriptedModel

_active_document_id = _prompt = _prompt_key = None
_results = []


async def faulty_active_document(ctx):
    global _active_document_id
    _active_document_id = ctx.document
    await asyncio.sleep(0)
    return f"Edited {_active_document_id}"


async def ringfence_active_document(ctx):
    await asyncio.sleep(0)
    return f"Edited {active_document.get()}"


def faulty_prompt_cache(ctx):
    global _prompt, _prompt_key
    if _prompt_key != "en":
        _prompt_key = "en"
        _prompt = f"You are {ctx.model}. Answer in en."
    return _prompt


@cached_prompt
def base_prompt(model, language):
    return f"You are {model}. Answer in {language}."


def ringfence_prompt_cache(ctx):
    return base_prompt(ctx.model, "en")


AGENT = Agent(model=ScriptedModel(["done"]))


class Runner:
    runs = {}  # noqa: RUF012


async def faulty_run_table(ctx):
    Runner.runs[ctx.id] = await AGENT.run(f"Read {ctx.document}")
    return Runner.runs[ctx.id]


# It keeps its runs for a while on purpose, within a bound, and shows each only to its owner.
REGISTRY = RunRegistry(max_runs=100)


async def ringfence_run_table(ctx):
    return await REGISTRY.start(AGENT, f"Read {ctx.document}", ctx=ctx).result()


_handlers = {}


def faulty_handler_map(ctx):
    for _ in range(50):
        _handlers.clear()
        for method in ("list", "write", "read"):
            _handlers.setdefault(method, lambda ctx: ctx.document)
        reply = _handlers["read"](ctx)
    return reply


FACADE = A2aLocalFacade()


def ringfence_handler_map(ctx):
    for _ in range(50):
        FACADE.register_service("documents", {"read": lambda ctx, params: ctx.document})
        reply = FACADE.dispatch(ctx, {"jsonrpc": "2.0", "id": 1, "method": "read"})["result"]
    return reply


async def faulty_result_list(ctx):
    if len(_results) < 1:
        await asyncio.sleep(0)
        _results.append(f"issue:7:{ctx.owner}")
    return _results


ASSIGNER = Assigner(lambda ctx, target, agent: asyncio.sleep(0), max_calls=1)


async def ringfence_result_list(ctx):
    await ASSIGNER.assign(ctx, issue_number=7, agent=ctx.owner)
    return ASSIGNER.ledger(ctx).assigned
