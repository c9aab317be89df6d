"""`CeleryEngine`, with real workers on Redis and PostgreSQL. No sender is inside `with runs`."""

import base64
import json
import os
import signal
from types import SimpleNamespace

import pytest
import redis
from celery import Celery

from ringfence import RequestContext, RequestVar
from ringfence.durable import DurableRuns
from ringfence.errors import UsageError
from ringfence.integrations.celery import CeleryEngine
from ringfence.store import open_store
from tests.durable.celery_app import make
from tests.durable.kit import ada, agent_of, said
from tests.integrations.servers import celery, key_prefix, redis_url, wait_for  # noqa: F401

secret = RequestVar("durable_secret", portable=True)


@pytest.fixture
def site(redis_url, postgres_url, tmp_path):  # noqa: F811
    with key_prefix(redis_url) as prefix, redis.Redis.from_url(redis_url) as broker:
        given = {
            "broker": redis_url,
            "prefix": prefix,
            "url": postgres_url,
            "folder": str(tmp_path),
        }
        app, store, agent, runs = make(**given)
        (paid := tmp_path / "paid").touch()

        def worker(pool, **settings):
            settings |= {"worker_pool_start_method": "spawn" if pool == "spawn" else "fork"}
            path = [os.path.dirname(__file__), *filter(None, [os.environ.get("PYTHONPATH")])]
            env = {"RINGFENCE_TEST_DURABLE": json.dumps(given | settings)}
            env["PYTHONPATH"] = os.pathsep.join(path)
            kind = "prefork" if pool == "spawn" else pool
            return celery("worker", "-P", kind, "-c", 1, env=env, app="celery_app:app")

        def start(owner, until="now"):
            ctx = RequestContext(owner=owner, document=until, values={secret: "hidden"})
            with ctx.bind():
                runs.sync.start(ctx, agent, "Pay.", id="r")
            return ctx

        def reach(ctx, status):
            return wait_for(lambda: (run := runs.sync.get(ctx, "r")).status == status and run)

        def finish(ctx):
            runs.sync.decide(ctx, "r", reach(ctx, "waiting").pending[0].id, approve=True)
            return reach(ctx, "ended").result.output

        with app, store:
            yield SimpleNamespace(
                worker=worker,
                start=start,
                reach=reach,
                finish=finish,
                broker=broker,
                queue=f"{prefix}celery",
                runs=runs,
                paid=lambda: paid.read_text().split(),
            )


def test_a_message_has_an_owner_and_an_id_and_nothing_of_the_request(site):
    site.start("ada")
    (text,) = site.broker.lrange(site.queue, 0, -1)
    assert json.loads(base64.b64decode(json.loads(text)["body"]))[:2] == [["ada", "r"], {}]
    assert b"hidden" not in text


@pytest.mark.parametrize("pool", ["prefork", "spawn", "threads", "solo"])
def test_a_worker_finds_a_run_whose_message_was_lost_and_hands_one_over_as_it_stops(site, pool):
    lost = site.start("ada")
    assert site.broker.delete(site.queue)
    with site.worker(pool, lease=60) as worker:
        assert site.finish(lost) == "paid for ada|sent"
        slow = site.start("bo", until="on leaving")
        wait_for(lambda: site.paid() == ["ada", "bo"])
        worker.send_signal(signal.SIGTERM)
        assert worker.wait(60) == 0
    run = site.runs.sync.get(slow, "r")
    assert (run.status, "result of pay: paid for bo" in run.transcript()) == ("queued", True)


def test_a_killed_workers_run_goes_on_elsewhere_and_pays_once(site):
    ctx = site.start("ada", until="never")
    with site.worker("prefork"):
        wait_for(site.paid)
    with site.worker("threads", lease=60):
        assert site.finish(ctx) == "The call was cancelled; outcome unknown.|sent"
    assert site.paid() == ["ada"]


def test_a_soft_time_limit_ends_the_attempt_and_not_the_run(site):
    ctx = site.start("ada", until="never")
    with site.worker("prefork", task_soft_time_limit=1):
        assert site.finish(ctx) == "The call was cancelled; outcome unknown.|sent"


def test_a_pool_process_that_is_told_to_stop_hands_over_at_the_next_step(site):
    ctx = site.start("ada", until="on leaving")
    with site.worker("prefork", lease=60) as worker:
        wait_for(site.paid)
        os.killpg(worker.pid, signal.SIGTERM)
        worker.wait(60)
    run = site.runs.sync.get(ctx, "r")
    assert run.status == "queued"
    assert "paid for ada" in run.transcript()


def test_an_eager_app_serves_each_of_its_stores():
    agent = agent_of(said)
    with Celery(set_as_current=False, broker="memory://") as app:
        app.conf.task_always_eager = True
        both = [DurableRuns(open_store("memory:"), [agent], engine=CeleryEngine(app)) for _ in "ab"]
        for runs, id in zip(both, "ab", strict=True):
            runs.sync.start(ada(), agent, id, id=id)
            assert runs.sync.wait(ada(), id).result.output == id
    with pytest.raises(UsageError, match="Pass the Celery application"):
        CeleryEngine("redis://")
