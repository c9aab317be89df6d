"""The adapter's edges, with no service: a real worker's tracer, on the in-memory broker."""

import importlib.util
import json
import pickle
import sys
import uuid
from contextvars import ContextVar

import flask
import pytest
from celery import Celery, Task, chain, current_app, signals
from celery.app.trace import build_tracer
from hypothesis import given, settings
from hypothesis import strategies as st
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider

from ringfence import Budget, PromptCache, RequestContext, current_context, detach
from ringfence.errors import ContextClosedError, MissingExtraError, UsageError
from ringfence.integrations.celery import install
from ringfence.integrations.celery.header import MAX_HEADER_CHARS, outgoing, receive
from ringfence.models import ScriptedModel
from tests.integrations.celery_tasks import NOBODY, look_and_litter

pytestmark = pytest.mark.filterwarnings("ignore:A RequestContext was left")  # By the litter.
ADA = ["ada", "doc", "none", None]


def new_app(*, cache=None, context=None, **options):
    app = Celery(broker="memory://", backend="cache+memory://", set_as_current=False, **options)
    app.conf.task_default_queue = uuid.uuid4().hex
    install(app, prompt_cache=cache, context=context)
    app.seen = []
    app.look = define(app, lambda *args: app.seen.append(look_and_litter()))
    return app


def define(app, fn, **options):
    def task(*args):
        return fn(*args)

    return app.task(task, name=uuid.uuid4().hex, shared=False, **options)


def flaky_task(app):
    def flaky(self):
        app.seen.append(look_and_litter())
        if not self.request.retries:
            raise self.retry(countdown=0)

    return define(app, flaky, bind=True)


def work(app, traced=False):
    """Run each queued task on this thread, as a worker does."""
    with app.connection() as connection:
        queue = connection.SimpleQueue(app.conf.task_default_queue)
        while queue.qsize():
            message = queue.get_nowait()
            message.ack()
            args, kwargs, embedded = message.decode()
            request = message.headers | embedded | {"delivery_info": message.delivery_info}
            task = app.tasks[request["task"]]
            task.__trace__ = tracer = build_tracer(task.name, task, app=app)
            (task.__trace__ if traced else tracer)(request["id"], args, kwargs, request)


@pytest.fixture
def app():
    with new_app() as app:
        yield app


def ada():
    return RequestContext(owner="ada", document="doc")


def test_a_chain_keeps_its_request_and_the_next_task_has_none(app):
    with ada():
        chain(app.look.s(), app.look.s()).delay()
    work(app)
    app.look.delay()
    work(app)
    assert app.seen == [ADA, ADA, NOBODY]


def test_a_task_sent_by_a_task_gets_the_request_as_it_is_then_unless_detached(app):
    def parent():
        current_context().document = "moved"
        app.look.delay()
        detach(app.look.delay)()

    with ada():
        define(app, parent).delay()
    work(app)
    assert app.seen == [["ada", "moved", "none", None], NOBODY]


def test_a_message_from_a_sender_without_ringfence_gets_an_empty_request(app):
    Celery.send_task(app, flaky_task(app).name, link=app.look.s())
    work(app)
    assert app.seen == [NOBODY] * 3


def test_the_callers_headers_arrive_and_are_not_changed(app):
    headers = {"colour": "red"}
    task = define(app, lambda self: self.request.headers["colour"], bind=True)
    with ada():
        sent = task.apply_async(headers=headers)
    work(app)
    assert (sent.get(), headers) == ("red", {"colour": "red"})


def test_headers_that_a_task_passes_on_do_not_carry_its_owner(app):
    def forward(self):
        with RequestContext(owner="bob"):
            app.look.apply_async(headers=self.request.headers)
        detach(app.look.apply_async)(headers=self.request.headers)

    with ada():
        define(app, forward, bind=True).delay()
    work(app)
    assert app.seen == [["bob", None, "none", None], NOBODY]


def test_an_inline_errback_runs_in_the_failed_tasks_request(app):
    @app.task(shared=False)
    def errback(request, error, traceback):
        app.seen.append(look_and_litter())

    with ada():
        define(app, lambda: 1 / 0).apply_async(link_error=errback.s())
    work(app)
    assert app.seen == [ADA]


def test_eager_tasks_and_their_retries_behave_as_on_a_worker(app):
    app.conf.task_always_eager = True
    with ada() as ctx:
        flaky_task(app).delay().get()
        assert (current_context(), ctx.document) == (ctx, "doc")
    assert app.seen == [ADA, ADA]


def test_a_direct_call_stays_in_its_callers_request(app):
    task = define(
        app, lambda again: task(False) is current_context() if again else current_context()
    )
    with ada() as ctx:
        assert task(False) is ctx
        sent = task.delay(True)
    work(app)
    assert sent.get() is True
    assert task(False).owner is None


def test_the_request_closes_with_the_task_and_has_the_budget_and_the_shared_cache():
    cache = PromptCache()
    with new_app(cache=cache) as app:
        task = define(
            app, lambda: app.seen.append((c := current_context(), c.prompt_cache, c.snapshot()))
        )
        with RequestContext(budget=Budget(max_turns=3)):
            task.delay()
        task.delay()
        work(app)
    assert [(c.closed, its is cache, s["budget"]["max_turns"]) for c, its, s in app.seen] == [
        (True, True, 3),
        (True, True, None),
    ]


def test_an_applications_own_task_class_runs_inside_the_request():
    class Audited(Task):
        def __call__(self, *args):
            return [current_context().owner, self.run(*args)]

    with new_app(task_cls=Audited) as app, ada():
        assert define(app, lambda: 1).apply().get() == ["ada", 1]


@pytest.mark.parametrize("through", ["run", "super"])
@pytest.mark.parametrize("way", ["task_cls", "app.Task", "base", "derived base", "class"])
def test_a_flask_base_keeps_its_app_context_and_the_task_its_request(way, through):
    site = flask.Flask("site")

    def based_on(base):
        class FlaskTask(base):
            def __call__(self, *args):
                with site.app_context():
                    return self.run(*args) if through == "run" else super().__call__(*args)

        return FlaskTask

    def look(*_):
        return [flask.current_app.name, *look_and_litter()]

    with new_app(task_cls=based_on(Task) if way == "task_cls" else None) as app:
        if way == "app.Task":
            app.Task = based_on(app.Task)
        if way == "class":
            task = app.register_task(type("Look", (based_on(Task),), {"run": look, "name": "l"})())
        else:
            bases = {"base": based_on(Task), "derived base": based_on(app.Task)}
            task = define(app, look, base=bases.get(way))
        with ada():
            sent, eager = task.delay(), task.apply()
        alone = task.delay()
        work(app)
        assert [r.get() for r in (sent, eager, alone)] == [["site", *s] for s in (ADA, ADA, NOBODY)]


def test_a_task_class_is_fenced_once_and_only_for_an_installed_app(app):
    class Look(Task):
        name = "look"

        def run(self):
            return (ctx := current_context(required=False)) and ctx.owner

    app.register_task(Look())
    wrapped = Look.__call__
    app.tasks.register(task := app.tasks["look"])
    with ada():
        assert (task.apply().get(), Look.__call__) == ("ada", wrapped)
    with Celery(set_as_current=False) as other:
        assert other.register_task(Look()).run() is Look()() is None


def test_what_a_library_sets_before_a_task_reaches_that_task_alone(app):
    tag = ContextVar("tag", default=None)

    def prerun(args, **_):
        if args:
            tag.set(args[0])

    task = define(app, lambda *_: app.seen.append((tag.get(), current_context().owner)))
    signals.task_prerun.connect(prerun)
    try:
        with ada():
            task.delay("first")
        chain(task.si(), task.si()).delay()
        with RequestContext(owner="whoever started the worker"):
            work(app, traced=True)
    finally:
        signals.task_prerun.disconnect(prerun)
    assert app.seen == [("first", "ada"), (None, None), (None, None)]


def test_context_gives_a_task_and_those_it_sends_what_cannot_travel():
    models, cache = {"ada": ScriptedModel([])}, PromptCache()

    def request_for(snapshot):
        ctx = RequestContext.restore(snapshot)
        ctx.model = models.get(ctx.owner)
        return ctx

    def step(again):
        ctx = current_context()
        app.seen.append((ctx.model, ctx.prompt_cache is cache))
        if again:
            task.delay(False)
            with RequestContext(owner="bo", model=ctx.model), pytest.raises(UsageError):
                task.delay(False)

    with new_app(context=request_for, cache=cache) as app:
        task = define(app, step)
        with ada():
            sent = task.delay(True)
        task.delay(False)
        work(app)
        sent.get()
    assert app.seen == [(models["ada"], True), (None, True), (models["ada"], True)]


def test_a_request_with_another_owner_fails_the_task_unrun():
    with new_app(context=lambda snapshot: RequestContext(owner="bo")) as app:
        with ada(), pytest.raises(UsageError, match="another owner"):
            app.look.apply().get()
        assert app.seen == []


def test_an_app_rebuilt_from_a_pickle_is_installed_or_refuses_its_tasks():
    def owner_in(app):
        rebuilt = pickle.loads(pickle.dumps(app))
        with rebuilt, ada():
            return define(rebuilt, lambda: current_context().owner).apply().get()

    before = current_app._get_current_object()
    try:
        with new_app() as app:
            assert owner_in(app) == "ada"
        with (
            new_app(context=lambda s: 1) as app,
            pytest.raises(UsageError, match="module's global"),
        ):
            owner_in(app)
    finally:
        before.set_current()


def test_a_rebuilt_app_takes_its_options_from_the_modules_own(monkeypatch):
    before = current_app._get_current_object()
    with new_app(context=lambda saved: RequestContext.restore(saved | {"document": "made"})) as app:
        monkeypatch.setattr(json, "celery_app", app, raising=False)
        with pickle.loads(pickle.dumps(app)) as rebuilt, ada():
            before.set_current()
            assert define(rebuilt, lambda: current_context().document).apply().get() == "made"


def test_a_second_install_replaces_the_options_and_covers_a_task_made_before_it():
    cache = PromptCache()
    with Celery(set_as_current=False) as app:
        early = define(app, lambda: current_context().prompt_cache, lazy=False)
        install(app)
        install(app, prompt_cache=cache)
        assert early.apply().get() is cache


def test_a_task_sent_on_commit_has_the_request_that_asked_for_it(monkeypatch):
    from celery.contrib.django import task as django

    waiting = []
    monkeypatch.setattr(django.transaction, "on_commit", waiting.append)
    with new_app(task_cls=django.DjangoTask) as app:
        with ada():
            app.look.delay_on_commit()
        app.look.apply_async_on_commit()
        with RequestContext(owner="admin"):
            for send in waiting:
                send()
            app.look.delay()
        work(app)
    assert app.seen == [ADA, NOBODY, ["admin", None, "none", None]]


def test_a_span_that_instrumentation_began_for_the_task_stays_current():
    tracer = TracerProvider().get_tracer("test")
    with new_app() as app, tracer.start_as_current_span("send"):
        sent = outgoing(app)
        with tracer.start_as_current_span("run") as span:
            receive(sent)
            assert trace.get_current_span() is span


def test_a_request_that_cannot_travel_fails_in_the_sender(app):
    with RequestContext(model=ScriptedModel([])), pytest.raises(UsageError, match="Model object"):
        app.look.delay()
    with (ctx := ada()).bind():
        ctx.close()
        with pytest.raises(ContextClosedError):
            app.look.delay()
    work(app)
    assert app.seen == []


def test_install_after_the_tasks_are_made_is_refused():
    with Celery(set_as_current=False) as app:
        app.finalize()
        with pytest.raises(UsageError, match="right after"):
            install(app)


def test_a_bad_header_fails_the_task_unrun(app):
    values = st.recursive(
        st.none() | st.integers() | st.text(max_size=5),
        lambda inner: st.lists(inner) | st.dictionaries(st.text(max_size=5), inner),
        max_leaves=4,
    )
    fields = {"version": st.just(1) | values, "request": values.filter(bool), "trace": values}

    def refused(header):
        with pytest.raises(UsageError):
            app.look.apply(headers={"ringfence": header}, retries=1).get()

    good = {"version": 1, "request": None, "trace": {}}
    refused(json.dumps(good | {"version": 2}))
    refused(json.dumps(good | {"trace": {"traceparent": 1}}))
    refused(json.dumps(good) + " " * MAX_HEADER_CHARS)
    refused("[" * 100_000)
    headers = st.text() | st.integers() | st.fixed_dictionaries(fields).map(json.dumps)
    settings(max_examples=40)(given(headers)(refused))()
    assert app.seen == []


def test_the_trace_travels(app):
    task = define(app, lambda: trace.get_current_span().get_span_context().span_id)
    with TracerProvider().get_tracer("test").start_as_current_span("send") as span:
        sent = task.delay()
    work(app)
    assert sent.get() == span.get_span_context().span_id
    assert not trace.get_current_span().get_span_context().is_valid


def imported_without(library, module):
    """A second copy of one of our modules, made as if the library were not installed."""
    spec = importlib.util.find_spec(f"ringfence.integrations.{module}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, library, None)
        spec.loader.exec_module(copy := importlib.util.module_from_spec(spec))
    return copy


def test_opentelemetry_is_optional():
    header = imported_without("opentelemetry", "celery.header")
    with new_app() as app, ada():
        assert header.receive(header.outgoing(app))["owner"] == "ada"


@pytest.mark.parametrize(("library", "extra"), [("celery", "celery"), ("opentelemetry", "otel")])
def test_a_missing_extra_is_named(library, extra):
    with pytest.raises(MissingExtraError, match=rf"ringfence\[{extra}\]"):
        imported_without(library, extra)
