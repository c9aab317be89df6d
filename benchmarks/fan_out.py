"""Runs through `fan_out`, against the same runs under a bare semaphore.

    python benchmarks/fan_out.py [ITEMS]

Each figure comes from a process of its own.
"""

import asyncio
import subprocess
import sys
import time

import psutil
from figures import emit

from ringfence import Agent, RequestContext, ToolCall, Usage, fan_out
from ringfence.models import ScriptedModel

CONCURRENCY = 100


async def look_up(order: int) -> str:
    await asyncio.sleep(0)
    return f"Order {order} has shipped."


agent = Agent(tools=[look_up], model=ScriptedModel([ToolCall("look_up", {"order": 7}), "Done."]))


async def work(ctx, item):
    return (await agent.run(f"Ticket {item}")).usage


async def batch(count, ended):
    async with fan_out(work, range(count), concurrency=CONCURRENCY) as items:
        async for done in items:
            ended(done.value)


async def semaphore(count, ended):
    room = asyncio.Semaphore(CONCURRENCY)

    async def one(item):
        try:
            ended(await work(None, item))
        finally:
            room.release()

    async with asyncio.TaskGroup() as group:
        for item in range(count):
            await room.acquire()
            group.create_task(one(item))


def measure(way, count):
    """CPU seconds, and the MiB by which memory grew between the first tenth and the end."""
    seen, turns, sizes = 0, 0, []

    def ended(usage: Usage):
        nonlocal seen, turns
        seen, turns = seen + 1, turns + usage.turns
        if seen in (count // 10, count):
            sizes.append(psutil.Process().memory_info().rss / 2**20)

    began = time.process_time()
    with RequestContext(owner="nightly"):
        asyncio.run(way(count, ended))
    assert turns == 2 * count
    print(time.process_time() - began, sizes[-1] - sizes[0])


def main(count):
    (ours, growth), (bare, _) = (
        map(float, subprocess.check_output([sys.executable, __file__, count, way]).split())
        for way in ("batch", "semaphore")
    )
    measure, ratio = f"{int(count):,} items through `fan_out`", ours / bare
    emit(f"{measure}: CPU", "at most 1.25× a bare semaphore", f"{ratio:.2f}×", ratio <= 1.25)
    emit(f"{measure}: memory", "grows by under 2 MiB", f"{growth:.1f} MiB", growth < 2)


if __name__ == "__main__":
    if len(sys.argv) == 3:
        measure(globals()[sys.argv[2]], int(sys.argv[1]))
    else:
        sys.exit(main(sys.argv[1] if sys.argv[1:] else "100000"))
