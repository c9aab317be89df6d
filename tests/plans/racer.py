"""A worker process: `racer.py URL apply|hang LEASE`. Each line of its input is a plan's id."""

import asyncio
import sys
import time

from ringfence import Agent, RequestContext, ToolCall
from ringfence.documents import Documents
from ringfence.errors import InvalidPhaseTransitionError
from ringfence.models import ScriptedModel
from ringfence.plans import PlanLifecycle
from ringfence.store import open_store


def say(word):
    print(word, flush=True)


async def first_turn(request):
    say("ran")
    return ToolCall("edit_document", {"find": "end", "replace": "+end"})


async def last_turn(request):
    if mode == "hang":
        say("hanging")
        await asyncio.Event().wait()
    return "Done."


if __name__ == "__main__":
    url, mode, lease = sys.argv[1:]
    with open_store(url) as store, RequestContext(owner="ada") as ctx:
        documents = Documents(store)
        agent = Agent(tools=[documents], model=ScriptedModel([first_turn, last_turn]))
        plans = PlanLifecycle(store, documents, agent, lease=float(lease))
        say("ready")
        for plan in map(str.strip, sys.stdin):
            ended = plans.execute(ctx, plan)
            while ended.status in ("execute", "apply"):
                try:
                    ended = plans.apply(ctx, plan)
                except InvalidPhaseTransitionError:
                    ended = plans.get(ctx, plan)
                    time.sleep(0.005)
            say(ended.status)
