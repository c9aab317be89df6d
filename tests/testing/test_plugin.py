"""The plugin, tested by running pytest itself."""

import re

ASYNCIO = ("-p", "pytest_asyncio.plugin", "-o", "asyncio_default_fixture_loop_scope=function")
ANYIO = ("-p", "anyio.pytest_plugin")
SHUFFLED = ("-p", "xdist", "-p", "pytest_randomly", "-n", "4")


SUITE = """
import asyncio, pytest
from hypothesis import given, settings, strategies
from ringfence import active_document, cached_prompt, current_context
from ringfence.errors import NoContextError

pytestmark = %(mark)s
seen = []

@cached_prompt
def prompt(): return "text"

def check(ctx, n):
    assert current_context() is ctx
    assert all(other.closed and other.owner != ctx.owner for other in seen)
    assert (ctx.document, ctx.prompt_cache.stats.entries) == (None, 0)
    seen.append(ctx), prompt(), active_document.set(str(n))

@pytest.fixture(scope="module")
def anyio_backend(): return "asyncio"

@%(fixture)s(scope="module"%(loop)s)
async def server():
    with pytest.raises(NoContextError): current_context()
    yield

@%(fixture)s
async def ambient():
    ctx = current_context()
    yield ctx
    assert current_context() is ctx

@pytest.mark.parametrize("n", range(8))
async def test_async(request_context, n):
    check(request_context, n)

@pytest.mark.parametrize("n", range(8))
async def test_beside_a_wider_async_fixture(request_context, server, n):
    check(request_context, n)

@pytest.mark.request_context
@pytest.mark.parametrize("n", range(8))
async def test_marker_alone(ambient, server, n):
    check(ambient, n)

@pytest.mark.parametrize("n", range(8))
async def test_unmarked(server, n):
    with pytest.raises(NoContextError): current_context()

@pytest.mark.request_context(owner="ada")
@settings(max_examples=2, deadline=None, database=None)
@given(strategies.booleans())
async def test_hypothesis(server, value):
    assert current_context().owner == "ada"

@pytest.fixture
def closed_on():
    loops = []
    yield loops
    assert loops[0] is loops[1]

async def test_async_callbacks_run_on_the_tests_loop(closed_on, request_context):
    async def note(): closed_on.append(asyncio.get_running_loop())
    await note()
    request_context.on_close(note)
"""


def test_each_async_test_has_its_own_context_on_four_workers_in_random_order(run, tmp_path):
    # One run serves both plugins, since starting the workers is most of the cost.
    anyio = {"mark": "pytest.mark.anyio", "fixture": "pytest.fixture", "loop": ""}
    (tmp_path / "test_anyio.py").write_text(SUITE % anyio)
    source = SUITE % {
        "mark": "pytest.mark.asyncio",
        "fixture": "__import__('pytest_asyncio').fixture",
        "loop": ", loop_scope='module'",
    }
    counts, _ = run(source, *ASYNCIO, *ANYIO, *SHUFFLED, "--ringfence-no-open-contexts")
    assert counts == {"passed": 68}


def test_markers_set_up_sync_tests(run):
    counts, output = run("""
        import pytest, unittest
        from ringfence import Budget, RequestContext, current_context
        from ringfence.errors import NoContextError

        @pytest.mark.request_context(owner="ada", document="a")
        class TestNested:
            @pytest.mark.request_context(document="b", budget=Budget(max_turns=1))
            def test_the_closest_wins(self, request_context):
                assert (request_context.owner, request_context.document) == ("ada", "b")

        @pytest.mark.request_context(owner=None)
        class TestCase(unittest.TestCase):
            def test_it(self):
                assert current_context().owner is None

        @pytest.mark.parametrize("n", [pytest.param(1, marks=pytest.mark.request_context), 2])
        def test_one_case(request, n):
            assert ("request_context" in request.fixturenames) == (n == 1)

        def test_it_may_be_entered(request_context):
            with request_context: pass

        def test_another_is_entered_and_never_left(request_context):
            RequestContext().__enter__()

        def test_nothing_is_left_over():
            with pytest.raises(NoContextError): current_context()

        @pytest.mark.request_context("ada")
        def test_a_positional_argument(): pass
    """)
    assert counts == {"passed": 7, "error": 1}
    assert "takes keywords" in output


def test_it_is_loaded_by_its_entry_point_and_costs_nothing_until_used(run):
    source = """
        import sys
        def test_it(request):
            assert request.config.pluginmanager.has_plugin("ringfence")
            assert not {"ringfence", "pydantic"} & set(sys.modules)
            assert not [name for name in request.fixturenames if "context" in name]
    """
    others = ("anyio", "asyncio", "langsmith_plugin", "logfire", "pytest_logfire", "randomly")
    assert run(source, *(f"-pno:{name}" for name in others), autoload=True)[0] == {"passed": 1}


LEAKS = """
    import gc, threading, weakref, pytest
    from ringfence import RequestContext, current_context
    from ringfence.errors import NoContextError

    @pytest.fixture(scope="module")
    def wide():
        ctx = RequestContext()
        yield ctx
        ctx.close()

    def test_entered():
        RequestContext().__enter__().child()  # here

    def test_the_next_is_clean():
        with pytest.raises(NoContextError): current_context()

    def test_child(wide):
        wide.child()  # here

    def test_thread():
        thread = threading.Thread(target=lambda: RequestContext())  # here
        thread.start(), thread.join()

    def test_closed_by_a_finalizer(request, wide):
        request.addfinalizer(RequestContext().close)
        assert not wide.closed

    def test_closed_contexts_are_not_kept():
        with RequestContext() as ctx: gone = weakref.ref(ctx)
        del ctx
        gc.collect()
        assert gone() is None

    @pytest.fixture
    def careless():
        return RequestContext()  # fixture

    def test_a_fixture_is_to_blame(careless):
        pass

    def test_its_own_failure_is_not_hidden(request_context):
        request_context.child()
        assert False

    @pytest.mark.allow_open_contexts
    def test_allowed():
        RequestContext()
"""


def test_a_context_left_open_fails_its_test_and_is_located(run):
    counts, output = run(LEAKS, "--ringfence-no-open-contexts")
    assert counts == {"passed": 5, "failed": 4, "error": 1}
    numbered = list(enumerate(LEAKS.splitlines(), 1))
    lines = [str(n) for end in ("# fixture", "# here") for n, text in numbered if end in text]
    assert re.findall(r"^The test .* opened at \S*test_sample.py:(\d+)\. ", output, re.M) == lines


def test_model_calls_are_refused_even_when_the_error_is_swallowed(run):
    source = """
        import socket, pytest
        from ringfence import Agent
        from ringfence.errors import ModelError
        from ringfence.models import AnthropicModel, OpenAIModel, ScriptedModel

        @pytest.fixture
        def url():
            with socket.socket() as never_listens:
                never_listens.bind(("127.0.0.1", 0))
                yield f"http://127.0.0.1:{never_listens.getsockname()[1]}"

        @pytest.mark.allow_model_calls
        def test_allowed(url):
            with pytest.raises(ModelError, match="cannot be reached"):
                Agent(model=OpenAIModel("m", base_url=url, max_retries=0)).run_sync("hi")

        def test_refused(url):
            Agent(model=OpenAIModel("m", base_url=url)).run_sync("hi")

        def test_swallowed(url):
            with pytest.raises(Exception):
                Agent(model=AnthropicModel("m", base_url=url)).run_sync("hi")

        def test_scripted():
            assert Agent(model=ScriptedModel(["ok"])).run_sync("hi").output == "ok"
    """
    counts, output = run(source, "--ringfence-no-model-calls")
    assert counts == {"passed": 2, "failed": 2}
    assert re.search("OpenAIModel.*was refused(?s:.*)AnthropicModel.*was refused", output)


def test_one_option_gives_every_test_a_request_and_unittest_gets_it_too(run):
    source = """
        import unittest, pytest
        from ringfence import Agent, current_context, testing
        owners = set()

        @pytest.mark.parametrize("n", [1, 2])
        def test_plain(n):
            assert current_context().owner not in owners
            owners.add(current_context().owner)

        async def test_async():
            assert current_context().owner not in owners

        @pytest.fixture
        def scripted():
            with testing.override_model(["Scripted."]):
                yield

        @pytest.mark.usefixtures("scripted")
        @pytest.mark.request_context(owner="ada")
        class TestAsync(unittest.IsolatedAsyncioTestCase):
            async def asyncSetUp(self):
                current_context().document = "a"

            async def test_it(self):
                assert (current_context().owner, current_context().document) == ("ada", "a")
                assert (await Agent().run("Hi")).output == "Scripted."

            @unittest.expectedFailure
            async def test_its_own_failure_stands(self):
                from ringfence.models import ScriptedModel
                ScriptedModel(["unused"], strict=True)
                assert False
    """
    options = ("--ringfence-context", "--ringfence-no-open-contexts", "-o", "asyncio_mode=auto")
    assert run(source, *ASYNCIO, *options)[0] == {"passed": 4, "xfailed": 1}


def test_the_contexts_that_ringfence_makes_for_itself_are_not_the_tests_to_close(run):
    source = """
        import asyncio
        from ringfence import Agent, Budget, RequestContext, RunRegistry
        from ringfence.integrations import job
        from ringfence.models import ScriptedModel
        agent = Agent(model=ScriptedModel(["Hello."]))

        def snapshot():
            with RequestContext(owner="ada") as ctx: return ctx.snapshot()

        def test_a_registry():
            async def main():
                async with RunRegistry() as runs:
                    await runs.start(agent, "Hi").result()
            asyncio.run(main())

        def test_a_job():
            assert job(budget=Budget(max_turns=1))(lambda ctx: agent.run_sync("Hi"))(snapshot())

        def test_what_the_test_restores_is_its_own():
            RequestContext.restore(snapshot())

        def test_and_so_is_a_fork(request_context):
            request_context.fork()
    """
    counts, output = run(source, "--ringfence-no-open-contexts")
    assert counts == {"passed": 2, "failed": 2}
    assert re.findall(r"^FAILED \S+::(\w+)", output, re.M) == [
        "test_what_the_test_restores_is_its_own",
        "test_and_so_is_a_fork",
    ]


def test_a_strict_script_fails_its_test_whatever_the_app_catches(run):
    source = """
        import pytest
        from ringfence import Agent, ToolCall, detach
        from ringfence.models import ScriptedModel

        def strict(*steps): return ScriptedModel(steps, strict=True)
        def lookup(): return "found"
        SHARED = strict(ToolCall("lookup"), "Done.")

        def app(model, **options):
            try: return Agent(model=model, **options).run_sync("Hi")
            except Exception: return None

        @pytest.fixture(scope="module")
        def for_later(): return strict("Later.")

        @pytest.fixture
        def never_asked(): return strict("Never.")

        def test_good(for_later): assert app(SHARED, tools=[lookup]).output == "Done."
        def test_bad_stops_short(): app(SHARED, tools=[lookup], max_turns=1)
        def test_bad_swallowed(): detach(app)(strict(ToolCall("lokup"), "Done."))
        def test_bad_unused(never_asked): pass
        def test_good_again(for_later): assert app(for_later).output == "Later."
        def test_good_as_it_is_expected():
            with pytest.raises(AssertionError):
                Agent(model=SHARED).run_sync("Hi")
    """
    counts, output = run(source)
    assert counts == {"passed": 3, "failed": 3}
    assert len(re.findall(r"^FAILED \S+::test_bad", output, re.M)) == 3
    assert re.search("Step 2 .* not used: 'Done.'(?s:.*)'lokup'(?s:.*)not used: 'Never.'", output)
