import threading

import httpx
import pytest

from ringfence.errors import UsageError
from ringfence.integrations.guard import OWNER, Guard, check_address


async def app(scope, receive, send):
    body = (await receive())["body"]
    await send({"type": "http.response.start", "status": 200})
    await send({"type": "http.response.body", "body": f"{scope.get(OWNER)}:".encode() + body})


async def post(headers=(), *, content=b"", path="/", peer="127.0.0.1", outer=None, **options):
    """One request, handed to the guard in memory."""
    transport = httpx.ASGITransport(outer or Guard(app, **options), client=(peer, 1))
    async with httpx.AsyncClient(transport=transport, base_url="http://localhost:8000") as client:
        return await client.post(path, headers=headers, content=content)


def by_key(headers):
    assert threading.current_thread() is not threading.main_thread()
    assert len(headers) == len(dict(headers))
    return {"k": "ada"}.get(headers.get("X-Key"))


async def by_key_async(headers):
    return {"k": "ada"}.get(headers.get("x-key"))


@pytest.mark.parametrize("host", ["localhost", "LOCALHOST:1", "127.0.0.1:80", "[::1]:8000"])
async def test_a_local_caller_needs_no_key(host):
    reply = await post({"Host": host, "Origin": f"https://{host}"}, content=b"hi")
    assert reply.text == "local:hi"


@pytest.mark.parametrize(
    "name", ["a.example", "localhost.a.example", "127.0.0.1.a.example", "localhost@a.example", ""]
)
async def test_a_rebound_name_is_refused(name):
    assert (await post({"Host": name})).status_code == 403
    assert (await post({"Origin": f"http://{name}"})).status_code == 403


@pytest.mark.parametrize("origins", [["null"], ["file://localhost"], ["http://localhost"] * 2])
async def test_odd_origins_are_refused_even_with_a_key(origins):
    headers = [("X-Key", "k"), *(("Origin", origin) for origin in origins)]
    assert (await post(headers, authenticate=by_key)).status_code == 403


async def test_a_listed_origin_may_call():
    reply = await post({"Origin": "https://app.example"}, origins=["https://App.example/"])
    assert reply.status_code == 200


async def test_another_machine_needs_authentication():
    assert (await post(peer="192.0.2.1")).status_code == 403
    assert (await post(peer="::ffff:127.0.0.1")).status_code == 200
    headers = {"Host": "a.example", "X-Key": "k"}
    assert (await post(headers, peer="192.0.2.1", authenticate=by_key)).text == "ada:"


@pytest.mark.parametrize("check", [by_key, by_key_async, lambda headers: by_key_async(headers)])
async def test_authenticate_names_the_owner(check):
    assert (await post({"x-key": "k"}, authenticate=check)).text == "ada:"
    refused = await post({"x-key": "wrong"}, authenticate=check)
    assert (refused.status_code, refused.headers["www-authenticate"]) == (401, "Bearer")


@pytest.mark.parametrize(
    ("check", "status"), [(lambda h: True, 500), (lambda h: h["secret"], 500), (lambda h: "", 401)]
)
async def test_a_faulty_authenticate_lets_nobody_in(check, status):
    reply = await post(authenticate=check)
    assert reply.status_code == status
    assert "secret" not in reply.text


async def test_a_public_path_has_no_owner():
    options = {"authenticate": by_key, "public_paths": ["/card"]}
    assert (await post(path="/card", **options)).text == "None:"
    assert (await post(path="/card/x", **options)).status_code == 401
    assert (await post({"Origin": "https://a.example"}, path="/card", **options)).status_code == 403


async def test_a_request_with_no_host_is_refused():
    async def hostless(scope, receive, send):
        await Guard(app)({**scope, "headers": []}, receive, send)

    assert (await post(outer=hostless)).status_code == 403


async def test_an_inner_guard_names_the_owner_itself():
    nested = Guard(Guard(app, authenticate=by_key))
    assert (await post({"X-Key": "k"}, outer=nested)).text == "ada:"


async def test_the_body_limit_counts_chunks():
    async def chunks(count):
        for _ in range(count):
            yield b"xx"

    assert (await post(content=chunks(2), max_body=4)).text == "local:xxxx"
    assert (await post(content=chunks(3), max_body=4)).status_code == 413


@pytest.mark.parametrize(
    ("kind", "expected"),
    [("http", []), ("websocket", ["websocket.close"]), ("lifespan", ["passed on"])],
)
async def test_what_is_not_a_whole_http_request(kind, expected):
    sent = []

    async def inner(scope, receive, send):
        await send({"type": "passed on"})

    async def receive():
        return {"type": "http.disconnect"}

    async def send(message):
        sent.append(message["type"])

    scope = {"type": kind, "path": "/", "headers": [(b"host", b"localhost")]}
    await Guard(inner)(scope, receive, send)
    assert sent == expected


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "a.example"])
def test_only_loopback_is_bound_without_authentication(host):
    check_address(host, by_key)
    check_address("::1", None)
    with pytest.raises(UsageError, match="--auth"):
        check_address(host, None)


@pytest.mark.parametrize(
    "options", [{"authenticate": "key"}, {"origins": "https://a.example"}, {"origins": ["*"]}]
)
def test_bad_options(options):
    with pytest.raises(UsageError, match=next(iter(options))):
        Guard(app, **options)
