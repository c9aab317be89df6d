import asyncio
import threading
from types import SimpleNamespace

from apscheduler.events import EVENT_JOB_ERROR, EVENT_JOB_EXECUTED
from apscheduler.schedulers.asyncio import AsyncIOScheduler
from behave import given, then, when

from ringfence import Agent, RequestContext, ToolCall, current_context
from ringfence.documents import Documents
from ringfence.integrations import job
from ringfence.models import ScriptedModel
from ringfence.store import open_store


@given("a scheduler that runs its jobs {how}")
def a_scheduler(context, how):
    documents, both = Documents(open_store("memory:")), threading.Barrier(2, timeout=60)

    async def sign(request):
        await asyncio.to_thread(both.wait)
        signed = f"Signed for {current_context().owner}."
        return ToolCall("edit_document", {"find": "Unsigned.", "replace": signed})

    agent = Agent(tools=[documents], model=ScriptedModel([sign, "Done."]))

    @job
    def on_threads(ctx):
        return agent.run_sync("Sign the draft.").output

    @job
    async def on_a_loop(ctx):
        return (await agent.run("Sign the draft.")).output

    context.schedule = SimpleNamespace(
        scheduler=AsyncIOScheduler(job_defaults={"misfire_grace_time": None}),
        job={"on threads": on_threads, "on an event loop": on_a_loop}[how],
        documents=documents,
        drafts={},
    )


@given("{owner} has scheduled the agent to sign {their} draft")
def schedule(context, owner, their):
    world = context.schedule
    with RequestContext(owner=owner) as ctx:
        draft = world.documents.create(ctx, "Draft", f"{owner}'s draft. Unsigned.")
        ctx.document = world.drafts[owner] = draft.id
        world.scheduler.add_job(world.job, args=[ctx.snapshot()])


@when("both jobs come due and are in mid-run at the same moment")
def run_both(context):
    scheduler = context.schedule.scheduler

    async def run():
        loop, ended = asyncio.get_running_loop(), asyncio.Queue()
        scheduler.add_listener(
            lambda event: loop.call_soon_threadsafe(ended.put_nowait, event),
            EVENT_JOB_EXECUTED | EVENT_JOB_ERROR,
        )
        scheduler.start()
        answers = [(await ended.get()).retval for _ in range(2)]
        scheduler.shutdown()
        return answers

    assert asyncio.run(run()) == ["Done.", "Done."]


@then('{owner}\'s scheduled draft reads "{text}"')
def draft_reads(context, owner, text):
    world = context.schedule
    with RequestContext(owner=owner) as ctx:
        assert world.documents.get(ctx, world.drafts[owner]).content == text
