import queue
from collections import Counter
from types import SimpleNamespace

from apscheduler.events import EVENT_JOB_ERROR, EVENT_JOB_EXECUTED
from apscheduler.schedulers.background import BackgroundScheduler
from behave import given, then, when

from ringfence import Agent, Budget, RequestContext, Usage, fan_out, tool
from ringfence.errors import ModelError
from ringfence.integrations import job
from ringfence.models import OpenAIModel
from tests.models.server import FakeServer, Raw, Turn

TOKENS_PER_REPLY = 37


@given("{count:d} tenants with {items:d} items each, and a model and a key of their own")
def tenants(context, count, items):
    names = [f"tenant{n}" for n in range(count)]
    context.night = SimpleNamespace(tenants=names, items=items, served=Counter())


@given("every {nth:d}th item is damaged")
def damaged(context, nth):
    context.night.damaged = range(0, context.night.items, nth)


@given("the key of the last tenant has been revoked")
def revoked(context):
    context.night.revoked = context.night.tenants[-1]


@when("the nightly job runs for all the tenants at once")
def run_nightly(context):
    night = context.night

    def provider(request):
        key, last = request.headers["authorization"], request.json["messages"][-1]
        if key == f"Bearer key-of-{night.revoked}":
            return Raw(b'{"error": {"message": "Incorrect API key."}}', status=401)
        night.served[key] += 1
        if last["role"] == "tool":
            return Turn(last["content"])
        return Turn(calls=[("lookup", {"item": last["content"]})])

    @tool(max_calls=1, per="run")
    async def lookup(ctx: RequestContext, item: str) -> str:
        return f"{item} found for {ctx.owner}"

    agent = Agent(tools=[lookup])

    def request_for(snapshot):
        ctx = RequestContext.restore(snapshot)
        name, key = f"model-of-{ctx.owner}", f"key-of-{ctx.owner}"
        ctx.model = model = OpenAIModel(name, base_url=f"{server.url}/v1", api_key=key)
        ctx.on_close(model.aclose)
        return ctx

    async def one_item(ctx, number):
        if number in night.damaged:
            raise ValueError("The item is damaged.")
        return (await agent.run(f"{ctx.owner}/{number}")).output

    @job(sync=True, context=request_for)
    async def nightly(ctx):
        async with fan_out(one_item, range(night.items), budget=Budget(max_turns=2)) as batch:
            ended = [done async for done in batch]
        return ctx.owner, SimpleNamespace(ended=ended, usage=ctx.usage)

    scheduler, events = (
        BackgroundScheduler(job_defaults={"misfire_grace_time": None}),
        queue.Queue(),
    )
    scheduler.add_listener(events.put, EVENT_JOB_EXECUTED | EVENT_JOB_ERROR)
    for tenant in night.tenants:
        scheduler.add_job(nightly, args=[RequestContext(owner=tenant).snapshot()])
    with FakeServer(provider) as server:
        scheduler.start()
        night.reports = dict(events.get(timeout=120).retval for _ in night.tenants)
        scheduler.shutdown()
    night.requests = server.requests


@then("each other tenant has {good:d} items done and {bad:d} failed")
def the_rest_finish(context, good, bad):
    for tenant in context.night.tenants[:-1]:
        ended = context.night.reports[tenant].ended
        assert Counter(type(done.error) for done in ended) == {type(None): good, ValueError: bad}
        for done in ended:
            assert done.error or done.value == f"{tenant}/{done.item} found for {tenant}"


@then("the last tenant has none done, and is told that its key was refused")
def the_dead_key(context):
    night = context.night
    errors = [d.error for d in night.reports[night.revoked].ended if d.item not in night.damaged]
    assert len(errors) == night.items - len(night.damaged)
    assert {(type(error), error.status) for error in errors} == {(ModelError, 401)}


@then("every call to a model carried the key and the model of its item's tenant")
def own_keys(context):
    seen = set()
    for request in context.night.requests:
        prompt = next(m for m in request.json["messages"] if m["role"] == "user")
        tenant = prompt["content"].partition("/")[0]
        seen.add((tenant, request.headers["authorization"], request.json["model"]))
    assert seen == {(t, f"Bearer key-of-{t}", f"model-of-{t}") for t in context.night.tenants}


@then("the items' usage adds up to each tenant's, and to what the provider served")
def totals(context):
    night = context.night
    for tenant, report in night.reports.items():
        assert sum((done.usage for done in report.ended), Usage()) == report.usage
        assert report.usage.tokens == TOKENS_PER_REPLY * night.served[f"Bearer key-of-{tenant}"]
    assert night.served.total() == 2 * sum(r.usage.tool_calls for r in night.reports.values()) > 0
