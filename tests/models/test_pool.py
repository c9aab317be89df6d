import asyncio
import datetime
import gc
import ipaddress
import ssl
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context, ContextVar

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from yarl import URL

from ringfence.errors import ModelError, UsageError
from ringfence.models import Message
from ringfence.models.client import pool
from tests.models.asking import ask
from tests.models.server import FakeServer, Raw, Turn, chunk, sse
from tests.support import free_port


def echo(request):
    content = request.json["messages"][-1]["content"]
    return Turn(content if isinstance(content, str) else content[0]["text"])


def test_one_model_serves_two_loops_and_then_eight_threads(server, wire):
    server.play(echo)
    model, barrier = server.model(wire, max_retries=0), threading.Barrier(8)

    async def talk(number):
        return [(await ask(model, Message("user", f"{number}.{n}"))).message.content for n in "ab"]

    def together(number):
        barrier.wait()
        return asyncio.run(talk(number))

    said = [asyncio.run(talk(0)), asyncio.run(talk(1))]
    with ThreadPoolExecutor(8) as threads:
        said += threads.map(together, range(2, 10))
    assert said == [[f"{number}.a", f"{number}.b"] for number in range(10)]
    assert (len(server.requests), server.connections) == (20, 10)
    assert server.all_closed()


async def test_the_pool_has_no_limit_of_its_own(server):
    everyone = asyncio.Barrier(150)

    async def when_all_are_here(request):
        await everyone.wait()
        return echo(request)

    server.play(when_all_are_here)
    model = server.model(idle_timeout=10, max_retries=0)
    replies = await asyncio.gather(*(ask(model, Message("user", str(n))) for n in range(150)))
    assert [reply.message.content for reply in replies] == [str(n) for n in range(150)]


async def test_closing_hangs_up_and_a_later_request_reconnects(server):
    await server.model().aclose()
    async with server.model() as model:
        await ask(model)
    assert server.all_closed()
    assert (await ask(model)).message.content == "Hello"
    assert server.connections == 2


async def test_closing_lets_a_request_finish(server):
    model, closed = server.model(max_retries=0), []

    async def emit(*_):
        await model.aclose()
        closed.append(True)

    async def after_closing():
        while not closed:
            await asyncio.sleep(0.001)

    rest = sse([chunk({"content": "b"}, "stop")])
    server.play(Raw([sse([chunk({"content": "a"})]), after_closing, rest]))
    assert (await ask(model, emit=emit)).message.content == "ab"
    assert await asyncio.to_thread(server.all_closed)


async def test_closing_reaches_another_threads_loop(server):
    model = server.model()
    await ask(model)
    await asyncio.to_thread(asyncio.run, model.aclose())
    assert await asyncio.to_thread(server.all_closed)


async def test_a_model_for_each_turn_leaks_no_socket(server, caplog):
    for number in range(20):
        model = server.model(api_key=f"tenant-{number}")
        if number % 2:
            model.cycle = model
        await ask(model)
    del model
    gc.collect()
    assert await asyncio.to_thread(server.all_closed)
    assert not caplog.records


def test_a_finished_loop_is_not_kept(server):
    model = server.model()

    async def once():
        await ask(model)
        return weakref.ref(asyncio.get_running_loop())

    loop = asyncio.run(once())
    gc.collect()
    assert loop() is None


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("then", [ask, lambda model: model.aclose()])
def test_a_loop_that_was_closed_by_hand_is_let_go(server, then, caplog):
    model, loop = server.model(), asyncio.new_event_loop()
    loop.run_until_complete(ask(model))
    loop.close()
    del loop
    asyncio.run(then(model))
    gc.collect()
    assert server.all_closed()
    assert not caplog.records


def test_a_program_loads_aiohttp_late_and_ends_without_a_warning(server):
    program = f"""
import asyncio, sys
from ringfence.models import *
make = lambda: OpenAIModel("m", base_url="{server.url}")
kept = make()
assert "aiohttp" not in sys.modules
async def main():
    await kept.respond(ModelRequest())
    await make().respond(ModelRequest())
asyncio.run(main())
asyncio.run(main())
"""
    done = subprocess.run([sys.executable, "-Walways", "-c", program], capture_output=True)
    assert (done.returncode, done.stderr, len(server.requests)) == (0, b"", 4)


@pytest.mark.parametrize("size", [1, 2_000_000])
async def test_the_pool_keeps_nothing_of_a_requests_context(server, size):
    class Secret:
        pass

    async def slow(*_):
        await asyncio.sleep(0.1)  # Long enough for a large body to fill the buffer and pause.

    async def request():
        ContextVar("tenant").set(secret := Secret())
        await ask(model, emit=slow)
        return weakref.ref(secret)

    events = [chunk({"content": "a"}), chunk({"content": "x" * size}, "stop"), "[DONE]"]
    server.play(Raw(sse(events)))
    model = server.model()
    secret = await asyncio.create_task(request(), context=Context())
    await asyncio.sleep(0)
    gc.collect()
    assert secret() is None
    await ask(model)
    assert server.connections == 1


async def test_a_proxy_is_used(server, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", f"ada:pw@127.0.0.1:{server.port}")
    await ask(server.model(base_url="http://models.test/v1"))
    assert server.requests[0].path == "http://models.test/v1/chat/completions"
    assert server.requests[0].headers["proxy-authorization"] == "Basic YWRhOnB3"


async def test_a_tunnels_proxy_gets_no_key_and_its_password_stays_hidden(server, monkeypatch):
    server.play(Raw(status=407))
    for port in (server.port, free_port()):
        monkeypatch.setenv("HTTPS_PROXY", f"http://ada:pw@127.0.0.1:{port}")
        with pytest.raises(ModelError, match="through the proxy") as caught:
            await ask(server.model(base_url="https://models.test/v1"))
        assert "pw" not in str(caught.value)
    [tunnel] = server.requests
    assert tunnel.path == "models.test:443"
    assert "authorization" not in tunnel.headers


def test_which_addresses_go_through_a_proxy(monkeypatch):
    assert pool.find_proxy(URL("https://models.test")) is None
    monkeypatch.setenv("ALL_PROXY", "http://proxy.test:3128")
    monkeypatch.setenv("no_proxy", ".inner.test,other.test:8000")
    for host in ("models.test", "other.test:9000", "192.0.2.1"):
        assert pool.find_proxy(URL(f"https://{host}")) == URL("http://proxy.test:3128")
    for host in ("a.inner.test", "other.test:8000", "localhost", "127.0.0.1", "[::1]"):
        assert pool.find_proxy(URL(f"https://{host}")) is None
    for bad in ("socks5://proxy.test", "http://proxy.test:port"):
        monkeypatch.setenv("ALL_PROXY", bad)
        with pytest.raises(UsageError, match="NO_PROXY"):
            pool.find_proxy(URL("https://models.test"))


@pytest.fixture
def private(tmp_path):
    """A TLS server whose certificate, in tmp_path/ca.pem, no system trusts."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name, day = x509.Name.from_rfc4514_string("CN=test"), datetime.timedelta(1)
    names = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    certificate = builder.add_extension(names, False).sign(key, hashes.SHA256())
    pem, form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    (tmp_path / "ca.pem").write_bytes(certificate.public_bytes(pem))
    (tmp_path / "key.pem").write_bytes(key.private_bytes(pem, form, serialization.NoEncryption()))
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    tls.load_cert_chain(tmp_path / "ca.pem", tmp_path / "key.pem")
    with FakeServer(Turn("Hello"), tls=tls) as server:
        yield server


@pytest.mark.parametrize("name", ["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"])
def test_a_private_authority_is_trusted_only_when_named(private, tmp_path, monkeypatch, name):
    with pytest.raises(ModelError, match=r"TLS handshake.*SSL_CERT_FILE"):
        asyncio.run(ask(private.model()))
    monkeypatch.setenv(name, str(tmp_path))  # A folder with no hashed names trusts nobody.
    with pytest.raises(ModelError, match="TLS handshake"):
        asyncio.run(ask(private.model()))
    monkeypatch.setenv(name, str(tmp_path / "absent.pem"))
    with pytest.raises(UsageError, match=f"Cannot load {name}"):
        asyncio.run(ask(private.model()))
    assert not private.requests
    monkeypatch.setenv(name, str(tmp_path / "ca.pem"))
    assert asyncio.run(ask(private.model())).message.content == "Hello"
    assert private.all_closed()


FORKING = """
import asyncio, gc, os, sys
from ringfence import Agent
from ringfence.models import OpenAIModel

agent = Agent(model=OpenAIModel("m", base_url=sys.argv[1], max_retries=0, idle_timeout=10))
assert agent.run_sync("before").output == "before"
for child in ("asks", "drops", "exits"):
    if not os.fork():
        if child == "asks":
            assert agent.run_sync(child).output == child
        if child != "exits":
            del agent
            gc.collect()
        sys.exit()
    assert os.wait()[1] == 0
    assert agent.run_sync("after").output == "after"

# A loop of the program's own, which is still open in the child.
with asyncio.Runner() as runner:
    runner.run(agent.run("before"))
    if not os.fork():
        del agent
        gc.collect()
        os._exit(0)
    os.wait()
    runner.run(agent.run("after"))
"""


@pytest.mark.skipif(sys.platform == "win32", reason="There is no fork.")
def test_sync_runs_share_a_connection_which_a_forked_child_leaves_alone(server):
    server.play(echo)
    done = subprocess.run([sys.executable, "-c", FORKING, server.url], capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
    assert [request.connection for request in server.requests] == [1, 2, 1, 1, 1, 3, 3]


def test_a_sync_program_ends_without_a_warning(server):
    program = f"""
from ringfence import Agent
from ringfence.models import OpenAIModel
make = lambda: Agent(model=OpenAIModel("m", base_url="{server.url}"))
kept = make()
kept.run_sync("Hi")
make().run_sync("Hi")
"""
    done = subprocess.run([sys.executable, "-Walways", "-c", program], capture_output=True)
    assert (done.returncode, done.stderr, len(server.requests)) == (0, b"", 2)
