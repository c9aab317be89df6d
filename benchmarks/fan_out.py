"""Runs through `fan_out`, against the same runs under a bare semaphore.

    python benchmarks/fan_out.py [ITEMS]

The two take short turns, and the CPU figure is the median of the rounds.
"""

import asyncio
import sys
import time
from functools import partial

import psutil
from figures import emit, in_turns

from ringfence import Agent, RequestContext, ToolCall, Usage, fan_out
from ringfence.models import ScriptedModel

CONCURRENCY = 100
ROUNDS = 25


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


def play(way, count, on_end=int):
    """CPU seconds for this many items. `on_end` is told how many have ended."""
    seen = turns = 0

    def ended(usage: Usage):
        nonlocal seen, turns
        seen, turns = seen + 1, turns + usage.turns
        on_end(seen)

    began = time.process_time()
    with RequestContext(owner="nightly"):
        asyncio.run(way(count, ended))
    assert turns == 2 * count
    return time.process_time() - began


def growth(count):
    """The MiB by which memory grows in one batch, between its first tenth and its end."""
    sizes = []

    def weigh(seen):
        if seen in (count // 10, count):
            sizes.append(psutil.Process().memory_info().rss / 2**20)

    play(batch, count, weigh)
    return sizes[-1] - sizes[0]


def main(count):
    grown = growth(count)  # First, while the process has no freed memory to use again.
    cpu = in_turns(ROUNDS, {way: partial(play, way, count // ROUNDS) for way in (batch, semaphore)})
    measure, ratio = f"{count:,} items through `fan_out`", cpu[batch] / cpu[semaphore]
    emit(f"{measure}: CPU", "at most 1.25× a bare semaphore", f"{ratio:.2f}×", ratio <= 1.25)
    emit(f"{measure}: memory", "grows by under 2 MiB", f"{grown:.1f} MiB", grown < 2)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 100_000)
