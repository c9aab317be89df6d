"""Real workers, on a real Redis."""

import json
import os
import signal
import uuid
from contextlib import ExitStack

import pytest
from celery import chain, chord, group
from opentelemetry.sdk.trace import TracerProvider

from ringfence import RequestContext
from tests.integrations.celery_tasks import NOBODY, make_app, tenant
from tests.integrations.servers import celery, key_prefix, wait_for

POOLS = ("prefork", "threads")
ADA = ["ada", "doc-ada", "ADA", None]


def request_of(owner):
    return RequestContext(owner=owner, document=f"doc-{owner}", values={tenant: owner.upper()})


def environment(**settings):
    return {"RINGFENCE_TEST_WORKER": json.dumps(settings)}


def worker(pool, concurrency, **settings):
    options = ("-P", pool, "-c", concurrency, "-n", f"{pool}@test", "-Q", f"celery,{pool}")
    return celery("worker", *options, env=environment(**settings))


@pytest.fixture(scope="module")
def app(redis_url):
    """Two workers, one of each pool, which share a queue and have one each."""
    with key_prefix(redis_url) as prefix, ExitStack() as stack:
        app = stack.enter_context(make_app(redis_url, prefix))
        app.settings = {"url": redis_url, "prefix": prefix}
        for pool in POOLS:
            stack.enter_context(worker(pool, 2, **app.settings))
        for pool in POOLS:
            app.send_task("look", queue=pool).get(90)
        yield app


@pytest.fixture(params=POOLS)
def on(request, app):
    """Makes signatures for one of the two workers."""
    return lambda name, *args: app.signature(name, args, queue=request.param)


def test_a_task_runs_in_its_senders_request_and_the_next_inherits_nothing(on):
    for _ in range(4):  # More often than the worker has processes or threads.
        with request_of("ada"):
            sent, failing = on("look").delay(), on("fail").delay()
        assert sent.get(60) == [ADA]
        with pytest.raises(KeyError):
            failing.get(60)
        assert on("look").delay().get(60) == [NOBODY]


@pytest.mark.parametrize("inside", [True, False])
def test_each_retry_starts_from_the_request_as_it_was_sent(app, on, inside):
    key = uuid.uuid4().hex
    with request_of("ada") if inside else ExitStack():
        sent = on("flaky", key).delay()
    sent.get(60)
    assert app.recorded(key) == [ADA if inside else NOBODY] * 3


@pytest.mark.parametrize("inside", [True, False])
def test_chains_groups_and_chords(on, inside):
    seen = ADA if inside else NOBODY
    with request_of("ada") if inside else ExitStack():
        chained = chain(on("look"), on("look"), on("look")).delay()
        grouped = group(on("look"), on("look")).delay()
        joined = chord([on("look"), on("look")], on("look")).delay()
    assert chained.get(60) == [seen] * 3
    assert grouped.get(60) == [[seen]] * 2
    assert joined.get(60) == [[seen], [seen], seen]


def test_callbacks_and_errbacks(app, on):
    key = uuid.uuid4().hex
    callback = on("note", key).set(immutable=True)
    with request_of("ada"):
        on("look").apply_async(link=callback)
        on("fail").apply_async(link_error=callback)
    wait_for(lambda: app.count(key) == 2)
    assert app.recorded(key) == [ADA, ADA]


def test_the_senders_span_is_the_parent_of_the_workers_run(on):
    with TracerProvider().get_tracer("test").start_as_current_span("send") as span:
        sent = on("traced").delay()
    ids = span.get_span_context()
    assert sent.get(60) == [str(ids.trace_id), str(ids.span_id)]
    assert [on("traced").delay().get(60) for _ in range(3)] == [None] * 3


def test_beats_tasks_inherit_nothing_from_those_between_them(app, tmp_path):
    def ticked():
        with request_of("ada"):
            assert app.send_task("look").get(60) == [ADA]
        return app.count("beat") >= 5

    with celery("beat", "-s", tmp_path / "schedule", env=environment(**app.settings)):
        wait_for(ticked)
    assert all(seen == NOBODY for seen in app.recorded("beat"))


def test_400_jobs_of_50_owners_on_two_workers(app):
    for number in range(400):
        with request_of(f"owner{number % 50}"):
            app.tasks["numbered"].delay(number)
    wait_for(lambda: app.count("numbered") >= 400, 150)
    jobs = app.recorded("numbered")
    assert sorted(job[0] for job in jobs) == list(range(400))
    assert {job[1] for job in jobs} == {"prefork@test", "threads@test"}
    for number, _, by_tool, by_task in jobs:
        owner = f"owner{number % 50}"
        assert by_tool == by_task == [owner, f"doc-{owner}", owner.upper(), None]


def test_a_killed_workers_plans_are_never_applied_twice_nor_left_executing(redis_url, postgres_url):
    goals = ("die while working", "die before applying", "die before acknowledging", "sent twice")
    with key_prefix(redis_url) as prefix:
        settings = {"url": redis_url, "prefix": prefix, "store_url": postgres_url}
        with make_app(**settings) as app, app.store:

            def send(goal, times=1):
                ctx = RequestContext(owner=goal)
                ctx.document = app.documents.create(ctx, "Letter", "Text.").id
                plan = app.plans.create(ctx, goal)
                with ctx.bind():
                    return ctx, plan, [app.send_task("carry_out", [plan.id]) for _ in range(times)]

            sent = [send(goal) for goal in goals[:3]]
            with worker("prefork", 3, **settings, victim=True) as victim:
                wait_for(lambda: app.count("stalled") == 3)
                statuses = [app.plans.get(ctx, plan.id).status for ctx, plan, _ in sent]
                os.killpg(victim.pid, signal.SIGKILL)
            assert statuses == ["execute", "apply", "applied"]
            sent.append(send(goals[3], times=2))
            # With so short a timeout, it takes back what is unacknowledged as soon as it starts.
            with worker("threads", 4, **settings, visibility=0.01):
                answers = [[result.get(90) for result in results] for *_, results in sent]
            assert answers == [["error"], ["applied"], ["applied"], ["applied", "applied"]]
            documents = [app.documents.get(ctx, plan.document) for ctx, plan, _ in sent]
            assert [(d.version, d.content) for d in documents] == [
                (1, "Text."),
                *[(2, "Text. Signed.")] * 3,
            ]
            assert sorted(app.recorded("runs")) == sorted(goals)
