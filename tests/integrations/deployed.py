"""A Django project's Celery app, as a worker imports it: shared tasks, signals and time limits."""

import json
import os
import time
from contextvars import ContextVar

from celery import Celery, shared_task, signals

from ringfence import Agent, RequestContext, ToolCall, active_model, current_context
from ringfence.integrations.celery import install
from ringfence.models import ScriptedModel

# With DJANGO_SETTINGS_MODULE naming this module, it is the project's settings too.
DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}}
URL, PREFIX = json.loads(os.environ["RINGFENCE_TEST_DEPLOYED"])
tag, litter = ContextVar("tag", default=None), ContextVar("litter", default=None)

app = Celery("deployed", broker=URL, backend=URL)
app.conf.update(
    broker_transport_options={"global_keyprefix": PREFIX},
    result_backend_transport_options={"global_keyprefix": PREFIX},
    worker_enable_remote_control=False,
    worker_pool_start_method=os.environ.get("START_METHOD", "fork"),
)
install(
    app,
    context=lambda saved: RequestContext.restore(
        saved, values={active_model: ScriptedModel([f"model of {saved['owner']}"])}
    ),
)


@signals.task_prerun.connect
def set_tag(kwargs, **_):
    if "tag" in kwargs:
        tag.set(kwargs["tag"])


@shared_task(name="look")
def look(*before, **_):
    ctx = current_context()
    seen = [ctx.owner, ctx.model and Agent().run_sync("Hi.").output, tag.get(), litter.get()]
    litter.set("left")
    return seen


@app.task(name="relay")
def relay():
    return look.delay().id


@app.task(name="commit")
def commit(*ids):
    from django.db import transaction

    with RequestContext(owner="admin"), transaction.atomic():
        with RequestContext(owner="ada"):
            look.apply_async_on_commit(task_id=ids[0])
            forward.delay_on_commit(ids[1])
        look.apply_async(task_id=ids[2])


@app.task(name="forward")
def forward(id):
    look.apply_async(task_id=id)


@app.task(name="compute", soft_time_limit=0.3)
def compute():
    async def spin():
        end = time.monotonic() + 20
        while time.monotonic() < end:
            pass

    with current_context().child(model=ScriptedModel([ToolCall("spin"), "Done."])):
        return Agent(tools=[spin]).run_sync("Go.").output
