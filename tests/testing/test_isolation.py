import asyncio
import functools
import gc
import json
import operator
import os
import queue
import sys
import textwrap
import threading
import time
import types
from concurrent.futures import Future, ThreadPoolExecutor

import pytest

from ringfence import Agent, RequestContext, RequestVar, ToolCall, current_context, tool
from ringfence.errors import IsolationError, LimitError, UsageError
from ringfence.models import ScriptedModel
from ringfence.testing import acheck_isolation, check_isolation, override_model
from ringfence.testing.leaks import check, reach
from tests.released.tree import python


@pytest.fixture(autouse=True)
def few_modules(request, monkeypatch):
    """Searching every library that the whole suite imports takes seconds, so one test does it."""
    if "every_library" not in request.node.name:
        others = {name.partition(".")[0] for name in sys.modules} - {"ringfence", "tests"}
        monkeypatch.setattr(reach, "_BYSTANDERS", reach._BYSTANDERS | others)
        monkeypatch.setattr(check, "untraced", operator.call)  # So that coverage sees the search.


@pytest.fixture
def load(monkeypatch):
    def load(source, name="app.tools", filename="app.py"):
        module = types.ModuleType(name)
        monkeypatch.setitem(sys.modules, name, module)
        exec(compile(textwrap.dedent(source), filename, "exec"), vars(module))
        return module

    return load


def failure(work, **options):
    with pytest.raises(IsolationError) as caught:
        check_isolation(work, **options)
    return str(caught.value)


HOLDERS = """
import collections, contextvars, functools, io, os, threading
text = blob = context = None
keys, deep, raw = {}, collections.deque(), bytearray()
local, buffer, closed = threading.local(), io.StringIO(), io.BytesIO()
closed.close()
variable = contextvars.ContextVar("variable", default=[])
class Base:
    inherited = []
class Service(Base):
    __slots__ = ("slot",)
    last = None
    @staticmethod
    def method(value, *, seen=[]): seen.append(value)
service = Service()
def positional(value, other=1, seen=[]): seen.append(value)
@functools.lru_cache
def cached(value): return 1
def make():
    kept = []
    return lambda value: kept.append(value)
closure = make()
def plain(): pass
class Lazy:
    def __getattribute__(self, name): raise SystemExit("the search ran an object's code")
lazy = Lazy()
nameless = eval("type('Nameless', (), {})()", {})
async def work(ctx):
    global text, blob, context
    v = ctx.document
    %s
"""


def test_every_kind_of_holder_is_named(load, monkeypatch):
    monkeypatch.setenv("APP_DOCUMENT", "")
    writes = {
        "app.tools.text": "text = f'Editing {v.upper()}.'",
        "app.tools.blob": "blob = v.encode()",
        "app.tools.raw": "raw.extend(v.encode())",
        "app.tools.context": "context = ctx",
        "app.tools.keys": "keys[v] = 1",
        "app.tools.deep": "deep.append([{1: (frozenset([v]),)}])",
        "app.tools.local": "local.value = v",
        "app.tools.buffer": "buffer.write(v)",
        "app.tools.variable": "variable.get().append(v)",
        "app.tools.service": "service.slot = v",
        "app.tools.cached": "cached(v)",
        "app.tools.closure": "closure(v)",
        "app.tools.plain": "plain.last = v",
        "app.tools.Base.inherited": "Service.inherited.append(v)",
        "app.tools.Service.last": "Service.last = v",
        "app.tools.Service.method(seen=)": "Service.method(v)",
        "app.tools.positional(seen=)": "positional(v)",
        "os.environ['APP_DOCUMENT']": "os.environ['APP_DOCUMENT'] = v",
    }
    app = load(HOLDERS % "; ".join(writes.values()))
    lines = failure(app.work).splitlines()[1:-1]
    assert {line.split()[1] for line in lines} == set(writes)
    assert "  - app.tools.keys still holds the document of requests 1, 2, 3, 4, 5, 6, 7, 8" in lines
    check_isolation(app.work, allow=["app", "os.environ"])


def test_every_library_is_searched_with_the_tracer_off_and_then_on_again(load):
    app = load("seen = []\ndef work(ctx): seen.append(ctx.owner)")
    called, before = set(), sys.gettrace()

    def tracer(frame, *_):
        called.add(frame.f_code.co_name)

    sys.settrace(tracer)
    try:
        with pytest.raises(IsolationError) as caught:
            asyncio.run(acheck_isolation(app.work))
        assert sys.gettrace() is tracer
    finally:
        sys.settrace(before)
    assert len(str(caught.value).splitlines()) == 3
    assert called & {"judge", "findings", "report"} == {"judge", "report"}


def test_what_sync_work_leaves_on_its_thread_is_found_every_time(load):
    app = load("import threading\nlocal = threading.local()")
    before = set(threading.enumerate())
    text = failure(lambda ctx: setattr(app.local, "document", ctx.document))
    assert "app.tools.local still holds the document of requests 1, 2, 3, 4, 5, 6, 7, 8" in text
    for thread in set(threading.enumerate()) - before:
        thread.join(30)
        assert not thread.is_alive()


def test_a_class_made_in_the_test_is_searched_but_the_tests_own_variables_are_not():
    class Cache:
        last = None

    mine = []

    def work(ctx):
        mine.append(ctx.owner)
        Cache.last = ctx.model

    (line,) = failure(functools.partial(work)).splitlines()[1:-1]
    assert "<locals>.Cache.last still holds the model of request " in line


def test_globals_of_a_file_that_is_not_a_module_are_searched():
    namespace = {"__name__": "steps"}
    exec("seen = []\ndef work(ctx): seen.append(ctx.owner)", namespace)
    assert "steps.seen still holds the owner" in failure(namespace["work"])


def test_logs_output_and_libraries_memos_are_not_holders(load, caplog, capsys, recwarn):
    library = load(
        "import functools\nparse = functools.lru_cache(lambda text: text)",
        "library",
        "/env/site-packages/library.py",
    )
    app = load("""
        import library, logging, re, warnings
        log = logging.getLogger("app")
        def work(ctx):
            log.warning("%s", ctx.owner), print(ctx.owner), re.compile(ctx.owner)
            warnings.warn(ctx.owner)
            return library.parse(ctx.owner)
    """)
    check_isolation(app.work)
    assert len(caplog.records) == library.parse.cache_info().currsize == 8


def test_a_worker_task_that_a_request_left_behind_is_a_holder(load):
    app = load("""
        import asyncio
        worker = None
        async def work(ctx):
            global worker
            worker = worker or asyncio.create_task(asyncio.Event().wait())
    """)
    assert "app.tools.worker still holds the owner and document and model" in failure(app.work)


SET_THEN_CLEARED = """
import asyncio
active = None
def read(): return active
def sync(ctx):
    global active
    active = ctx.document
    try: return [read() for _ in range(20)]
    finally: active = None
async def never_blocks(ctx): return sync(ctx)
async def awaits(ctx):
    global active
    active = ctx.document
    try:
        await asyncio.sleep(0)
        return {"read": read()}
    finally: active = None
"""


def test_a_global_that_is_cleared_afterwards_shows_in_results(load):
    app = load(SET_THEN_CLEARED)
    for work in (app.sync, app.awaits, lambda ctx: app.awaits(ctx)):
        assert " holds the document of request" in (text := failure(work))
        assert "still holds" not in text


def test_async_work_that_never_suspends_is_safe_on_tasks_but_not_on_threads(load):
    app = load(SET_THEN_CLEARED)
    check_isolation(app.never_blocks)
    assert "the result of request" in failure(app.never_blocks, threads=True)


def test_a_cache_filled_by_an_earlier_check_is_still_a_leak(load):
    app = load("cache = {}\ndef work(ctx): return cache.setdefault('prompt', ctx.model)")
    assert "app.tools.cache still holds the model of request" in failure(app.work)
    assert "request 8 holds the model of a request of an earlier check" in failure(app.work)


def test_an_error_with_no_leak_is_passed_on_with_the_seed():
    with pytest.raises(KeyError) as caught:
        check_isolation(lambda ctx: {}["a"], seed=4)
    assert "seed 4" in caught.value.__notes__[0]


def test_a_leak_is_reported_ahead_of_the_error_that_it_caused(load):
    app = load("""
        import asyncio
        async def work(ctx):
            global owner
            owner = ctx.owner
            await asyncio.sleep(0)
            assert owner == ctx.owner, owner
    """)
    with pytest.raises(IsolationError, match=r"AssertionError of request \d holds the owner") as e:
        check_isolation(app.work)
    assert type(e.value.__cause__) is AssertionError


STORE = """
class Store:
    def __init__(self): self.rows = {}
class Service:
    def __init__(self): self.store, self.recent = Store(), []
store = Store()
service = Service()
rows = []
"""


def test_an_allowed_store_is_allowed_under_every_name_and_as_part_of_a_result(load):
    app = load(STORE)
    load("from sys import modules\nstore = modules['app.tools'].store", "app.views")

    def work(ctx):
        app.store.rows[ctx.owner] = ctx.document
        return {"handle": app.store}

    check_isolation(work, allow="app.views.store")
    assert "app.tools.store still" in failure(work, allow=["app.tools.sto"])


def test_allowing_an_attribute_does_not_allow_the_rest_of_its_object(load):
    service = load(STORE).service
    allow = ["app.tools.service.store"]
    check_isolation(lambda ctx: service.store.rows.update({ctx.owner: 1}), allow=allow)
    text = failure(lambda ctx: service.recent.append(ctx.owner), allow=allow)
    assert "app.tools.service still holds" in text


def test_an_allowed_store_may_not_hand_out_anothers_data(load):
    app = load(STORE)

    def work(ctx):
        app.rows.append(ctx.owner)
        return {"rows": app.rows}

    text = failure(work, requests=30, allow=["app.tools.rows"])
    assert "request 1 holds the owner of requests 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, …" in text
    assert "and 10 more" in text


def order_with(seed):
    order = []

    async def step(name, pause):
        for _ in range(3):
            await asyncio.sleep(pause)
            order.append(name)

    async def work(ctx):
        number = ctx.owner.split("-")[1]
        time.sleep(os.urandom(1)[0] / 100_000)  # A busy machine.
        await asyncio.gather(step(f"{number}a", 0), step(f"{number}b", 0.001))

    check_isolation(work, requests=4, seed=seed)
    return order


def test_a_seed_replays_tasks_subtasks_and_timers():
    assert order_with(1) == order_with(1) != order_with(2)


def test_timers_threads_and_cancellation_work_on_the_checks_loop():
    ended = []

    async def spin_until(done):
        while not done():
            await asyncio.sleep(0)

    async def work(ctx):
        timer = asyncio.create_task(asyncio.sleep(0.002))
        await spin_until(timer.done)
        asyncio.create_task(asyncio.sleep(9)).cancel()
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(spin_until(lambda: False), 0.0001)
        ended.append(await asyncio.to_thread(current_context) is ctx)

    check_isolation(work, timeout=None)
    assert ended == [True] * 8


@tool
def read_document(ctx: RequestContext) -> str:
    return ctx.document


AGENT = Agent(
    instructions=lambda ctx: f"You serve {ctx.owner}.",
    tools=[read_document],
    model=ScriptedModel([ToolCall("read_document"), lambda request: request.messages[-1].content]),
)


@pytest.mark.parametrize("threads", [False, True])
@pytest.mark.parametrize("run", [AGENT.run, AGENT.run_sync], ids=["async", "sync"])
def test_a_shared_agent_passes_and_keeps_its_own_model(run, threads):
    contexts = []

    def work(ctx):
        contexts.append(ctx)
        return run("Read it.")

    check_isolation(work, threads=threads)
    assert [(ctx.usage.turns, ctx.closed) for ctx in contexts] == [(2, True)] * 8


def test_a_spawned_process_passes_over_the_model_marker_too():
    job = (
        "import json, sys; from ringfence import Agent, RequestContext\n"
        "from ringfence.models import ScriptedModel\n"
        "with RequestContext.restore(json.loads(sys.argv[1])):\n"
        "    print(Agent(model=ScriptedModel(['Its own.'])).run_sync('Go.').output)"
    )

    def work(ctx):
        assert python("-c", job, json.dumps(ctx.snapshot())) == "Its own.\n"

    check_isolation(work, requests=2)


def test_any_other_model_name_still_wins_over_the_agents():
    def work(ctx):
        ctx.model = "not a name"
        return AGENT.run("Read it.")

    with pytest.raises(UsageError, match="not a model name"):
        check_isolation(work)


async def test_in_an_async_test_it_sees_nothing_of_the_tests_request(request_context):
    tenant, seen = RequestVar("tenant", default="none"), []

    async def work(ctx):
        seen.append((tenant.get(), current_context() is ctx))

    tenant.set("test")
    check_isolation(work, requests=2)
    assert seen == [("none", True)] * 2
    assert current_context() is request_context
    with pytest.raises(ZeroDivisionError):
        check_isolation(lambda ctx: 1 / 0)


async def test_the_async_form_runs_on_the_tests_own_loop(load):
    loop, loops = asyncio.get_running_loop(), []

    async def work(ctx):
        loops.append(asyncio.get_running_loop())

    await acheck_isolation(work)
    assert loops == [loop] * 8
    with pytest.raises(IsolationError):
        await acheck_isolation(load(SET_THEN_CLEARED).awaits)


def test_work_that_blocks_a_thread_or_the_loop_is_an_error():
    async def blocks_the_loop(ctx):
        release.wait()

    release, before = threading.Event(), set(threading.enumerate())
    try:
        for work in (lambda ctx: release.wait(), blocks_the_loop):
            with pytest.raises(LimitError, match="deadlock"):
                check_isolation(work, requests=2, timeout=0.2)
    finally:
        release.set()
    for thread in set(threading.enumerate()) - before:
        thread.join(30)
    gc.collect()  # A request that never began would now warn that it was never awaited.


async def test_work_that_never_ends_is_an_error_and_is_cancelled():
    began, cancelled = threading.Semaphore(0), threading.Semaphore(0)

    async def spins(ctx):
        began.release()
        try:
            while True:
                time.sleep(0.01)
                await asyncio.sleep(0)
        finally:
            cancelled.release()

    with pytest.raises(LimitError, match="did not end"):
        check_isolation(spins, requests=2, timeout=0.2)
    with pytest.raises(LimitError, match="did not end"):
        await acheck_isolation(spins, requests=2, timeout=0.2)
    while began.acquire(blocking=False):
        assert cancelled.acquire(timeout=30)


def test_long_sync_work_is_left_to_run_at_full_speed():
    def work(ctx):
        for _ in range(20_000):
            len("")
        assert sys.getprofile() is None

    check_isolation(work, requests=2)


@pytest.mark.parametrize(
    "options",
    [{"requests": 1}, {"requests": 1001}, {"seed": None}, {"timeout": -1}, {"allow": None}],
)
def test_bad_options_are_refused(options):
    with pytest.raises(UsageError, match=next(iter(options))):
        check_isolation(lambda ctx: None, **options)


def test_work_that_would_never_run_does_not_pass():
    async def stream(ctx):
        yield

    for work in (stream, lambda ctx: (n for n in "a"), lambda ctx: AGENT.stream("Read it.")):
        with pytest.raises(UsageError, match="nobody reads"):
            check_isolation(work)


def test_work_must_be_a_function():
    for work in (None, asyncio.sleep(0)):
        with pytest.raises(UsageError, match="uncalled"):
            check_isolation(work)


def test_each_value_is_shown_with_its_path(load):
    app = load("""
        import collections, threading
        class Box:
            __slots__ = ("slot",)
        class Service:
            def __init__(self): self.rows, self.box = [{"tags": set()}], Box()
        service, local, keys, many = Service(), threading.local(), {}, {}
        def make():
            kept = collections.deque()
            return lambda value: kept.append(value)
        keep = make()
        def work(ctx):
            service.rows[0]["tags"].add(ctx.owner)
            service.box.slot = {(1, 2): ctx.document}
            keep(ctx.model)
            keys[ctx.owner, 1] = local.who = 1, ctx.owner
            many.update({key: ctx.owner + key for key in "abcde"})
            return {"service": service}
    """)
    text = failure(app.work)
    for path in (
        "app.tools.service.rows[0]['tags']",
        "app.tools.service.box.slot[(1, 2)]",
        "at app.tools.keep.__closure__[0].cell_contents[0]\n",
        "app.tools.keys.keys()[0]",
        "['who'][1]\n",
        "app.tools.many['d'], …\n",
        "result['service'].rows[0]['tags']",
    ):
        assert path in text


def test_under_an_override_the_check_uses_its_model_and_follows_a_plain_thread():
    def work(ctx):
        with ThreadPoolExecutor(1) as pool:
            answers.append(pool.submit(AGENT.run_sync, "Read it.", ctx=ctx).result().output)

    answers = []
    check_isolation(work, requests=2)
    with override_model(["Overridden."]):
        check_isolation(work, requests=2)
    assert [answer.split("-")[0] for answer in answers] == ["document"] * 2 + ["Overridden."] * 2


def test_an_older_thread_that_is_handed_the_bare_context_can_run_an_agent():
    jobs = queue.Queue()

    def serve():
        while job := jobs.get():
            ctx, answer = job
            try:
                answer.set_result(AGENT.run_sync("Read it.", ctx=ctx).stop_reason)
            except Exception as error:
                answer.set_exception(error)

    def work(ctx):
        jobs.put((ctx, answer := Future()))
        assert answer.result(30) == "done"

    threading.Thread(target=serve, daemon=True).start()
    try:
        check_isolation(work, requests=2)
    finally:
        jobs.put(None)
