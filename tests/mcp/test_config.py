import json
import os
import sys
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ringfence.errors import MissingExtraError, UsageError
from ringfence.mcp import McpManager
from ringfence.mcp.client.config import _decode, parse, read

URL = "http://127.0.0.1:1/mcp"


def test_reads_what_other_hosts_write(monkeypatch):
    monkeypatch.setenv("TOKEN", "${OTHER}")
    monkeypatch.delenv("ROOT", raising=False)
    entries = {
        "a": {"command": "x", "args": ["${ROOT:-.}", 80], "env": {"K": "${env:TOKEN}"}, "new": 1},
        "b": {"type": "http", "url": URL, "headers": {"K": "Bearer ${TOKEN}"}, "perRequest": True},
        "c": {"type": "sse", "disabled": True},
    }
    a, b = parse({"mcpServers": entries, "theme": "dark"}).servers.values()
    assert (a.args, a.env, a.per_request) == ((".", "80"), {"K": "${OTHER}"}, False)
    assert (b.headers, b.per_request) == ({"K": "Bearer ${OTHER}"}, True)


@pytest.mark.parametrize(
    ("servers", "why"),
    [
        ("servers.json", "from_file"),
        ({"": {"command": "x"}}, "cannot name"),
        ({"a": "x"}, "'a' is not valid"),
        ({"a": {}}, "either a command or a url"),
        ({"a": {"command": "x", "url": URL}}, "either a command or a url"),
        ({"a": {"command": "x", "args": "-y"}}, "args"),
        ({"a": {"type": "ws", "url": URL}}, "type"),
        ({"a": {"url": "secret.example"}}, "must start with http"),
        ({"a": {"command": "${RINGFENCE_NOT_SET}"}}, "RINGFENCE_NOT_SET is not set"),
        ({"a": {"url": URL, "headers": {"K": "secret\r\nX: y"}}}, "header 'K'"),
        ({"a": {"url": URL, "headers": {"K: v": "secret"}}}, "header 'K: v'"),
    ],
)
def test_a_bad_entry_is_named_but_not_quoted(servers, why):
    with pytest.raises(UsageError, match=why) as caught:
        McpManager(servers)
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize(
    "options",
    [
        {"limits": {"*": {"max_call": 1}}},
        {"limits": {"*": {"max_calls": -1}}},
        {"limits": {"max_calls": 1}},
        {"limits": ["*"]},
        {"headers": {"K": "v"}},
        {"connect_timeout": 0},
        {"oauth": {"client_id": "x"}},
        {"sign_in": True},
        {"max_connections": 0},
    ],
)
def test_bad_options_fail_at_once(options):
    with pytest.raises(UsageError, match=r"limits|max_c|headers|connect_timeout|oauth|sign_in"):
        McpManager({}, **options)


@pytest.mark.parametrize(
    "data", [None, b"{", b"\xff", b"[" * 10**5, b"{}" + b" " * 2**20], ids=bool
)
def test_a_file_that_cannot_be_read(tmp_path, data):
    if data:
        (tmp_path / "c.json").write_bytes(data)
    with pytest.raises(UsageError, match=r"Cannot read the MCP config .*c\.json"):
        McpManager.from_file(tmp_path / "c.json")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_a_windows_editor(tmp_path, encoding):
    servers = {"mcpServers": {"é": {"command": str(tmp_path / "absent")}}}
    (tmp_path / "c.json").write_text(json.dumps(servers, ensure_ascii=False), encoding)
    with McpManager.from_file(tmp_path / "c.json") as manager:
        assert list(manager.failures) == ["é"]


words = st.sampled_from(["command", "args", "env", "url", "headers", "mcpServers", URL, "${", "a"])
values = st.recursive(
    words | st.text(max_size=5) | st.integers() | st.none() | st.booleans(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(words, inner, max_size=3),
    max_leaves=6,
)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.dictionaries(words, st.dictionaries(words, values, max_size=3), max_size=2))
def test_any_config_is_usable_or_refused(config):
    with suppress(UsageError):
        assert all(bool(each.command) != bool(each.url) for each in parse(config).servers.values())


def test_without_the_sdk_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "mcp", None)
    monkeypatch.delitem(sys.modules, "ringfence.mcp")
    with pytest.raises(MissingExtraError, match=r"ringfence\[mcp\]"):
        import ringfence.mcp  # noqa: F401


VS_CODE = r"""// Servers for this project; see C:\docs
{
  "inputs": [{"id": "token", "type": "promptString", "password": true}],
  "servers": {
    /* It's local. */
    "files": {
      "type": "stdio",
      "command": "${userHome}${/}bin${pathSeparator}x",
      "args": ["${workspaceFolder}", "${workspaceFolderBasename}", "C:\\new", "a//b", "${X:+y}",],
      "env": {"DEBUG": true, "RATE": 0.5, "GONE": null, "BOTH": "entry"},
      "envFile": "${workspaceFolder}/.env",
      "cwd": null,
    },
    "old": {"type": "sse", "serverUrl": "http://127.0.0.1:1/sse"},
    "off": {"command": "x", "enabled": false},
    "asks": {"url": "http://127.0.0.1:1/mcp", "headers": {"K": "Bearer ${input:api-token}"}},
    "broken": {"command": "x", "envFile": "absent.env"},
  },
}
"""


def test_an_editors_file_loads_and_a_bad_entry_fails_alone(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("HOME", "/home/ada")
    path = tmp_path / "shop/.vscode/mcp.json"
    path.parent.mkdir(parents=True)
    path.write_text(VS_CODE)
    (tmp_path / "shop/.env").write_text("# keys\nKEY='a b'\nBOTH=file\nBARE\n", "utf-8-sig")
    files, old = parse(read(path)).servers.values()
    assert (files.command, files.cwd) == ("/home/ada/bin/x", str(tmp_path / "shop"))
    assert files.args == (str(tmp_path / "shop"), "shop", "C:\\new", "a//b", "${X:+y}")
    assert files.env == {"KEY": "a b", "DEBUG": "true", "RATE": "0.5", "BOTH": "entry"}
    assert (old.type, old.url) == ("sse", "http://127.0.0.1:1/sse")
    failures = McpManager.from_file(path).failures
    assert list(failures) == ["asks", "broken"]
    assert "${input:api-token}" in failures["asks"]
    assert "absent.env" in failures["broken"]
    assert caplog.messages == list(failures.values())


def test_a_users_own_file_means_the_current_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / ".cursor").mkdir()
    path = tmp_path / ".cursor/mcp.json"
    path.write_text('{"mcpServers": {"a": {"command": "${workspaceFolder}"}}}')
    entry = parse(read(path)).servers["a"]
    assert (entry.command, entry.cwd) == (os.getcwd(), None)


@pytest.mark.parametrize(
    ("config", "name"),
    [
        ({"editor.tabSize": 2, "mcp": {"servers": {"a": {"command": "x"}}}}, "a"),
        ({"servers": {"command": "x"}}, "servers"),
        ({"mcp": {"url": URL}}, "mcp"),
        ({"mcpServers": {"servers": {"command": "x"}}}, "servers"),
    ],
)
def test_an_outer_key_is_told_from_a_server_of_that_name(config, name):
    assert list(parse(config).servers) == [name]


@pytest.mark.parametrize(
    ("text", "why"),
    [
        ('{"a": {\n"command": "D:\\Projects\\secret"}}', "line 2 has a single backslash"),
        ('{"a": {"url": "secret"},\n\n"b" {}}', "'colon' on line 3, found '{'"),
        ("[]", "does not hold an object"),
    ],
)
def test_a_mistyped_file_is_named_by_line_but_not_quoted(tmp_path, text, why):
    (tmp_path / "c.json").write_text(text)
    with pytest.raises(UsageError, match=why) as caught:
        McpManager.from_file(tmp_path / "c.json")
    assert "secret" not in str(caught.value)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(
    st.text("{}[]\"'\\/*,:\nau1", max_size=30), st.dictionaries(st.text(), st.text(), max_size=3)
)
def test_any_text_is_read_or_refused_and_json_stays_json(noise, value):
    with suppress(ValueError):
        assert isinstance(_decode(noise), dict)
    assert _decode(json.dumps(value)) == _decode(json.dumps(value, ensure_ascii=False)) == value
