"""A quiet owner's turns beside another owner's floods, and what a quota costs.

    python benchmarks/floods.py [SCALE] [NAME...]

It prints one line of JSON for each measure. SCALE multiplies the floods' sizes.
"""

import asyncio
import sys
import threading
from contextlib import asynccontextmanager, suppress
from math import ceil
from tempfile import TemporaryDirectory
from time import perf_counter

from figures import emit

from ringfence import Agent, Conversation, RequestContext, RunRegistry, ToolCall
from ringfence.durable import DurableRuns
from ringfence.errors import LimitError
from ringfence.limits import Quota
from ringfence.memory import TieredMemory
from ringfence.models import ScriptedModel
from ringfence.store import Write, open_store

SCALE = float(sys.argv[1]) if sys.argv[1:] else 1.0
PAUSE = 0.005  # between the quiet owner's turns
ALONE = 0.7  # seconds for which they are timed with no flood
CHAT = Agent(model=ScriptedModel(["Hello."]), name="chat")


def sized(number):
    return max(round(number * SCALE), 1)


def loud():
    return RequestContext(owner="loud")


def quiet():
    return RequestContext(owner="quiet")


def stored_turn(store, agent=CHAT):
    return lambda n: agent.run("Hi", ctx=quiet(), conversation=Conversation(store, f"c{n}"))


async def arriving(count, start):
    """Start so many at once, as a server would: each arrives in a pass of the event loop."""
    tasks = []
    for n in range(count):
        tasks.append(asyncio.ensure_future(start(n)))
        await asyncio.sleep(0)
    return await asyncio.gather(*tasks)


@asynccontextmanager
async def recalls(store):
    entry = {"version": 1, "text": "Some words about the weather on that day. " * 5, "at": 0}
    store.write("loud", *(Write("memory", f"k{n}", entry) for n in range(sized(20_000))))
    memory = TieredMemory(store)
    calls = [ToolCall("recall", {"query": f"weather zebra{n}"}) for n in range(32)]
    flooder = Agent(model=ScriptedModel([calls, "Done."]), memory=memory)
    turn = stored_turn(store, CHAT.replace(memory=memory))
    yield turn, lambda: flooder.run("Go", ctx=loud())


@asynccontextmanager
async def stored_runs(store):
    def start(n):
        return CHAT.run("Hi", ctx=loud(), conversation=Conversation(store, f"c{n}"))

    yield stored_turn(store), lambda: arriving(sized(2000), start)


@asynccontextmanager
async def stored_runs_in_one_gather(store):
    async def flood():
        chats = (Conversation(store, f"c{n}") for n in range(sized(2000)))
        await asyncio.gather(*(CHAT.run("Hi", ctx=loud(), conversation=chat) for chat in chats))

    yield stored_turn(store), flood


@asynccontextmanager
async def durable_runs(store):
    async def run(ctx, n):
        ended = await runs.wait(ctx, (await runs.start(ctx, CHAT, "Hi", id=f"r{n}")).id)
        return ended.result

    async with DurableRuns(store, [CHAT]) as runs:
        yield lambda n: run(quiet(), n), lambda: arriving(sized(2000), lambda n: run(loud(), n))


@asynccontextmanager
async def blocked_tools(store):
    free = threading.Event()

    def look(ctx: RequestContext) -> bool:
        return ctx.owner == "quiet" or free.wait(30)

    def agent(calls):
        return Agent(model=ScriptedModel([[ToolCall("look")] * calls, "Done."]), tools=[look])

    async def flood():
        asyncio.get_running_loop().call_later(2, free.set)
        await agent(256).run("Go", ctx=loud())

    once = agent(1)
    yield lambda n: once.run("Go", ctx=quiet()), flood


@asynccontextmanager
async def full_registry(store):
    registry, slow = RunRegistry(), Agent(model=ScriptedModel(["Done."], latency=2))

    async def start(n):
        with suppress(LimitError):
            await registry.start(slow, "Go", ctx=loud()).result()

    async with registry:
        yield (
            lambda n: registry.start(CHAT, "Hi", ctx=quiet()).result(),
            lambda: arriving(2000, start),
        )


async def slowest(turn, beside, numbers):
    """The 99th-percentile turn, in ms. Each is timed from when it was due, so a stall counts."""
    times = []
    while not beside.done():
        due = perf_counter() + PAUSE
        await asyncio.sleep(PAUSE)
        assert (await turn(next(numbers))).stop_reason == "done"
        times.append(perf_counter() - due)
    await beside
    return sorted(times)[ceil(len(times) * 0.99) - 1] * 1000


async def measure(case, store):
    numbers = iter(range(10**9))
    async with case(store) as (turn, flood):
        await turn(next(numbers))
        alone = await slowest(turn, asyncio.ensure_future(asyncio.sleep(ALONE)), numbers)
        beside = await slowest(turn, asyncio.ensure_future(flood()), numbers)
    most = max(3 * alone, alone + 50)
    name = f"A quiet owner's p99 turn, beside {case.__name__.replace('_', ' ')}"
    emit(name, f"at most {most:.0f} ms", f"{beside:.0f} ms ({alone:.0f} alone)", beside <= most)


async def quota_writes(store):
    writes, write = [], store.write
    store.write = lambda *args: writes.append(args) or write(*args)
    for name, quota, most in (
        ("no quota", None, 0),
        ("a quota", Quota(store, max_tokens=10**9), 2),
    ):
        for _ in range(100):
            await CHAT.run("Hi", ctx=RequestContext(owner="ada", quota=quota))
        each = len(writes) / 100
        measure = f"Store writes for each model call, with {name}"
        emit(measure, f"at most {most}", f"{each:g}", each <= most)


def main():
    floods = recalls, stored_runs, stored_runs_in_one_gather, durable_runs
    for case in (*floods, blocked_tools, full_registry, quota_writes):
        if case.__name__ in (sys.argv[2:] or [case.__name__]):
            with TemporaryDirectory() as folder, open_store(f"sqlite:///{folder}/db") as store:
                asyncio.run(case(store) if case is quota_writes else measure(case, store))


if __name__ == "__main__":
    main()
