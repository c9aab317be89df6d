"""Memory of a RunRegistry after 10,000 runs and after 100,000. It fails if they differ by 10%,
or if the kept turns of one long chat hold several copies of it.

Run: python benchmarks/registry_memory.py [RUNS]
"""

import asyncio
import gc
import sys
import time
import tracemalloc

import psutil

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


async def chat_memory(turns: int) -> bool:
    """What a registry holds for a stored chat of 2 KB a turn, each turn loading it anew."""
    agent, store = Agent(model=ScriptedModel(["a" * 1000])), open_store("memory:")
    runs, ctx = RunRegistry(), RequestContext(owner="ada")
    tracemalloc.start()
    for turn in range(turns):
        chat = Conversation(store, "chat")
        await runs.start(agent, f"{turn:1000}", ctx=ctx, conversation=chat).result()
    del chat
    gc.collect()
    held = tracemalloc.get_traced_memory()[0]
    del runs
    await asyncio.sleep(0)
    gc.collect()
    held -= tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    # Besides the one chat, each run has its request, its events and a tuple of its messages.
    limit = turns * (2_000 + 8_000 + 8 * turns)
    print(f"{turns} turns of a {turns / 500:.1f} MB chat hold {held / 1e6:.1f} MB", end=" ")
    print(f"(limit {limit / 1e6:.1f} MB)")
    return held > limit


async def main(total: int) -> int:
    agent = Agent(tools=[add], model=ScriptedModel([ToolCall("add", {"a": 1, "b": 2}), "3"]))
    readings, done, began = [], 0, time.perf_counter()
    async with RunRegistry() as runs:
        for until in (total // 10, total):
            shares = (range(done + n, until, CLIENTS) for n in range(CLIENTS))
            await asyncio.gather(*(client(runs, agent, share) for share in shares))
            done = until
            gc.collect()
            readings.append((psutil.Process().memory_info().rss, len(gc.get_objects())))
            print(f"after {done:>7,} runs: {readings[-1][0] / 2**20:.1f} MiB resident,", end=" ")
            print(f"{readings[-1][1]:,} objects")
    growth = max(last / first - 1 for first, last in zip(*readings, strict=True))
    print(f"growth: {growth:+.1%} (limit 10%), in {time.perf_counter() - began:.0f} s")
    return int(await chat_memory(min(total // 10, 600)) or growth > 0.10)


if __name__ == "__main__":
    sys.exit(asyncio.run(main(int(sys.argv[1]) if sys.argv[1:] else 100_000)))
