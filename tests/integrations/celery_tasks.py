"""The application that the tests and their real workers share."""

import json
import os
import threading
from contextvars import ContextVar

import redis
from celery import Celery
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from ringfence import Agent, RequestContext, RequestVar, ToolCall, current_context
from ringfence.documents import Documents
from ringfence.integrations.celery import install
from ringfence.integrations.otel import Tracing
from ringfence.models import ScriptedModel
from ringfence.plans import PlanLifecycle
from ringfence.store import open_store

tenant = RequestVar("celery_tenant", default="none", portable=True)
litter = ContextVar("litter", default=None)
NOBODY = [None, None, "none", None]


def look_and_litter():
    """What this task starts with. It leaves all of it changed, for a later task to find."""
    ctx = current_context()
    seen = [ctx.owner, ctx.document, tenant.get(), litter.get()]
    ctx.document = "littered"
    tenant.set("littered")
    litter.set("littered")
    RequestContext(owner="never closed").__enter__()
    return seen


def make_app(url, prefix, store_url=None, victim=False, visibility=3600):
    app = Celery(broker=url, backend=url, set_as_current=False)
    app.conf.update(
        broker_transport_options={"global_keyprefix": prefix, "visibility_timeout": visibility},
        result_backend_transport_options={"global_keyprefix": prefix},
        worker_enable_remote_control=False,
        worker_prefetch_multiplier=64,
        beat_schedule={"tick": {"task": "note", "schedule": 0.1, "args": ["beat"]}},
    )
    install(app)
    client = redis.Redis.from_url(url)

    def task(fn=None, **options):
        if fn is None:
            return lambda fn: task(fn, **options)
        return app.task(fn, name=fn.__name__, shared=False, **options)

    def record(key, value):
        client.rpush(prefix + key, json.dumps(value))

    app.recorded = lambda key: [json.loads(v) for v in client.lrange(prefix + key, 0, -1)]
    app.count = lambda key: client.llen(prefix + key)

    @task
    def look(before=()):
        return [*before, look_and_litter()]

    @task(ignore_result=True)
    def note(key):
        record(key, look_and_litter())

    @task(bind=True)
    def flaky(self, key):
        record(key, look_and_litter())
        if self.request.retries < 2:
            raise self.retry(countdown=0)

    @task
    def fail():
        look_and_litter()
        raise KeyError("on purpose")

    looker = Agent(
        tools=[look_and_litter],
        model=ScriptedModel([ToolCall("look_and_litter"), lambda r: r.messages[-1].content]),
    )

    @task(bind=True, ignore_result=True)
    def numbered(self, number):
        by_tool = json.loads(looker.run_sync("Look.").output)
        record("numbered", [number, self.request.hostname, by_tool, look_and_litter()])

    @task
    def traced():
        provider, spans = TracerProvider(shutdown_on_exit=False), InMemorySpanExporter()
        provider.add_span_processor(SimpleSpanProcessor(spans))
        Agent(model=ScriptedModel(["hi"]), hooks=[Tracing(tracer_provider=provider)]).run_sync("hi")
        parent = spans.get_finished_spans()[-1].parent
        return parent and [str(parent.trace_id), str(parent.span_id)]

    if store_url is None:
        return app

    def stall(goal, here):
        if victim and goal == here:
            record("stalled", here)
            threading.Event().wait()

    def finish(request):
        goal = [m.content for m in request.messages if m.is_prompt][-1]
        record("runs", goal)
        stall(goal, "die while working")
        return "Signed."

    app.store = open_store(store_url)
    app.documents = Documents(app.store)
    script = [ToolCall("edit_document", {"find": "Text.", "replace": "Text. Signed."}), finish]
    signer = Agent(tools=[app.documents], model=ScriptedModel(script))
    app.plans = plans = PlanLifecycle(app.store, app.documents, signer, lease=5 if victim else 60)

    @task(bind=True, acks_late=True, reject_on_worker_lost=True, max_retries=None)
    def carry_out(self, plan_id):
        plan = plans.execute(current_context(), plan_id)
        if plan.status == "execute":
            raise self.retry(countdown=0.5)
        stall(plan.goal, "die before applying")
        if plan.status == "apply":
            plan = plans.apply(current_context(), plan_id)
        stall(plan.goal, "die before acknowledging")
        return plan.status

    return app


if settings := os.environ.get("RINGFENCE_TEST_WORKER"):
    app = make_app(**json.loads(settings))
