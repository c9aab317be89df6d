"""A Django project on real workers of each kind."""

import gc
import json
import os
import uuid

import pytest
from celery import Celery, chain
from celery.exceptions import SoftTimeLimitExceeded

from ringfence import RequestContext
from ringfence.integrations.celery import install
from tests.integrations.servers import celery, key_prefix

# By its bare name: to spawn, Celery needs the settings outside any namespace package.
MODULE = "deployed"
PATH = os.pathsep.join(filter(None, [os.path.dirname(__file__), os.environ.get("PYTHONPATH")]))


def seen_by(owner, tag=None):
    return [owner, owner and f"model of {owner}", tag, None]


@pytest.mark.parametrize("pool", ["fork", "spawn", "threads"])
def test_each_task_has_its_own_request_and_nothing_of_the_last(pool, redis_url):
    with key_prefix(redis_url) as prefix:
        env = {
            "RINGFENCE_TEST_DEPLOYED": json.dumps([redis_url, prefix]),
            "DJANGO_SETTINGS_MODULE": MODULE,
            "PYTHONPATH": PATH,
            "START_METHOD": "spawn" if pool == "spawn" else "fork",
        }
        kind = "threads" if pool == "threads" else "prefork"
        app = Celery(broker=redis_url, backend=redis_url, set_as_current=False)
        options = {"global_keyprefix": prefix}
        app.conf.update(broker_transport_options=options, result_backend_transport_options=options)
        install(app)
        with app, celery("worker", "-P", kind, "-c", 1, env=env, app=f"{MODULE}:app"):
            with RequestContext(owner="ada"):
                assert app.send_task("look", kwargs={"tag": "t"}).get(60) == seen_by("ada", "t")
            assert app.send_task("look").get(60) == seen_by(None)
            with RequestContext(owner="bo"):
                assert chain(*[app.signature("look") for _ in "ab"]).delay().get(60) == seen_by(
                    "bo"
                )
                assert app.AsyncResult(app.send_task("relay").get(60)).get(60) == seen_by("bo")

            ids = [uuid.uuid4().hex for _ in range(3)]
            app.send_task("commit", ids).get(60)
            got = [app.AsyncResult(each).get(60) for each in ids]
            assert got == [seen_by("ada"), seen_by("ada"), seen_by("admin")]

            if kind == "prefork":  # Celery has no time limits on threads.
                with pytest.raises(SoftTimeLimitExceeded):
                    app.send_task("compute").get(60)
                with RequestContext(owner="ada"):
                    assert app.send_task("look").get(60) == seen_by("ada")
        gc.collect()  # A result that is collected after Redis has gone tries to reach it.
