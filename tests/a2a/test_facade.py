import asyncio
import json
import subprocess
import sys
import threading

import pytest
from a2a.utils.errors import JSON_RPC_ERROR_CODE_MAP
from hypothesis import given
from hypothesis import strategies as st

from ringfence import RequestContext, current_context, errors
from ringfence.a2a import A2aLocalFacade
from tests.a2a.wire import JSON, request


@pytest.fixture(params=["dispatch", "adispatch"])
def call(request):
    def call(facade, body, ctx=None):
        outcome = getattr(facade, request.param)(ctx or RequestContext(owner="ada"), body)
        return outcome if isinstance(outcome, dict) else asyncio.run(outcome)

    return call


def serving(**handlers):
    facade = A2aLocalFacade()
    facade.register_service("test", handlers)
    return facade


def test_sync_and_async_handlers_run_in_the_callers_context(call):
    def sync(ctx, params):
        return current_context() is ctx, ctx.owner, params

    async def not_sync(ctx, params):
        return sync(ctx, params)

    facade = serving(a=sync, b=not_sync, c=lambda *args: not_sync(*args))
    for method in "abc":
        expected = {"jsonrpc": "2.0", "id": 1, "result": [True, "ada", {"n": 7}]}
        assert call(facade, request(method, n=7)) == expected
    assert call(facade, {"jsonrpc": "2.0", "method": "a"})["result"][2] == {}


async def test_a_sync_handler_leaves_the_event_loop_free():
    facade = serving(where=lambda ctx, params: threading.get_ident())
    answer = await facade.adispatch(RequestContext(), request("where"))
    assert answer["result"] != threading.get_ident()


@pytest.mark.parametrize(
    ("error", "code"),
    [
        (errors.UsageError, -32602),
        (errors.NotFoundError, -32001),
        (errors.InvalidPhaseTransitionError, -32004),
        (errors.ConflictError, -31009),
        (errors.LimitError, -31029),
        *((kind, -32603) for kind in (errors.StoreError, errors.ModelError, KeyError)),
        (StopIteration, -32603),
    ],
)
def test_errors_have_their_codes_and_internal_ones_no_detail(call, caplog, error, code):
    def fail(ctx, params):
        raise error("the detail")

    answer = call(serving(fail=fail), request("fail"))
    assert (answer["id"], answer["error"]["code"]) == (1, code)
    assert ("the detail" in str(answer)) == (code != -32603)
    assert ("the detail" in caplog.text) == (code == -32603)
    assert (code in JSON_RPC_ERROR_CODE_MAP.values()) == (code < -32000)


@pytest.mark.parametrize(
    ("body", "code"),
    [
        ([request("m")], -32600),
        ({"id": 1, "method": "m"}, -32600),
        (request("m") | {"id": True}, -32600),
        (request("m") | {"id": 1.5}, -32600),
        (request(7), -32600),
        (request("absent"), -32601),
        (request("m") | {"params": [1]}, -32602),
        (request("opaque"), -32603),
    ],
)
def test_bad_requests_get_their_codes(call, body, code):
    facade = serving(m=lambda ctx, params: 1, opaque=lambda ctx, params: object())
    assert call(facade, body)["error"]["code"] == code


FIELDS = {"jsonrpc": st.just("2.0") | JSON, "method": st.just("m") | JSON}


@given(JSON | st.fixed_dictionaries(FIELDS, optional={"id": JSON, "params": JSON}))
def test_any_input_gets_a_response_that_is_json(body):
    answer = serving(m=lambda ctx, params: params).dispatch(RequestContext(), body)
    assert set(answer) in ({"jsonrpc", "id", "result"}, {"jsonrpc", "id", "error"})
    assert answer.get("error", {}).get("code") != -32603
    assert json.dumps(answer, allow_nan=False)


def test_a_closed_context_is_refused(call):
    with RequestContext() as ctx:
        pass
    with pytest.raises(errors.ContextClosedError):
        call(serving(), request("m"), ctx)


def test_registering_again_replaces_the_whole_service(call):
    handlers = {"a": lambda *_: "first", "b": lambda *_: "first"}
    facade = A2aLocalFacade()
    facade.register_service("one", handlers)
    handlers.clear()
    facade.register_service("two", {"a": lambda *_: "second"})
    assert [call(facade, request(m))["result"] for m in "ab"] == ["second", "first"]
    facade.register_service("one", {"a": lambda *_: "third"})
    assert call(facade, request("a"))["result"] == "third"
    assert call(facade, request("b"))["error"]["code"] == -32601


def test_a_map_that_is_being_built_cannot_hide_a_new_service():
    facade, ctx = serving(old=lambda *_: 1), RequestContext()
    other = threading.Thread(target=facade.register_service, args=("new", {"new": lambda *_: 2}))

    class Slow(dict):
        def values(self):
            services = list(super().values())
            if other.ident is None:
                other.start()
                other.join(0.1)
            return services

    facade._services = Slow(facade._services)
    facade.dispatch(ctx, request("old"))
    other.join()
    assert facade.dispatch(ctx, request("new")).get("result") == 2


@pytest.mark.parametrize("args", [(1, {}), ("s", [len]), ("s", {1: len}), ("s", {"m": 1})])
def test_a_bad_service_is_refused(args):
    with pytest.raises(errors.UsageError):
        A2aLocalFacade().register_service(*args)


def test_only_the_http_app_needs_the_extra():
    code = """
import sys
sys.modules.update(a2a=None, starlette=None, google=None)
from ringfence import Agent
from ringfence.a2a import *
A2aLocalFacade()
A2aApp(Agent())
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "MissingExtraError: This needs the `a2a` extra" in done.stderr.splitlines()[-1]
