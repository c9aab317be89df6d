"""Memory of a RunRegistry after 10,000 runs and after 100,000. It fails if they differ by 10%,
or if the kept turns of one long chat hold several copies of it.

Run: python benchmarks/registry_memory.py [RUNS]
"""

import asyncio
import gc
import sys

import psutil
from figures import emit

from ringfence import Agent, Conversation, RequestContext, RunRegistry, ToolCall
from ringfence.models import ScriptedModel
from ringfence.store import open_store

CLIENTS = 50


async def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


async def client(runs: RunRegistry, agent: Agent, numbers: range) -> None:
    """One request and one owner for each run. A tenth are cancelled, and a tenth abandoned."""
    for number in numbers:
        with RequestContext(owner=f"user-{number}") as ctx:
            run = runs.start(agent, f"Question {number}")
            async for _ in runs.events(ctx, run.id):
                if number % 10 == 0:
                    runs.cancel(ctx, run.id)
                elif number % 10 == 1:
                    break


async def chat_memory(turns: int) -> None:
    """What a registry holds for a stored chat of 2 KB a turn, each turn loading it anew."""
    agent, store = Agent(model=ScriptedModel(["a" * 1000])), open_store("memory:")
    runs, ctx = RunRegistry(), RequestContext(owner="ada")
    before = psutil.Process().memory_info().rss
    for turn in range(turns):
        chat = Conversation(store, "chat")
        await runs.start(agent, f"{turn:1000}", ctx=ctx, conversation=chat).result()
    gc.collect()
    held = psutil.Process().memory_info().rss - before
    # Besides the one chat, each run has its request, its events and a tuple of its messages.
    limit = turns * (2_000 + 8_000 + 8 * turns)
    figure = f"{held / 1e6:.1f} MB"
    measure = f"A registry after {turns} turns of a {turns / 500:.1f} MB chat"
    emit(measure, f"grows by at most {limit / 1e6:.0f} MB", figure, held <= limit)


async def main(total: int) -> None:
    agent = Agent(tools=[add], model=ScriptedModel([ToolCall("add", {"a": 1, "b": 2}), "3"]))
    readings, done = [], 0
    async with RunRegistry() as runs:
        for until in (total // 10, total):
            shares = (range(done + n, until, CLIENTS) for n in range(CLIENTS))
            await asyncio.gather(*(client(runs, agent, share) for share in shares))
            done = until
            gc.collect()
            readings.append((psutil.Process().memory_info().rss, len(gc.get_objects())))
    growth = max(last / first - 1 for first, last in zip(*readings, strict=True))
    measure = f"A registry from {total // 10:,} runs to {total:,}: memory and objects"
    emit(measure, "grows by at most 10%", f"{growth:+.1%}", growth <= 0.10)
    await chat_memory(min(total // 10, 600))


if __name__ == "__main__":
    sys.exit(asyncio.run(main(int(sys.argv[1]) if sys.argv[1:] else 100_000)))
