"""An application whose durable runs go to Celery. Its module defines no task of its own."""

import asyncio
import json
import os
from pathlib import Path

from celery import Celery

from ringfence import Agent, RequestContext, ToolCall, tool
from ringfence.durable import DurableRuns
from ringfence.integrations.celery import CeleryEngine, install
from ringfence.models import ScriptedModel
from ringfence.store import open_store


def make(broker, prefix, url, folder, lease=1.0, **settings):
    app = Celery("durable", broker=broker, set_as_current=False)
    app.conf.update(broker_transport_options={"global_keyprefix": prefix}, **settings)
    app.conf.worker_enable_remote_control = False
    install(app)

    async def pay(ctx: RequestContext):
        """It says that it has begun, and ends when the document says so."""
        with open(Path(folder, "paid"), "a") as file:
            file.write(f"{ctx.owner}\n")
        while ctx.document == "never" or (ctx.document == "on leaving" and runs._worker):
            await asyncio.sleep(0.01)
        return f"paid for {ctx.owner}"

    @tool(needs_approval=True)
    async def send():
        return "sent"

    def answer(request):
        return "|".join(m.content for m in request.messages if m.role == "tool")

    model = ScriptedModel([ToolCall("pay"), ToolCall("send"), answer])
    agent = Agent(tools=[pay, send], model=model)
    store = open_store(url)
    runs = DurableRuns(store, [agent], lease=lease, engine=CeleryEngine(app))
    return app, store, agent, runs


if given := os.environ.get("RINGFENCE_TEST_DURABLE"):
    app, _, _, runs = make(**json.loads(given))
