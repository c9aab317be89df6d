"""The steps of a call, as the loop and durable runs use them."""

import asyncio
import logging
import subprocess
import sys

import pytest

from ringfence import Agent, Budget, RequestContext, Tool, ToolCall, ToolError, tool
from ringfence.errors import ContextClosedError, UsageError
from ringfence.models import ScriptedModel
from ringfence.tools import CallKey
from ringfence.tools.call import perform

CALL = ToolCall("pay")


class Wait(BaseException):
    pass


def raising(error):
    def fail(*_):
        raise error

    return fail


@pytest.fixture(params=["async", "serial", "sync"])
def paying(request):
    log = []

    async def apay():
        log.append("paid")

    fn = (lambda: log.append("paid")) if request.param == "sync" else apay
    return tool(fn, name="pay", serial=request.param == "serial"), log


async def test_started_comes_after_the_slot_and_before_the_function(paying):
    pay, log = paying

    async def later():
        await asyncio.sleep(0)
        log.append("committed")

    with RequestContext() as ctx:
        await perform(pay, ctx, CALL, started=lambda: log.append(ctx.usage.tool_calls))
        await perform(pay, ctx, CALL, started=later)
        with pytest.raises(OSError, match="full"):
            await perform(pay, ctx, CALL, started=raising(OSError("full")))
        with pytest.raises(ContextClosedError):
            await perform(pay, ctx, CALL, started=ctx.aclose)
    assert log == [1, "paid", "committed", "paid"]


async def test_a_wait_for_approval_leaves_no_record_and_a_repeat_needs_no_slot():
    pay = tool(lambda: "paid", name="pay", needs_approval=True, max_calls=1)
    with RequestContext() as ctx:
        with pytest.raises(Wait):
            await perform(pay, ctx, CALL, approve=raising(Wait()))
        assert (ctx.calls, ctx.usage.tool_calls) == ((), 0)
        await perform(pay, ctx, CALL, approve=lambda *_: True)
        assert await perform(pay, ctx, CALL, reserved=True) == "paid"
        assert ctx.usage.tool_calls == 1


async def test_a_run_goes_through_a_subclasss_own_invoke():
    log = []

    class Logged(Tool):
        async def invoke(self, ctx, arguments="", **options):
            log.append(self.name)
            return await super().invoke(ctx, arguments, **options)

    async def pay(key: CallKey):
        return key

    with RequestContext() as ctx:
        steps = {"took": lambda: log.append("took"), "started": lambda: log.append("started")}
        assert await perform(Logged(pay), ctx, CALL, key="k", **steps) == "k"
        await Logged(pay).invoke(ctx)
    assert log == ["pay", "took", "started", "pay"]


async def test_the_key_is_given_or_fresh_and_never_the_models():
    @tool(idempotent=True)
    async def pay(key: CallKey):
        return key

    with RequestContext() as ctx:
        keys = [await perform(pay, ctx, CALL, key=key) for key in ("k", None, None)]
        with pytest.raises(ToolError, match="key: Extra"):
            await pay.invoke(ctx, {"key": "forged"})
    assert (keys[0], len(set(keys)), {type(key) for key in keys}) == ("k", 3, {CallKey})
    assert (pay.parameters["properties"], pay.idempotent) == ({}, True)


@pytest.mark.parametrize(("per", "ran", "warned"), [("request", 2, 1), ("run", 10, 0)])
async def test_max_calls_counts_per_request_or_per_run(per, ran, warned, caplog):
    lookup = tool(lambda: "found", name="lookup", max_calls=2, per=per)
    agent = Agent(tools=[lookup], model=ScriptedModel([*[ToolCall("lookup")] * 3, "Done."]))
    with RequestContext() as ctx:
        await asyncio.gather(*(agent.run("Look.") for _ in range(5)))
    assert ctx.usage.tool_calls == ran
    assert (caplog.text.count("was skipped"), caplog.text.count('per="run"')) == (1, warned)


async def test_a_call_that_did_not_run_is_logged_once_for_each_request_with_no_content(caplog):
    async def send(text: str): ...

    for ctx in (
        RequestContext(),
        RequestContext(),
        RequestContext(budget=Budget(max_tool_calls=0)),
    ):
        for _ in range(3):
            with pytest.raises(ToolError):
                await tool(send, needs_approval=True).invoke(ctx, {"text": "secret"})
    logged = [(r.name, r.levelno, r.args[1]) for r in caplog.records]
    assert logged == [("ringfence", logging.WARNING, o) for o in ("denied", "denied", "skipped")]
    assert ctx.id in caplog.text
    assert "secret" not in caplog.text


def test_a_user_with_no_logging_sees_no_warning():
    code = (
        "import asyncio, ringfence as r\n"
        "try: asyncio.run(r.tool(lambda: 1, name='t', max_calls=0).invoke(r.RequestContext()))\n"
        "except r.ToolError: print('skipped')"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("skipped\n", "")


@pytest.mark.parametrize("options", [{"per": "turn"}, {"per": "run", "serial": True}])
def test_a_per_that_would_do_nothing_is_refused(options):
    with pytest.raises(UsageError, match="per"):
        tool(lambda: 1, name="t", **options)
