"""Owners sign in to a hosted server, and their tokens stay their own."""

import asyncio
import json
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from subprocess import PIPE
from types import SimpleNamespace

import httpx2
import pytest
from mcp.client.oauth import AuthContext, StoreKey
from starlette.applications import Starlette
from starlette.routing import Mount

from ringfence import RequestContext, ToolError
from ringfence.errors import StoreError, UsageError
from ringfence.mcp import McpManager, McpServer, TokenStore
from ringfence.mcp.client import connection, tokens
from ringfence.store import Write, open_store
from tests.mcp import served
from tests.mcp.hosted import hosted, oauth_app
from tests.mcp.support import HELLO, names, on_loopback, sessions_only, use

ROOT = Path(__file__).parents[2]
both_revisions = pytest.mark.parametrize("wrap", [lambda a: a, sessions_only], ids=["2026", "2025"])


@pytest.fixture
def store():
    with open_store("memory:") as store:
        yield store


@pytest.fixture
def host():
    with hosted() as host:
        yield host


def worker(host, store, pages=None, url=None, **options):
    """With a list, it notes each page. Without one, the owner signs in at once."""

    async def sign_in(ctx, server, url):
        if pages is not None:
            return pages.append((ctx.owner, server, url))
        await manager.finish_sign_in(ctx, await host.browse(url, ctx.owner))
        return True

    options = {"sign_in": sign_in, "meta": lambda ctx, _: {"owner": ctx.owner}, **options}
    manager = McpManager({"h": {"url": url or host.url}}, oauth=oauth_app(store), **options)
    return manager


async def who(manager, owner, tool="who"):
    return json.loads(await use(manager, RequestContext(owner=owner), f"mcp__h__{tool}"))


@both_revisions
async def test_two_owners_keep_their_tools_and_tokens_across_a_refresh(store, wrap, caplog):
    owners = ["ada", "bo"]
    with hosted(wrap) as host:
        async with worker(host, store) as one, worker(host, store) as two:
            for owner in owners:
                listed = await names(one, RequestContext(owner=owner))
                assert listed == ["who", "write", f"only_{owner}"]
            await asyncio.gather(*(who(two, owner) for owner in owners))
            host.access.clear()
            calls = [(manager, owner) for manager in (one, two) for owner in owners] * 5
            answers = await asyncio.gather(*(who(*call) for call in calls))
            assert one.failures == two.failures == {}
    assert answers == [[owner, owner] for _, owner in calls]
    assert sorted(host.refreshed) == owners
    in_session = {(session, token.partition(".")[0]) for token, session in host.sent if session}
    assert len(in_session) == len(dict(in_session))
    assert not [record for record in caplog.records if record.name == "ringfence"]


async def test_the_page_reaches_the_application_once_and_any_worker_finishes(host, store):
    pages, ada, bo = [], RequestContext(owner="ada"), RequestContext(owner="bo")
    async with worker(host, store, pages) as one, worker(host, store, pages) as two:
        assert await asyncio.gather(*(one.get_tools(ada) for _ in range(5))) == [()] * 5
        assert await one.get_tools(ada) == ()
        ((owner, server, url),) = pages
        assert (owner, server, one.failures) == ("ada", "h", {})
        back = await host.browse(url, "ada")
        with pytest.raises(UsageError, match="sign-in failed"):
            await two.finish_sign_in(bo, back)
        with pytest.raises(UsageError, match="owner"):
            await two.finish_sign_in(RequestContext(), back)
        await two.finish_sign_in(ada, back)
        assert "only_ada" in await names(one, ada)
        assert await one.get_tools(bo) == await one.get_tools(RequestContext()) == ()
        assert [owner for owner, *_ in pages] == ["ada", "bo"]
        assert "HTTP 401" in one.failures["h"]


@both_revisions
async def test_an_erased_owners_token_is_not_sent_again(store, wrap):
    with hosted(wrap) as host:
        async with worker(host, store) as first:
            await asyncio.gather(who(first, "ada"), who(first, "bo"))
        async with worker(host, store, []) as manager:
            tool, *_ = await manager.get_tools(RequestContext(owner="ada"))
            await tool.invoke(RequestContext(owner="ada"))
            store.erase("ada")
            host.sent.clear()
            with pytest.raises(ToolError, match="needs the user to sign in"):
                await tool.invoke(RequestContext(owner="ada"))
            assert await manager.get_tools(RequestContext(owner="ada")) == ()
            assert await who(manager, "bo") == ["bo", "bo"]
    assert not [token for token, _ in host.sent if token.startswith("ada.")]


async def test_processes_on_sqlite_refresh_once_export_no_token_and_obey_an_erase(host, tmp_path):
    async def ask(owner):
        for process in processes:
            process.stdin.write(f"{owner}\n".encode())
        return [json.loads(await process.stdout.readline()) for process in processes]

    with open_store(url := f"sqlite:///{tmp_path}/db") as store:
        async with worker(host, store) as manager:
            await asyncio.gather(who(manager, "ada"), who(manager, "bo"))
        start = partial(asyncio.create_subprocess_exec, stdin=PIPE, stdout=PIPE, cwd=ROOT)
        command = (sys.executable, "-m", "tests.mcp.hosted", url, host.url)
        processes = [await start(*command) for _ in range(2)]
        try:
            assert await ask("ada") == [["ada"] * 5] * 2
            host.access.clear()
            assert await ask("ada") == [["ada"] * 5] * 2
            assert host.refreshed == ["ada"]
            assert store.list("ada", tokens.KIND)
            assert store.export("ada")["records"] == []
            store.erase("ada")
            assert await ask("ada") == [[], []]
            assert await ask("bo") == [["bo"] * 5] * 2
            assert store.list("ada", tokens.KIND) == []
        finally:
            for process in processes:
                process.stdin.close()
                await process.wait()


async def test_a_call_that_needs_another_scope_asks_for_it(host, store):
    async with worker(host, store) as manager:
        await who(manager, "ada")
        async with worker(host, store, sign_in=None) as silent:
            with pytest.raises(ToolError, match=r"scope write.*open http\S+scope=read\+write"):
                await who(silent, "ada", "write")
            assert await silent.get_tools(RequestContext(owner="bo")) == ()
            assert "Pass sign_in=" in silent.failures["h"]
        assert await who(manager, "ada", "write") == ["ada", "ada"]


async def test_a_store_that_is_down_keeps_the_tools_and_names_the_cause(host, store):
    async with worker(host, store) as manager:
        await who(manager, "ada")
        store.close()
        with pytest.raises(ToolError, match="nothing ran: The OAuth store failed with StoreError"):
            await who(manager, "ada")


async def test_a_server_without_oauth_is_reported_and_a_key_is_not_replaced(store, monkeypatch):
    monkeypatch.setattr(connection, "RETRY_SECONDS", 0)

    def key(ctx, server):
        return {"authorization": "Bearer key-ada"} if ctx.owner == "ada" else None

    with on_loopback(McpServer(served.echo).http_app(authenticate=served.by_token)) as url:
        async with worker(None, store, [], url, headers=key) as manager:
            (echo,) = await manager.get_tools(RequestContext(owner="ada"))
            assert await manager.get_tools(RequestContext(owner="bo")) == ()
            assert "Pre-register a client" in manager.failures["h"]
            with pytest.raises(ToolError, match=r"nothing ran: .*Pre-register"):
                await echo.invoke(RequestContext(owner="bo"), {"text": ""})


@pytest.mark.parametrize("mount", ["", "/tools"])
async def test_an_oauth_client_finds_where_to_sign_in_to_our_server(host, store, mount):
    def authenticate(headers):
        token = host.access.get(headers.get("authorization", "").removeprefix("Bearer "))
        return token and token.subject

    oauth = {"authorization_servers": [host.issuer], "scopes_supported": ["read"]}
    app = McpServer(served.swap, oauth=oauth).http_app(authenticate=authenticate)
    with on_loopback(Starlette(routes=[Mount(mount, app)]) if mount else app) as url:
        url = url.replace("/mcp", f"{mount}/mcp")
        async with worker(host, store, url=url) as manager:
            answer = await use(manager, RequestContext(owner="ada"), "mcp__h__swap", document="a")
    assert json.loads(answer)["owner"] == "ada"
    assert [(token.resource, token.scopes) for token in host.access.values()] == [(url, ["read"])]


async def test_our_servers_public_address_is_the_one_that_it_is_given():
    oauth = {"authorization_servers": ["https://login.example"]}
    public = {**oauth, "resource": "https://tools.example/mcp"}
    where = "https://tools.example/.well-known/oauth-protected-resource/mcp"

    def client(oauth):
        app = McpServer(served.echo, oauth=oauth).http_app(authenticate=served.by_token)
        return httpx2.AsyncClient(transport=httpx2.ASGITransport(app), base_url="http://inner")

    async with client(public) as http:
        reply = await http.post("/mcp", json=HELLO, headers={"Authorization": "Bearer old"})
        challenge = f'Bearer resource_metadata="{where}", error="invalid_token"'
        assert (reply.status_code, reply.headers["www-authenticate"]) == (401, challenge)
        assert public.items() <= (await http.get(where)).json().items()
    async with client(oauth) as http:
        assert (await http.post("/mcp", headers={"Host": 'a", scope="b'})).status_code == 400
    for bad in ("https://login.example", {}, {**oauth, "scopes_supported": ['a"b']}):
        with pytest.raises(UsageError, match="oauth"):
            McpServer(served.echo, oauth=bad)


def token_key(owner="ada"):
    context = AuthContext(server_url="https://tracker.example/mcp", user_id=owner)
    return StoreKey(kind="tokens", context=context)


def test_of_two_workers_that_swap_one_token_only_one_wins(store, monkeypatch):
    both_read, get = threading.Barrier(2), store.get

    def swap(value):
        return asyncio.run(TokenStore(store).compare_and_set(token_key(), None, value, None))

    monkeypatch.setattr(store, "get", lambda *key: (get(*key), both_read.wait(30))[0])
    with ThreadPoolExecutor(2) as pool:
        assert sorted(pool.map(swap, "ab")) == [False, True]


async def test_unfinished_sign_ins_expire_and_are_bounded(store, monkeypatch):
    monkeypatch.setattr(tokens, "MAX_PENDING", 3)
    kept = TokenStore(store)
    keys = [StoreKey(kind="pending_authorization", id=str(n)) for n in range(6)]
    with RequestContext(owner="ada"):
        for n, key in enumerate(keys[:5]):
            assert await kept.compare_and_set(key, None, str(n), 60 + n)
        assert not await kept.compare_and_set(keys[4], "other", "new", None)
        assert [await kept.get(key) for key in keys] == [None, None, "2", "3", "4", None]
        later = SimpleNamespace(time=lambda: time.time() + 100)
        monkeypatch.setattr(tokens, "time", later)
        assert await kept.get(keys[4]) is None
        await kept.compare_and_set(keys[5], None, "5", 60)
    assert len(store.list("ada", tokens.KIND)) == 1
    with pytest.raises(UsageError, match="open_store"):
        TokenStore("memory:")


async def test_a_stored_token_of_format_1_opens_and_a_later_one_is_refused(store):
    saved = json.loads((Path(__file__).parents[1] / "formats/oauth-token-1.json").read_text())
    store.write("ada", Write(**saved))
    auth = oauth_app(store).auth("https://tracker.example/mcp", user_id="ada")
    assert await auth.get_access_token() == "example"
    store.write("ada", Write(saved["kind"], saved["id"], {"format": 2}))
    with pytest.raises(StoreError, match="newer release"):
        await TokenStore(store).get(token_key())
