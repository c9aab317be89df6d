import socket
import sys

import httpx2
import pytest
from click.testing import CliRunner

from ringfence.cli import main
from ringfence.cli.serve.common import load
from tests.mcp.support import HELLO, http_command, official_client

APP = """
from ringfence.mcp import McpServer

class box:
    server = McpServer([])

number = 1
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    (tmp_path / "served_package").mkdir()
    (tmp_path / "served_package/app.py").write_text(APP)
    (tmp_path / "served_package/broken.py").write_text("import not_installed_anywhere")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name in [name for name in sys.modules if name.startswith("served_package")]:
        del sys.modules[name]


def test_a_name_is_found_from_the_current_directory(project):
    assert load("./served_package/app.py:box.server") is load("served_package.app:box").server


@pytest.mark.parametrize(
    ("arguments", "why"),
    [
        ("served_package.app", "is not MODULE:NAME"),
        ("../app.py:x", "is not MODULE:NAME"),
        ("absent_package.app:x", "There is no module 'absent_package.app'"),
        ("absent\x1b[2J:x", r"absent\x1b[2J"),
        ("served_package.broken:x", "No module named 'not_installed_anywhere'"),
        ("served_package.app:absent", "It has: McpServer, box, number"),
        ("served_package.app:number", "cannot be a tool"),
        ("served_package.app:box.server --auth served_package.app:number", "not a function"),
        ("served_package.app:box.server --auth served_package.app:box", "are for HTTP"),
        ("served_package.app:box.server --http localhost", "not an address"),
        ("served_package.app:box.server --http 99999", "not an address"),
        ("served_package.app:box.server --http 0 --origin app.example", "https://app.example"),
        ("served_package.app:box.server --http 0.0.0.0:0", "pass --auth"),
        ("served_package.app:box.server --http [::]:0", "reach '::'"),
    ],
)
def test_a_wrong_call_says_why(project, arguments, why):
    result = CliRunner().invoke(main, ["serve", "mcp", *arguments.split()])
    assert (result.exit_code, result.stdout) == (2, "")
    assert why in result.stderr


def test_a_port_that_is_taken(project):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        arguments = ["serve", "mcp", "served_package.app:box.server", "--http", address]
        result = CliRunner().invoke(main, arguments)
    assert result.exit_code == 1
    assert f"Cannot listen on {address}" in result.stderr


async def test_http_is_on_loopback_with_the_given_authentication_and_origins():
    options = ["--auth", "tests.mcp.served:by_token", "--origin", "https://app.example"]
    with http_command("tests.mcp.served:tools", *options) as url:
        assert url.startswith("http://127.0.0.1:")
        async with official_client(url, "ada") as client:
            result = await client.call_tool("swap", {"document": "a"})
        assert result.structured_content["owner"] == "ada"
        for origin, status in [("https://app.example", 401), ("https://other.example", 403)]:
            assert httpx2.post(url, json=HELLO, headers={"Origin": origin}).status_code == status
