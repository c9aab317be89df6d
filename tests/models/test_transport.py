import asyncio
import logging
import time
import traceback
from email.utils import formatdate
from urllib.parse import quote

import pytest

from ringfence.errors import ModelError, UsageError
from ringfence.models import ModelSettings, OpenAIModel, failures
from ringfence.models.failures import Failure
from ringfence.models.formats import frames
from tests.clock import steady
from tests.models import server as fake
from tests.models.asking import Watcher, ask
from tests.models.server import KEY, FakeServer, Raw, Turn, chunk, error
from tests.support import free_port

TEXT = "The whole answer, at some length."


def half(wire, end):
    return Raw(fake.sse(Turn(TEXT).events(wire)[:5]), end=end)


@pytest.mark.parametrize(
    "fault",
    [
        *map(error, (408, 409, 429, 500, 503, 529)),
        Raw(b"<html><title>Bad Gateway</title></html>", 502),
        Raw(b"half an err", 500, end="close"),
        Raw(status=None, end="reset"),
        Raw(status=None, end="close"),
        Raw(b""),
        Raw(b": waiting\n\n"),
        Raw(b"data: {nonsense\n\n"),
        Raw(b"data: [DONE]\n\n"),
        Raw(b'data: {"error": "out of memory"}\n\n'),
        Raw(b'data: {"type": "error", "error": {"type": "overloaded_error"}}\n\n'),
    ],
)
async def test_a_passing_fault_is_retried_with_the_same_request(server, wire, fault):
    server.play(fault, fault, Turn(TEXT))
    watcher = Watcher()
    reply = await ask(server.model(wire), emit=watcher)
    assert reply.message.content == watcher.shown() == TEXT
    assert [request.body for request in server.requests] == [server.requests[0].body] * 3


@pytest.mark.parametrize("retries", [0, 2])
async def test_retries_are_bounded(server, wire, retries):
    server.play(error(529, "Overloaded"))
    with pytest.raises(ModelError, match=r"answered 529.*: Overloaded\. Try again") as caught:
        await ask(server.model(wire, max_retries=retries))
    assert (caught.value.status, len(server.requests)) == (529, retries + 1)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (error(400, "Too long"), "400: Too long. Check the model's settings"),
        (error(401), "Check the API key"),
        (error(404), "Check the model's name and base_url"),
        (error(501), "501"),
        (error(429, "insufficient_quota"), "quota"),
        (error(500, x_should_retry="false"), "500"),
        (error(429, retry_after="3600"), "a wait of 3600 s"),
        (Raw(b'{"detail": [{"loc": "body"}]}', 422), '"loc": "body"'),
        (Raw(b"<html><title>Denied</title>...</html>", 403), r"an HTML page \(Denied\)"),
        (Raw(b"<html>Sign in</html>", 200, {"content-type": "text/html"}), "not send a stream"),
        (Raw(b'{"error": "No model"}', 200, {"content-type": "application/json"}), "No model"),
        (Raw(b'data: {"error": {"code": 402, "message": "No credit"}}\n\n'), "No credit"),
        (Raw(b"x" * 200_000, 400, end="hang"), r": x{500}\. "),
        (Raw(b"red\x1b[31m\r\nline", 400), r"red \[31m line"),
    ],
)
async def test_a_lasting_fault_is_tried_once_and_explained(server, wire, fault, message):
    server.play(fault)
    with pytest.raises(ModelError, match=message):
        await ask(server.model(wire))
    assert len(server.requests) == 1


async def test_a_refused_connection_is_tried_once():
    model = OpenAIModel("m", base_url=f"http://127.0.0.1:{free_port()}/v1")
    with pytest.raises(ModelError, match=r"cannot be reached: .*server is running") as caught:
        await ask(model)
    assert caught.value.status is None


async def test_retry_after_is_waited_out(server):
    times = []
    server.play(
        lambda _: times.append(time.monotonic()) or error(429, retry_after="0.1"),
        lambda _: times.append(time.monotonic()) or Turn("ok"),
    )
    await ask(server.model(), deadline=time.monotonic() + 60)
    assert times[1] - times[0] >= 0.1


async def test_no_retry_starts_past_the_deadline(server, wire):
    server.play(error(429, retry_after="50"), Turn("late"))
    with pytest.raises(ModelError, match="429"):
        await ask(server.model(wire), deadline=time.monotonic() + 40)
    assert len(server.requests) == 1


def test_retry_after_in_all_its_forms():
    def after(**headers):
        named = {name.replace("_", "-"): value for name, value in headers.items()}
        return Failure.of_response(429, named, b"").after

    assert after(retry_after="2") == 2
    assert after(retry_after="2", retry_after_ms="1500") == 1.5
    assert 10 < after(retry_after=formatdate(time.time() + 30, usegmt=True)) <= 30
    for nonsense in ("soon", "-5", "nan", "", "Mon, 01 Jan 99999 00:00:00 GMT"):
        assert after(retry_after=nonsense) == 0


def test_waits_grow_to_a_bound_and_are_spread(monkeypatch):
    monkeypatch.setattr(failures, "FIRST_WAIT", 0.5)
    failure = Failure("", "", retry=True)
    for attempt, longest in ((0, 0.5), (1, 1), (2, 2), (5000, 8)):
        waits = {failure.wait(attempt, None) for _ in range(20)}
        assert len(waits) > 1
        assert all(longest / 2 <= wait <= longest for wait in waits)


@pytest.mark.parametrize("end", ["whole", "close", "reset"])
async def test_a_broken_stream_is_retried_if_nobody_saw_it(server, wire, end):
    server.play(half(wire, end), Turn(TEXT))
    assert (await ask(server.model(wire))).message.content == TEXT


@pytest.mark.parametrize("end", ["whole", "close"])
async def test_a_broken_stream_is_an_error_once_shown(server, wire, end):
    watcher = Watcher()

    async def seen():
        while not watcher.shown():
            await asyncio.sleep(0.001)

    server.play(Raw([half(wire, end).parts, seen], end=end), Turn(TEXT))
    with pytest.raises(ModelError, match=r"broke off|before the reply was finished"):
        await ask(server.model(wire), emit=watcher)
    assert len(server.requests) == 1


@pytest.mark.parametrize("end", ["whole", "hang"])
@pytest.mark.parametrize("tail", [b"", b'data: {"usa'])
@steady
async def test_a_finished_reply_needs_no_last_event(server, wire, end, tail):
    server.play(Raw(fake.sse(Turn(TEXT).events(wire)[:-1]) + tail, end=end))
    assert (await ask(server.model(wire, idle_timeout=0.2))).message.content == TEXT


async def test_a_body_that_stays_open_after_its_last_event_is_left(server, wire):
    server.play(Raw(fake.sse(Turn(TEXT).events(wire)), end="hang"))
    model = server.model(wire)
    assert (await ask(model)).message.content == TEXT
    assert await asyncio.to_thread(server.all_closed)


@pytest.mark.parametrize("status", [None, 200])
async def test_a_silent_server_times_out(server, status):
    server.play(Raw(status=status, end="hang"))
    with pytest.raises(ModelError, match=r"went silent \(2 attempts\).*idle_timeout"):
        await ask(server.model(idle_timeout=0.05, max_retries=1))


@steady
async def test_a_stalled_handshake_times_out(server):
    # The plain server waits for the end of an HTTP head, so it never answers a TLS greeting.
    model = server.model(base_url=f"https://127.0.0.1:{server.port}", connect_timeout=0.02)
    with pytest.raises(ModelError, match="connect_timeout"):
        await ask(model)


@steady
async def test_a_slow_watcher_is_not_idle_time(server):
    waited = []

    async def emit(kind, text):
        if not waited:
            await asyncio.sleep(0.8)
            waited.append(text)

    async def watcher_is_back():
        while not waited:
            await asyncio.sleep(0.005)

    first, rest = fake.sse([chunk({"content": "a"})]), fake.sse([chunk({"content": "b"}, "stop")])
    server.play(Raw([first, watcher_is_back, rest]))
    assert (await ask(server.model(idle_timeout=0.6), emit=emit)).message.content == "ab"


@steady
async def test_silence_after_a_slow_watcher_still_ends(server):
    server.play(Raw(fake.sse([chunk({"content": "a"})]), end="hang"))
    model = server.model(idle_timeout=0.2)
    with pytest.raises(ModelError, match="went silent"):
        await asyncio.wait_for(ask(model, emit=lambda *_: asyncio.sleep(0.25)), 20)


@pytest.mark.parametrize("kind", [ConnectionResetError, TimeoutError, ValueError])
async def test_a_watchers_own_error_is_not_the_servers(server, kind):
    async def emit(*_):
        raise kind("mine")

    with pytest.raises(kind, match="mine"):
        await ask(server.model(), emit=emit)
    assert len(server.requests) == 1


async def test_cancelling_hangs_up_and_leaves_no_task(server, wire):
    server.play(half(wire, "hang"))
    shown, model, before = asyncio.Event(), server.model(wire), asyncio.all_tasks()

    async def emit(*_):
        shown.set()

    task = asyncio.create_task(ask(model, emit=emit))
    await shown.wait()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert await asyncio.to_thread(server.all_closed)
    assert asyncio.all_tasks() == before


@pytest.mark.parametrize(
    ("limit", "body"),
    [
        ("MAX_EVENT_BYTES", b"data: " + b"x" * 2000),
        ("MAX_EVENT_BYTES", b"data: x\n" * 2000),
        ("MAX_STREAM_BYTES", b": ping\n\n" * 2000),
    ],
    ids=["line", "event", "stream"],
)
async def test_an_endless_reply_is_refused(server, monkeypatch, limit, body):
    monkeypatch.setattr(frames, limit, 1000)
    server.play(Raw(body, end="hang"))
    with pytest.raises(ModelError, match="sent more than"):
        await ask(server.model(idle_timeout=2))
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    "echo",
    [
        error(401, f"Bad key {KEY}, token tenant-token, header model-secret, query url-secret"),
        error(401, "x" * 490 + KEY),
        Raw(b'{"error": "%b"}' % KEY.replace("/", "\\/").encode(), 401),
        Raw(quote(KEY, safe="").encode(), 401),
        Raw(f"<title>{KEY}</title>".encode(), 403),
        Raw(fake.sse([{"error": {"message": KEY}}])),
        Raw(status=200, headers={f"bad {KEY}": "header"}),
        Raw(status=None, end="reset"),
    ],
)
async def test_no_secret_shows_even_when_echoed(server, wire, echo, caplog):
    caplog.set_level(logging.DEBUG)
    server.play(echo)
    model = server.model(
        wire,
        base_url=f"{server.url}/v1?key=url-secret",
        settings=ModelSettings(extra_headers={"X-Gateway": "model-secret"}),
    )
    settings = ModelSettings(extra_headers={"X-Tenant": "Bearer tenant-token"})
    with pytest.raises(ModelError) as caught:
        await ask(model, settings=settings)
    shown = "".join(traceback.format_exception(caught.value, limit=0))
    for secret in ("sk-test", "tenant-token", "model-secret", "url-secret"):
        assert secret not in f"{shown} {model!r} {settings!r} {caplog.text}"
    assert caught.value.__context__ is None
    assert server.requests[0].path.endswith("?key=url-secret")


async def test_a_redirect_is_not_followed(server, wire):
    with FakeServer(Turn("elsewhere")) as other:
        server.play(Raw(status=307, headers={"location": f"{other.url}/v1/chat/completions"}))
        with pytest.raises(ModelError, match="Redirects are not followed"):
            await ask(server.model(wire))
        assert other.connections == 0


async def test_nothing_of_one_request_goes_with_the_next(server):
    server.play(Raw(fake.sse(Turn("a").events("openai")), headers={"set-cookie": "who=ada"}))
    model = server.model(base_url=f"http://localhost:{server.port}/v1")
    await ask(model, settings=ModelSettings(extra_headers={"Authorization": "Bearer ada"}))
    await ask(model)
    first, second = (request.headers for request in server.requests)
    assert (first["authorization"], second["authorization"]) == ("Bearer ada", f"Bearer {KEY}")
    assert "cookie" not in second


@pytest.mark.parametrize(
    "options",
    [
        {"name": " "},
        {"max_retries": -1},
        {"idle_timeout": 0},
        {"connect_timeout": None},
        {"settings": {"temperature": 0}},
        {"api_key": "secret\nmore"},
        {"api_key": "secret\u2026"},
        {"api_key": b"secret"},
        {"base_url": ""},
        {"base_url": "localhost:8000/secret"},
        {"base_url": "ftp://localhost"},
        {"base_url": "http://localhost:port"},
        {"base_url": "http://local host"},
        {"base_url": "http://a..test"},
        {"base_url": "http://ada:secret@localhost"},
    ],
)
def test_a_bad_option_fails_at_once_and_is_not_quoted(options):
    with pytest.raises(UsageError) as caught:
        OpenAIModel(**{"name": "m", "base_url": "http://localhost/v1", **options})
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": float("nan")},
        {"temperature": "0"},
        {"max_tokens": 0},
        {"reasoning": "max"},
        {"tool_choice": {"type": "auto"}},
        {"extra_body": "secret"},
        {"extra_headers": [("a", "secret")]},
        {"extra_headers": {"a": "secret\r\nb: c"}},
        {"extra_headers": {"a b": "secret"}},
    ],
)
def test_a_bad_setting_fails_at_once_and_is_named(fields):
    with pytest.raises(UsageError, match=next(iter(fields))) as caught:
        ModelSettings(**fields)
    assert "secret" not in str(caught.value)


async def test_an_agents_settings_must_not_be_a_dict(server):
    with pytest.raises(UsageError, match="Pass ModelSettings"):
        await ask(server.model(), settings={"temperature": 0})


async def test_a_dict_reused_for_the_next_tenant_changes_no_earlier_settings(server, wire):
    shared = {"x-tenant": "ada", "thinking": "on"}
    adas = ModelSettings(extra_headers=shared, extra_body=shared)
    shared["x-tenant"] = "bob"
    await ask(server.model(wire), settings=adas)
    [request] = server.requests
    assert (request.headers["x-tenant"], request.json["x-tenant"]) == ("ada", "ada")


@pytest.mark.parametrize("name", ["Authorization", "X-Api-Key"])
async def test_a_requests_own_key_replaces_both_forms_of_ours(server, name):
    model = server.model("anthropic")
    await ask(model, settings=ModelSettings(extra_headers={name: "ada"}))
    await ask(model)
    first, second = (request.headers for request in server.requests)
    assert (first[name.lower()], KEY in str(first)) == ("ada", False)
    assert (second["x-api-key"], second["authorization"]) == (KEY, f"Bearer {KEY}")


async def test_a_models_settings_are_its_own(server):
    settings = ModelSettings(extra_body={"metadata": {"user": "nobody"}})
    model = server.model(settings=settings)
    settings.extra_body["metadata"]["user"] = "ada"
    await ask(model)
    assert server.requests[0].json["metadata"] == {"user": "nobody"}
