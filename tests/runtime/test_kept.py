"""A thread keeps its event loop between sync runs, and nothing else."""

import asyncio
import gc
import importlib.util
import os
import signal
import socket
import subprocess
import sys
import threading
import weakref
from contextvars import ContextVar

import httpx
import pytest

from ringfence import Agent, RequestContext, ToolCall
from ringfence._runtime import kept as kept_module
from ringfence._runtime.loops import run_blocking
from ringfence.models import ScriptedModel
from tests.context.kit import finishes, in_fork
from tests.models.server import FakeServer, Turn
from tests.support import missing

who = ContextVar("who", default=None)


async def loop():
    return asyncio.get_running_loop()


def echo(request):
    return Turn(request.json["messages"][-1]["content"])


def test_connections_are_reused_and_close_with_their_thread():
    with FakeServer(echo) as server:
        agent, kept = Agent(model=server.model("openai")), []

        def job():
            kept.extend(agent.run_sync(text).output for text in "abc")
            kept.append(run_blocking(loop()))

        thread = threading.Thread(target=job)
        thread.start()
        thread.join(30)
        assert (kept[:3], kept[3].is_closed()) == (list("abc"), True)
        assert len({request.connection for request in server.requests}) == 1
        assert "Dummy" not in repr(threading.enumerate())


def test_a_tool_can_keep_one_http_client():
    with FakeServer(Turn("hi")) as server:
        client = httpx.AsyncClient(trust_env=False)

        async def fetch() -> int:
            return (await client.post(f"{server.url}/chat/completions", json={})).status_code

        agent = Agent(tools=[fetch], model=ScriptedModel([ToolCall("fetch"), "Done"]))
        assert [agent.run_sync("Go").messages[2].content for _ in range(4)] == ["200"] * 4
        run_blocking(client.aclose())


def test_a_forked_child_neither_uses_nor_closes_its_parents_connections():
    with FakeServer(echo) as server:
        agent = Agent(model=server.model("openai", max_retries=0))
        agent.run_sync("parent")
        for name in ("first", "second"):
            assert in_fork(lambda n=name: agent.run_sync(n).output == n and gc.collect() >= 0)
        assert agent.run_sync("parent").output == "parent"
        # It is woken through its selector, which a careless child would have emptied.
        assert run_blocking(asyncio.wait_for(asyncio.to_thread(int), 10)) == 0
        used = [request.connection for request in server.requests]
        assert (used[0] == used[3], len(set(used))) == (True, 3)


def test_nothing_of_one_run_reaches_the_next():
    log, held = [], []

    async def pages():
        try:
            yield
        finally:
            log.append("generator")

    async def background():
        try:
            await asyncio.sleep(600)
        finally:
            log.append("task")

    async def first():
        who.set("ada")
        held.extend([asyncio.create_task(background()), pages()])
        await anext(held[1])
        running = asyncio.get_running_loop()
        await running.run_in_executor(None, who.set, "ada")
        running.add_signal_handler(signal.SIGUSR1, log.append, "signal")
        held.append(running.call_later(600, log.append, "timer"))
        return running

    async def second():
        running = asyncio.get_running_loop()
        return running, who.get(), await running.run_in_executor(None, who.get)

    kept = run_blocking(first())
    assert (log, signal.getsignal(signal.SIGUSR1)) == (["task", "generator"], signal.SIG_DFL)
    assert (run_blocking(second()), len(log)) == ((kept, None, None), 2)
    assert held[2].cancelled()


def test_a_run_knows_at_once_of_a_connection_that_closed_while_the_loop_stood_still():
    ours, theirs = socket.socketpair()
    reader, writer = run_blocking(asyncio.open_connection(sock=ours))
    theirs.close()

    async def look():
        writer.close()
        return reader.at_eof()

    assert run_blocking(look())


def test_a_loop_is_closed_even_if_no_thread_is_left(monkeypatch):
    def refuse(*_):
        raise RuntimeError

    monkeypatch.setattr(kept_module, "start_new_thread", refuse)
    (kept := kept_module.KeptLoop()).close()
    assert kept.loop.is_closed()


def test_the_loop_keeps_no_request_alive():
    with FakeServer(echo) as server:
        agent = Agent(model=server.model("openai"))
        with RequestContext(owner="ada") as ctx:
            agent.run_sync("Hi")
        gone = weakref.ref(ctx)
        del ctx
        gc.collect()
        assert gone() is None


def test_a_loop_whose_settings_a_run_changed_is_not_kept():
    async def meddle():
        (running := asyncio.get_running_loop()).set_exception_handler(print)
        return running

    assert run_blocking(meddle()).is_closed()
    assert run_blocking(loop()).get_exception_handler() is None


def test_a_leftover_that_fails_is_logged(caplog):
    async def stubborn():
        try:
            await asyncio.sleep(600)
        finally:
            raise KeyError("late")

    async def main():
        task = asyncio.create_task(stubborn())
        await asyncio.sleep(0)
        return task

    run_blocking(main())
    assert "left behind" in caplog.text


def test_ctrl_c_cancels_the_run_and_the_next_one_works():
    log = []

    async def main():
        try:
            os.kill(os.getpid(), signal.SIGINT)
            await asyncio.sleep(600)
        finally:
            log.append("cleaned")

    with pytest.raises(KeyboardInterrupt):
        run_blocking(main())
    assert (log, finishes(lambda: run_blocking(asyncio.sleep(0, 1)))) == (["cleaned"], 1)
    assert run_blocking(asyncio.sleep(0, 2)) == 2


def python(code):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=90)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def test_a_forked_child_that_exits_in_the_usual_way_leaves_the_parents_loop_working():
    code = """
import asyncio, os, sys, warnings
from ringfence._runtime.loops import run_blocking
warnings.simplefilter("error", ResourceWarning)
run_blocking(asyncio.sleep(0))
if not os.fork():
    warnings.simplefilter("ignore")
    sys.exit()
os.wait()
print(run_blocking(asyncio.to_thread(str, "woken")))
"""
    assert python(code) == "woken\n"


def test_greenlets_are_told_why_they_cannot_run_at_once():
    if importlib.util.find_spec("gevent") is None:
        missing("gevent is not installed")
    code = """
from gevent import monkey; monkey.patch_all()
import asyncio, gevent
from ringfence import Agent, ToolCall
from ringfence.errors import UsageError
from ringfence.models import ScriptedModel

refused = []

async def nap() -> None:
    while not refused:
        await asyncio.sleep(0.005)

def ask():
    try:
        return agent.run_sync("Go").output
    except UsageError as error:
        refused.append(error)
        return "gevent" in str(error)

agent = Agent(tools=[nap], model=ScriptedModel([ToolCall("nap"), "Done"]))
print([g.get() for g in [gevent.spawn(ask), gevent.spawn(ask)]], gevent.spawn(ask).get())
"""
    assert python(code) == "['Done', True] Done\n"
