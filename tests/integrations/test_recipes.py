"""The manual's recipes, as they are written there, on the real schedulers and frameworks."""

import asyncio
import json
import re
import subprocess
import sys
import uuid
from datetime import datetime
from queue import Queue

from apscheduler.events import EVENT_JOB_ERROR, EVENT_JOB_EXECUTED
from apscheduler.schedulers.background import BackgroundScheduler
from fastapi.testclient import TestClient

from ringfence import Agent, RequestContext, current_context
from ringfence.integrations import job
from ringfence.models import ScriptedModel
from tests.clock import steady
from tests.integrations.scheduled import nightly, spin
from tests.integrations.servers import ROOT
from tests.support import missing

OWNERS = ("ada", "bo")
EXPECTED = [f"{owner} reviews reports, and finds None" for owner in OWNERS]


def recipe(scheduler):
    """The pieces of code in a row of the table of schedulers."""
    rows = (ROOT / "docs/schedulers.md").read_text("utf-8").splitlines()
    return re.findall("`(.+?)`", next(row for row in rows if row.startswith(f"| {scheduler}")))


def send(code, **names):
    snapshots = [RequestContext(owner=owner).snapshot() for owner in OWNERS]
    return [eval(code, {"nightly": nightly, "snapshot": s, **names}) for s in snapshots]


def example(word):
    blocks = re.findall("```python\n(.*?)```", (ROOT / "docs/web.md").read_text("utf-8"), re.S)
    return next(block for block in blocks if word in block)


def test_a_cron_script():
    script = (
        "from tests.integrations.scheduled import RequestContext, nightly\n"
        f"for snapshot in (RequestContext(owner=owner).snapshot() for owner in {OWNERS}):\n"
        f"    print({recipe('a cron')[-1]})"
    )
    said = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True)
    assert said.splitlines() == EXPECTED


def test_apscheduler():
    scheduler, events = BackgroundScheduler(job_defaults={"misfire_grace_time": None}), Queue()
    scheduler.add_listener(events.put, EVENT_JOB_EXECUTED | EVENT_JOB_ERROR)
    for added in send(recipe("APScheduler")[-1], scheduler=scheduler):
        added.modify(next_run_time=datetime.now())
    scheduler.start()
    assert sorted(events.get(timeout=60).retval for _ in OWNERS) == EXPECTED
    scheduler.shutdown()


def test_dramatiq(redis_url, monkeypatch):
    import dramatiq
    from dramatiq.brokers.redis import RedisBroker
    from dramatiq.results import Results
    from dramatiq.results.backends import RedisBackend

    own = {"url": redis_url, "namespace": uuid.uuid4().hex}
    results = Results(backend=RedisBackend(**own), store_results=True)
    broker = RedisBroker(**own, middleware=[results])
    monkeypatch.setattr(dramatiq.broker, "global_broker", broker)
    setup, call = recipe("Dramatiq")
    exec(setup, names := {"dramatiq": dramatiq, "nightly": nightly})
    sent = send(call, actor=names["actor"])
    worker = dramatiq.Worker(broker, worker_threads=1, worker_timeout=20)
    worker.start()
    try:
        assert [message.get_result(block=True, timeout=60_000) for message in sent] == EXPECTED
    finally:
        worker.stop()
        broker.flush_all()


def test_rq_and_its_timeout(redis_url):
    import redis
    import rq

    with redis.Redis.from_url(redis_url, socket_timeout=90) as client:
        queue = rq.Queue(uuid.uuid4().hex, connection=client)
        sent = send(recipe("RQ")[-1], queue=queue)
        slow = queue.enqueue(spin, RequestContext().snapshot(), job_timeout=1, failure_ttl=60)
        # Imported first, or on a slow machine the timeout would land in the import.
        main = "import tests.integrations.scheduled, rq.cli; rq.cli.main()"
        worker = [sys.executable, "-c", main, "worker", "--burst", "-u", redis_url, queue.name]
        with subprocess.Popen(worker, cwd=ROOT) as process:
            try:
                last = slow.latest_result(timeout=60)
            finally:
                process.kill()  # Its own exit can wait a minute for its pubsub thread.
        assert [each.return_value() for each in sent] == EXPECTED
        assert "JobTimeoutException: " in last.exc_string
        queue.delete()


@steady
async def test_arq(redis_url):
    try:
        from arq import Worker, create_pool
        from arq.connections import RedisSettings
    except ImportError:
        missing("arq is not installed. It pins an old redis, so use: pip install --no-deps arq")

    async def work(ctx: RequestContext, folder: str):
        return f"{current_context().owner} reviews {folder}, and finds None"

    work.__qualname__, queue = "nightly", uuid.uuid4().hex
    pool = await create_pool(RedisSettings.from_dsn(redis_url), default_queue_name=queue)
    sent = await asyncio.gather(*send(recipe("arq")[-1].removeprefix("await "), pool=pool))
    options = {"burst": True, "poll_delay": 0.01, "handle_signals": False, "keep_result": 60}
    await Worker([job(work)], redis_pool=pool, queue_name=queue, **options).main()
    assert [await each.result(timeout=60) for each in sent] == EXPECTED
    await pool.aclose()


def test_a_fastapi_dependency_gives_async_and_sync_routes_their_request():
    exec(example("ASGIMiddleware") + example("Depends(request)"), names := {})
    agent, seen = Agent(model=ScriptedModel([lambda _: current_context().owner])), []

    @names["api"].get("/async")
    async def on_the_loop():
        seen.append(current_context())
        return (await agent.run("Hi.")).output

    @names["api"].get("/sync")
    def on_a_thread():
        seen.append(current_context())
        return agent.run_sync("Hi.").output

    with TestClient(names["api"], cookies={"session": "token-1"}) as client:
        assert [client.get(path).json() for path in ("/async", "/sync")] == ["ada", "ada"]
    assert [ctx.closed for ctx in seen] == [True, True]


def test_a_flask_session_names_the_owner_for_a_streamed_body():
    exec(
        example("WSGIMiddleware"), names := {"RequestContext": RequestContext, "__name__": __name__}
    )
    site = names["site"]
    site.get("/")(lambda: (current_context().owner for _ in range(2)))
    browser = site.test_client()
    with browser.session_transaction() as session:
        session["user"] = "ada"
    with browser.get("/") as response:
        assert response.text == "adaada"


DJANGO = """
import json
import django
from django.conf import settings
from django.db import connection, models
from django.db.backends.signals import connection_created
from ringfence import Agent, RequestContext, ToolCall
from ringfence.models import ScriptedModel

database = {{"ENGINE": "django.db.backends.sqlite3", "NAME": "db", "CONN_MAX_AGE": 0}}
settings.configure(DATABASES={{"default": database}})
django.setup()

class Order(models.Model):
    owner = models.TextField()
    class Meta:
        app_label = "shop"

with connection.schema_editor() as editor:
    editor.create_model(Order)
Order.objects.create(owner="ada")
opened = []
connection_created.connect(lambda connection, **_: opened.append(connection), weak=False)
{recipe}
def answer(request):
    return json.dumps([request.instructions, *(m.content for m in request.messages[2:])])

with RequestContext(owner="ada", model=ScriptedModel([[ToolCall("orders")] * 8, answer])):
    said = json.loads(clerk.run_sync("Count.").output)
print(json.dumps([said, [each.connection is None for each in opened]]))
"""


def test_djangos_orm_works_in_tools_and_instructions_and_leaves_no_connection(tmp_path):
    script = DJANGO.format(recipe=example("close_old_connections"))
    said, closed = json.loads(subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path))
    assert said == ["1 orders"] * 9
    assert len(closed) >= 9
    assert all(closed)
