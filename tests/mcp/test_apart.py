"""What owners, and one owner's calls, share of a connection, and what they never do."""

import asyncio
import gc
import threading
import weakref

from ringfence import RequestContext
from ringfence.mcp import McpServer
from ringfence.mcp.server import clients
from ringfence.store import open_store
from tests.mcp import served
from tests.mcp.hosted import oauth_app
from tests.mcp.support import names, sessions_only, until, use
from tests.mcp.test_hosted import PAGE, Accounts, Gateway, PerOwner, echo, managed, page, token


async def test_turns_that_ask_together_share_one_list():
    gateway, ada = Gateway(), RequestContext(owner="ada")
    async with managed(gateway, headers=token) as manager:
        gateway.seen.clear()
        gateway.queued["tools/list"] = [page("a")] * 5
        assert await asyncio.gather(*(names(manager, ada) for _ in range(5))) == [["a"]] * 5
    assert gateway.seen["tools/list"] == 1


async def test_calls_that_wait_for_room_open_one_link_which_keeps_no_request():
    gateway = Gateway(McpServer(served.echo).http_app(authenticate=served.by_token))
    async with managed(sessions_only(gateway), headers=token, max_connections=1) as manager:
        (tool,) = await manager.get_tools(RequestContext(owner="bo"))
        gateway.seen.clear()
        ada = RequestContext(owner="ada")
        calls = [tool.invoke(ada, {"text": "x"}) for _ in range(3)]
        assert await asyncio.gather(*calls) == ["x"] * 3
        assert gateway.seen["initialize"] == 1
        kept = weakref.ref(ada)
        del ada, calls
        await echo(manager)  # The SDK's stream holds the context of its last message.
        gc.collect()
        assert kept() is None


async def test_one_owners_two_keys_have_a_list_each():
    def key(ctx, server):
        return {"Authorization": f"Bearer key-{ctx.document}"}

    app = McpServer(PerOwner()).http_app(authenticate=served.by_token)
    async with managed(sessions_only(app), headers=key) as manager:
        for team in ("red", "blue"):
            ctx = RequestContext(owner="ada", document=team)
            assert await names(manager, ctx) == [f"only_{team}", "echo"]


async def test_an_owner_who_may_sign_in_never_uses_the_shared_session():
    gateway = Gateway()
    with open_store("memory:") as store:
        async with managed(sessions_only(gateway), oauth=oauth_app(store)) as manager:
            assert [await echo(manager, owner) for owner in ("ada", "bo", "ada")] == ["x"] * 3
    assert gateway.seen["initialize"] == 3


async def test_an_owners_page_is_not_reported_to_everyone(caplog):
    accounts = Accounts()
    accounts.guards_list = True
    async with accounts.managed("list", headers=token) as manager:
        assert await names(manager, RequestContext(owner="ada")) == []
        assert "Pass sign_in=" in manager.failures["p"]
    assert PAGE not in caplog.text


async def test_one_owners_blocked_tools_leave_a_thread_for_another(monkeypatch):
    monkeypatch.setattr(clients, "MAX_THREADS", 4)
    inside, release = [], threading.Event()

    def hold(ctx: RequestContext):
        inside.append(ctx.owner)
        return ctx.owner == "bo" or release.wait(30)

    def call(owner):
        return use(manager, RequestContext(owner=owner), "mcp__p__hold")

    app = McpServer(hold).http_app(authenticate=served.by_token)
    async with managed(app, headers=token) as manager:
        flood = asyncio.gather(*map(call, ["ada"] * 4))
        try:
            await until(lambda: len(inside) == 4)
            assert await asyncio.wait_for(call("bo"), 15) == "true"
        finally:
            release.set()
            await flood
