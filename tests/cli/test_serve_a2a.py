import signal
import subprocess
import sys

import pytest
from click.testing import CliRunner

from ringfence import Agent
from ringfence.cli import main
from tests.a2a.wire import client, http, request, send

AGENT = Agent()
APP = """
from ringfence import Agent, current_context
from ringfence.a2a import A2aLocalFacade
from ringfence.models import ScriptedModel

agent = Agent(model=ScriptedModel([lambda r: f"{current_context().owner} {len(r.messages)}"]))
facade = A2aLocalFacade()
facade.register_service("me", {"me": lambda ctx, params: ctx.owner})

def auth(headers):
    return headers.get("authorization", "").removeprefix("Bearer ")
"""


async def test_the_official_client_talks_to_the_command(tmp_path):
    (tmp_path / "app.py").write_text(APP)
    command = [sys.executable, "-c", "from ringfence.cli import main; main()", "serve", "a2a"]
    options = "app:agent --port 0 --auth app:auth --facade app:facade --store sqlite:///a.db"
    with subprocess.Popen(
        command + options.split(), cwd=tmp_path, stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            url = server.stderr.readline().split()[-1]
            assert url.startswith("http://127.0.0.1:")
            async with client(url, "ada") as ada, http("bob") as bob:
                tasks = [await send(ada, "hi", context_id="c") for _ in range(2)]
                assert [task.artifacts[0].parts[0].text for task in tasks] == ["ada 1", "ada 3"]
                assert (await bob.post(url, json=request("me"))).json()["result"] == "bob"
            server.send_signal(signal.SIGINT)
            assert (server.wait(30), server.stderr.read()) == (0, "")
        finally:
            server.kill()
    assert (tmp_path / "a.db").exists()


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (f"{__name__}:AGENT --host 0.0.0.0", 2, "--auth"),
        (f"{__name__}:AGENT --durable", 2, "--store"),
        (f"{__name__}:APP --durable --store memory:", 2, "Pass an Agent"),
        (f"{__name__}:APP", 2, "Pass an Agent"),
        (f"{__name__}:AGENT --facade {__name__}:APP", 2, "A2aLocalFacade"),
        (f"{__name__}:AGENT --store nonsense", 2, "not a store URL"),
        (f"{__name__}:AGENT --store sqlite:///bad.db", 1, "database"),
    ],
)
def test_a_wrong_call_starts_no_server(arguments, status, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("socket.create_server", lambda *a, **k: pytest.fail("It listened."))
    monkeypatch.setattr(sys, "path", [*sys.path])
    (tmp_path / "bad.db").write_text("not a database" * 100)
    result = CliRunner().invoke(main, ["serve", "a2a", *arguments.split()])
    assert (result.exit_code, words in result.output) == (status, True)
