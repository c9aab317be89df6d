"""A process with every kind of one owner's work under way. Run it with `python -m`.

It says `ready`, waits for a line, lets the work go on, and prints all that a new request can read.
"""

import asyncio
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from a2a.types import GetTaskRequest, ListTasksRequest, SendMessageConfiguration
from a2a.utils.errors import TaskNotFoundError

from ringfence import Agent, Conversation, RequestContext, RunRegistry, ToolCall, tool
from ringfence.a2a import A2aApp
from ringfence.documents import Documents
from ringfence.durable import DurableRuns
from ringfence.errors import NotFoundError, StoreError
from ringfence.limits import Quota
from ringfence.memory import TieredMemory
from ringfence.models import ScriptedModel
from ringfence.plans import PlanLifecycle
from ringfence.store import open_store
from tests.a2a.wire import bearer, client, send, served

OWNER, TEXT = "s3cret-owner", "s3cret text"
AT_ONCE = SendMessageConfiguration(return_immediately=True)


async def main(store):
    documents, memory, quota = Documents(store), TieredMemory(store), Quota(store)
    entered, go = threading.Semaphore(0), threading.Event()

    def request():
        return RequestContext(owner=OWNER, quota=quota)

    def work(ctx: RequestContext) -> str:
        entered.release()
        go.wait(30)
        for write in (documents.create, memory.write):
            with suppress(StoreError):
                write(ctx, "late", TEXT)
        return TEXT

    @tool(needs_approval=True)
    def ask() -> str:
        return TEXT

    def agent_of(name):
        return Agent(tools=[work, ask], model=ScriptedModel([ToolCall(name), TEXT]), name=name)

    agent, asker, pool = agent_of("work"), agent_of("ask"), ThreadPoolExecutor()
    plans, registry = PlanLifecycle(store, documents, agent, pool), RunRegistry(store=store)
    runs = DurableRuns(store, [agent, asker], context=lambda snapshot: request())
    async with (
        runs,
        served(A2aApp(agent, authenticate=bearer, store=store)) as held_url,
        served(A2aApp(agent, authenticate=bearer, runs=runs)) as durable_url,
        client(held_url, OWNER) as held,
        client(durable_url, OWNER) as durable,
    ):
        old, chat = request(), Conversation(store, "plain")
        old.document = documents.create(old, TEXT, TEXT).id
        documents.update(old, old.document, TEXT * 2, version=1)
        memory.write(old, "key", TEXT)
        plan = plans.execute(old, plans.create(old, TEXT).id)
        going = [asyncio.ensure_future(agent.run(TEXT, ctx=old, conversation=chat))]
        for id, kept in (("bare", None), ("chat", Conversation(store, "registry"))):
            run = registry.start(agent, TEXT, ctx=old, id=id, conversation=kept)
            going.append(asyncio.ensure_future(run.result()))
        for id in ("running", "queued"):
            await runs.start(old, agent, TEXT, conversation="durable", id=id)
        await runs.wait(old, (await runs.start(old, asker, TEXT, id="waiting")).id)
        tasks = [(caller, await send(caller, TEXT, AT_ONCE)) for caller in (held, durable)]
        for _ in range(7):
            assert await asyncio.to_thread(entered.acquire, timeout=30)
        listed = Conversation.list(old, store)
        print("ready", flush=True)

        await asyncio.to_thread(sys.stdin.readline)
        go.set()
        await asyncio.wait(going)
        await asyncio.to_thread(pool.shutdown)
        new = request()
        print(Conversation.list(new, store), [each.messages for each in listed])
        print(documents.list(new), plans.list(new), await runs.list(new))
        print(memory.read(new, "key"), memory.search(new, "text"))
        for read in (
            lambda: documents.get(new, old.document, version=1),
            lambda: plans.get(new, plan.id),
            lambda: registry.get(new, "bare"),
            lambda: registry.get(new, "chat"),
        ):
            with suppress(NotFoundError):
                print("s3cret: found", read())
        for caller, task in tasks:
            print(await caller.list_tasks(ListTasksRequest()))
            with suppress(TaskNotFoundError):
                print(await caller.get_task(GetTaskRequest(id=task.id)))
    print("done")


if __name__ == "__main__":
    with open_store(sys.argv[1]) as opened:
        asyncio.run(main(opened))
