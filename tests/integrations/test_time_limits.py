"""A limit that a signal raises ends the job, wherever in the event loop it lands."""

import asyncio
import pickle
import signal
import traceback

import pytest

from ringfence import Agent, RequestContext, ToolCall
from ringfence.integrations import job
from ringfence.models import ScriptedModel

pytestmark = pytest.mark.skipif(not hasattr(signal, "SIGUSR1"), reason="There is no SIGUSR1 here.")


class TimeIsUp(Exception):
    pass


@pytest.fixture(autouse=True)
def limit():
    def handler(*_):
        raise TimeIsUp("1 s")

    before = signal.signal(signal.SIGUSR1, handler)
    yield
    assert signal.signal(signal.SIGUSR1, before) is handler


async def in_a_tool():
    signal.raise_signal(signal.SIGUSR1)


async def swallowed():
    try:
        signal.raise_signal(signal.SIGUSR1)
    except Exception:
        return "carried on"


async def in_a_callback():
    asyncio.get_running_loop().call_soon(signal.raise_signal, signal.SIGUSR1)
    await asyncio.sleep(30)


async def in_a_sub_agent():
    await calling(in_a_tool).run("Go.")


def calling(fn):
    return Agent(tools=[fn], model=ScriptedModel([ToolCall(fn.__name__), "Done."]))


@pytest.mark.parametrize("where", [in_a_tool, swallowed, in_a_callback, in_a_sub_agent])
def test_the_job_can_catch_the_limit_and_run_again(where):
    @job
    def work(ctx):
        try:
            return calling(where).run_sync("Go.").output
        except TimeIsUp as error:
            back = pickle.loads(pickle.dumps(error))
            return repr(back), Agent(model=ScriptedModel(["Tidied."])).run_sync("Tidy.").output

    assert work(RequestContext().snapshot()) == ("TimeIsUp('1 s')", "Tidied.")


@pytest.mark.parametrize("in_loop", [True, False])
def test_the_scheduler_gets_its_own_exception(in_loop):
    inner = job(lambda ctx: calling(in_a_tool).run_sync("Go."))
    work = job(
        lambda ctx: inner(ctx.snapshot()) if in_loop else signal.raise_signal(signal.SIGUSR1)
    )
    with pytest.raises(TimeIsUp) as caught:
        work(RequestContext().snapshot())
    assert caught.type is TimeIsUp
    assert ("in_a_tool" in "".join(traceback.format_tb(caught.tb))) == in_loop
