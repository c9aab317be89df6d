import asyncio
import gc
import json
import os
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from math import inf

import psutil
import pytest

from ringfence import Agent, PromptCache, RequestContext, ToolCall, ToolError
from ringfence._runtime import host
from ringfence.errors import ContextClosedError, LimitError, UsageError
from ringfence.mcp import McpManager
from ringfence.mcp.client import connection, listing
from ringfence.mcp.client.transport import Caller
from ringfence.models import ScriptedModel
from tests.mcp.support import plain, until, use


@pytest.fixture
def ctx():
    made = RequestContext(owner="ada")
    yield made
    made.close()


@pytest.fixture
def manager():
    with McpManager({"p": plain()}) as manager:
        yield manager


async def who(manager, ctx, server="p"):
    return json.loads(await use(manager, ctx, f"mcp__{server}__who"))


async def holding(manager, ctx, count):
    async def check():
        return await use(manager, ctx, "mcp__p__held") == str(count)

    await until(check)


async def test_managers_close_in_the_order_they_opened_and_leave_no_process(ctx):
    first, second = McpManager({"p": plain("stubborn")}), McpManager({"p": plain()})
    pids = [(await who(each, ctx))["pid"] for each in (first, second)]
    await first.aclose()
    assert [psutil.pid_exists(pid) for pid in pids] == [False, True]
    second.close()
    second.close()
    assert not psutil.pid_exists(pids[1])
    with pytest.raises(UsageError, match="closed"):
        await second.get_tools(ctx)
    with pytest.raises(UsageError, match="closed"), second:
        pass
    with pytest.raises(UsageError, match="closed"):
        await second.__aenter__()


def test_a_manager_that_is_never_closed_stops_its_servers_at_exit():
    program = f"""
import psutil
from ringfence.mcp import McpManager
McpManager({json.dumps({"p": plain("stubborn")}, default=str)}).__enter__()
print(psutil.Process().children()[0].pid)
"""
    done = subprocess.run([sys.executable, "-c", program], stdout=subprocess.PIPE, check=True)
    assert not psutil.pid_exists(int(done.stdout))


async def test_a_call_that_kills_its_server_is_not_repeated(manager, ctx, tmp_path):
    before = await who(manager, ctx)
    with pytest.raises(ToolError, match="outcome unknown"):
        await use(manager, ctx, "mcp__p__die", text=str(tmp_path / "log"))
    after = await asyncio.gather(*(who(manager, ctx) for _ in range(5)))
    assert len({each["pid"] for each in after} - {before["pid"]}) == 1
    assert (tmp_path / "log").read_text() == "ran\n"


async def test_a_server_that_dies_while_idle_costs_no_call(manager, ctx):
    tool = next(t for t in await manager.get_tools(ctx) if t.name == "mcp__p__who")
    psutil.Process(json.loads(await tool.invoke(ctx))["pid"]).kill()
    await until(lambda: not manager._servers[0].links)
    answers = await asyncio.gather(*(tool.invoke(ctx) for _ in range(5)))
    assert len({json.loads(each)["pid"] for each in answers}) == 1


async def test_servers_that_fail_are_reported_and_the_rest_work(ctx, caplog, tmp_path):
    servers = {
        "p": plain(),
        "absent": {"command": str(tmp_path / "absent")},
        "crashes": {"command": sys.executable, "args": ["-SE", "-c", ""]},
        "endless": plain("endless"),
        "brittle": plain("brittle"),
        "toolless": plain("toolless"),
    }
    async with McpManager(servers) as manager:
        names = {tool.name.split("__")[1] for tool in await manager.get_tools(ctx)}
        assert names == {"p", "brittle"}
        assert list(manager.failures) == ["absent", "crashes", "endless"]
        assert "No such file" in manager.failures["absent"]
        assert "over 100 pages" in manager.failures["endless"]
        assert sorted(caplog.messages) == sorted(manager.failures.values())


async def test_a_silent_server_holds_up_only_the_first_turn(ctx, monkeypatch):
    monkeypatch.setattr(connection, "RETRY_SECONDS", 0)
    async with McpManager({"p": plain("silent")}, connect_timeout=0.2) as manager:
        assert "did not answer within 0.2 s" in manager.failures["p"]
        manager._servers[0].timeout = 1000
        assert await manager.get_tools(ctx) == ()
        await until(lambda: manager._servers[0].links)
        assert await manager.get_tools(ctx) == ()


async def test_a_server_that_comes_back_is_used_again(ctx, monkeypatch, tmp_path):
    monkeypatch.setattr(connection, "RETRY_SECONDS", 0)
    folder = tmp_path / "later"
    async with McpManager({"p": plain(cwd=folder)}) as manager:
        assert manager.failures
        folder.mkdir()
        await until(lambda: manager.get_tools(ctx))
        assert not manager.failures
        tools = {tool.name: tool for tool in await manager.get_tools(ctx)}
        folder.rmdir()
        with pytest.raises(ToolError, match="outcome unknown"):
            await tools["mcp__p__die"].invoke(ctx, {"text": os.devnull})
        with pytest.raises(ToolError, match="nothing ran"):
            await tools["mcp__p__echo"].invoke(ctx)


async def test_a_server_that_has_stopped_answering_is_replaced(manager, ctx, monkeypatch):
    monkeypatch.setattr(connection, "RETRY_SECONDS", 0)
    ((server, owners),) = manager._owners.items()
    (link,) = server.links
    await use(manager, ctx, "mcp__p__grow", text="hang")
    server.timeout = 0.01
    assert len(await manager.get_tools(ctx)) == 7
    assert "keeps its last list" in manager.failures["p"]
    assert link.alive  # It may only be busy, and a restart would lose its state.
    await asyncio.wrap_future(manager._host.submit(owners.shared.refresh, inf, Caller()))
    assert not link.alive
    server.timeout = 30

    async def recovered():
        return await manager.get_tools(ctx) and not manager.failures

    await until(recovered)


async def test_one_requests_bad_meta_does_not_break_the_shared_connection(ctx):
    async with McpManager({"p": plain()}, meta=lambda ctx, _: {"owner": ctx.owner}) as manager:
        before = await who(manager, ctx)
        with pytest.raises(UsageError, match="meta must return"):
            await who(manager, RequestContext(owner="\udc80"))
        assert await who(manager, ctx) == before


async def test_a_changed_list_shows_on_the_next_turn(manager):
    def last_tool(request):
        return ToolCall(request.tools[-1].name, {"text": "from the new tool"})

    steps = [ToolCall("mcp__p__grow", {"text": "new.tool"}), last_tool, "done"]
    agent = Agent("Be brief.", tools=[manager], model=ScriptedModel(steps))
    result = await agent.run("go", ctx=RequestContext(prompt_cache=PromptCache()))
    assert result.messages[3].tool_calls[0].name.startswith("mcp__p__new_tool-")
    assert result.messages[4].content == "from the new tool"


async def test_the_list_is_fetched_once_for_each_change(manager, ctx):
    assert (await who(manager, ctx))["lists"] == 1
    await use(manager, ctx, "mcp__p__grow", text="more")
    lists = await asyncio.gather(*(manager.get_tools(ctx) for _ in range(20)))
    assert {len(tools) for tools in lists} == {8}
    assert (await who(manager, ctx))["lists"] == 2


async def test_an_old_list_is_checked_and_keeps_its_tools(ctx, monkeypatch):
    monkeypatch.setattr(listing, "LIST_SECONDS", 0)
    async with McpManager({"p": plain()}) as manager:
        assert await manager.get_tools(ctx) == await manager.get_tools(ctx)
        assert (await who(manager, ctx))["lists"] == 4


async def test_limits_approval_and_filters_are_those_of_local_tools(ctx, caplog):
    limits = {
        "mcp__my.p__*": {"needs_approval": True},
        "*echo": {"needs_approval": False, "max_calls": 1},
        "mcp__typo__*": {"serial": True},
    }
    async with McpManager({"my.p": plain()}, limits=limits) as manager:
        echo, who, grow, *_ = (tool.name for tool in await manager.get_tools(ctx))
        calls = [ToolCall(echo, {"text": text}) for text in (1, "first", "second")]
        agent = Agent(
            tools=[manager],
            model=ScriptedModel([[*calls, ToolCall(who), ToolCall(grow)], "done"]),
            tool_filter=lambda ctx, tool: tool.name != grow,
        )
        results = [m.content for m in (await agent.run("go", ctx=ctx)).messages[2:-1]]
    expected = ["Bad arguments", "first", "skipped", "denied", "There is no tool"]
    assert all(part in text for part, text in zip(expected, results, strict=True))
    assert caplog.messages[0] == "No MCP tool matches 'mcp__typo__*' in limits. Check its spelling."
    assert caplog.text.count("No MCP tool") == 1


async def test_a_cancelled_or_late_call_is_cancelled_at_the_server(manager, ctx):
    task = asyncio.create_task(use(manager, ctx, "mcp__p__hold"))
    await holding(manager, ctx, 1)
    task.cancel()
    await holding(manager, ctx, 0)
    async with McpManager({"p": plain()}, limits={"*hold": {"timeout": 0.05}}) as hasty:
        with pytest.raises(ToolError, match="timed out"):
            await use(hasty, ctx, "mcp__p__hold")
        await holding(hasty, ctx, 0)


async def test_closing_fails_a_call_without_cancelling_its_caller(manager, ctx):
    task = asyncio.create_task(use(manager, ctx, "mcp__p__hold"))
    await holding(manager, ctx, 1)
    await manager.aclose()
    with pytest.raises(ToolError, match="outcome unknown"):
        await task


async def test_errors_and_large_messages_come_through(manager, ctx):
    with pytest.raises(ToolError, match=r"answered with an error: not \[2Jtoday"):
        await use(manager, ctx, "mcp__p__refuse")
    with pytest.raises(ToolError, match="not a tool's result; outcome unknown"):
        await use(manager, ctx, "mcp__p__echo", text="garble")
    text = "é\u2028x" * 400_000
    assert await use(manager, ctx, "mcp__p__echo", text=text) == text
    assert (await who(manager, ctx))["meta"] is None


def test_threads_that_start_it_together_share_one_server_as_themselves(monkeypatch):
    together, second_loop = threading.Barrier(8), threading.Barrier(2)

    class Counted(threading.Thread):
        def start(self):
            started.append(self)
            super().start()

    def new_loop(make=asyncio.new_event_loop):
        with suppress(threading.BrokenBarrierError):
            second_loop.wait(0.2)  # Met only if two threads get in at once.
        return make()

    async def meta(ctx, server):
        return {"caller": f"{ctx.owner}@{server}"}

    def work(number):
        together.wait()
        return asyncio.run(who(manager, RequestContext(owner=f"u{number}")))

    started = []
    monkeypatch.setattr(host, "Thread", Counted)
    monkeypatch.setattr(asyncio, "new_event_loop", new_loop)
    manager = McpManager({"p": plain()}, meta=meta, headers=lambda *_: 1 / 0)
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(work, range(8)))
    manager.close()
    assert [each["meta"]["caller"] for each in answers] == [f"u{n}@p" for n in range(8)]
    assert len({each["pid"] for each in answers}) == len(started) == 1


async def test_a_connection_does_not_keep_the_request_that_opened_it():
    manager = McpManager({"p": plain()})

    async def open_it():
        async with RequestContext(owner="ada") as ctx:
            await who(manager, ctx)
        return weakref.ref(ctx)

    opener = await asyncio.create_task(open_it())
    await who(manager, RequestContext())
    gc.collect()
    assert opener() is None
    await manager.aclose()


async def test_each_request_can_have_a_process_of_its_own(ctx):
    async with McpManager({"p": plain(perRequest=True)}) as manager:
        async with RequestContext(owner="ada") as other:
            await use(manager, other, "mcp__p__grow", text="mine")
            theirs = await manager.get_tools(other)
            with other.child() as child:
                pid = (await who(manager, child))["pid"]
            assert (await who(manager, other))["pid"] == pid
            assert len(await manager.get_tools(ctx)) == len(theirs) - 1
            assert json.loads(await theirs[1].invoke(ctx))["pid"] != pid
        assert not psutil.pid_exists(pid)
        with pytest.raises(ContextClosedError):
            await manager.get_tools(other)
        pid = (await who(manager, ctx))["pid"]
    assert not psutil.pid_exists(pid)


def test_a_sync_request_closes_its_process_too():
    with McpManager({"p": plain(perRequest=True)}) as manager:
        with RequestContext() as ctx:
            pid = asyncio.run(who(manager, ctx))["pid"]
        assert not psutil.pid_exists(pid)


async def test_requests_wait_for_a_free_connection_but_not_for_ever(ctx):
    async with McpManager({"p": plain(perRequest=True)}, max_connections=1) as manager:
        first, second, leaver = RequestContext(), RequestContext(), RequestContext()
        await manager.get_tools(first)
        waiting = [asyncio.create_task(manager.get_tools(each)) for each in (leaver, second)]
        await until(lambda: manager._servers[0]._waiting == 2)
        await leaver.aclose()
        await first.aclose()
        assert [len(tools) for tools in await asyncio.gather(*waiting)] == [0, 7]
        assert not manager.failures
        manager._servers[0].timeout = 0.01
        with pytest.raises(LimitError, match="max_connections"):
            await manager.get_tools(ctx)


async def test_a_forked_child_is_told_to_make_its_own(manager, ctx, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(host, "getpid", lambda: -1)
        with pytest.raises(UsageError, match="fork"):
            await manager.get_tools(ctx)


async def test_a_start_that_is_cut_short_leaves_no_process():
    before = psutil.Process().children()
    entering = asyncio.create_task(McpManager({"p": plain("silent")}).__aenter__())
    await until(lambda: set(psutil.Process().children()) - set(before))
    entering.cancel()
    await asyncio.wait([entering])
    assert set(psutil.Process().children()) <= set(before)


def test_a_link_closed_in_mid_spawn_still_reaps_its_process(monkeypatch):
    manager, spawned = McpManager({"p": plain()}), []

    class Interrupted(subprocess.Popen):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            spawned.append(self)
            next(iter(manager._servers[0].links)).close()

    monkeypatch.setattr(subprocess, "Popen", Interrupted)
    with manager:
        assert "it was closed" in manager.failures["p"]
    assert [process.returncode for process in spawned] == [0]


def test_a_close_that_meets_the_start_still_stops_it(monkeypatch):
    manager = McpManager({"p": plain()})
    closer = threading.Thread(target=manager.close)

    def new_loop(make=asyncio.new_event_loop):
        closer.start()
        closer.join(0.1)  # It gets through only if nothing makes it wait.
        return make()

    monkeypatch.setattr(asyncio, "new_event_loop", new_loop)
    manager.__enter__()
    closer.join()
    assert not manager._host._shift.thread.is_alive()


async def test_a_requests_waiting_calls_share_one_slot(ctx):
    async with McpManager({"p": plain(perRequest=True)}, max_connections=1) as manager:
        async with RequestContext() as first:
            tool = (await manager.get_tools(first))[1]
            calls = asyncio.gather(*(tool.invoke(ctx) for _ in range(3)))
            await who(manager, first)
        assert len({json.loads(each)["pid"] for each in await calls}) == 1
