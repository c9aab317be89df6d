"""Memory of a RunRegistry after 10,000 runs and after 100,000. It fails if they differ by 10%.

Run: python benchmarks/registry_memory.py [RUNS]
"""

import asyncio
import gc
import sys
import time

import psutil

from ringfence import Agent, RequestContext, RunRegistry, ToolCall
from ringfence.models import ScriptedModel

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
    return int(growth > 0.10)


if __name__ == "__main__":
    sys.exit(asyncio.run(main(int(sys.argv[1]) if sys.argv[1:] else 100_000)))
