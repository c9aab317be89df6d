import json
import sys
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ringfence.errors import MissingExtraError, UsageError
from ringfence.mcp import McpManager
from ringfence.mcp.config import parse

URL = "http://127.0.0.1:1/mcp"


def test_reads_what_other_hosts_write(monkeypatch):
    monkeypatch.setenv("TOKEN", "${OTHER}")
    monkeypatch.delenv("ROOT", raising=False)
    entries = {
        "a": {"command": "x", "args": ["${ROOT:-.}", 80], "env": {"K": "${env:TOKEN}"}, "new": 1},
        "b": {"type": "http", "url": URL, "headers": {"K": "Bearer ${TOKEN}"}, "perRequest": True},
        "c": {"type": "sse", "disabled": True},
    }
    a, b = parse({"mcpServers": entries, "theme": "dark"}).values()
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
        ({"a": {"type": "sse", "url": URL}}, "type"),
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
        {"max_connections": 0},
    ],
)
def test_bad_options_fail_at_once(options):
    with pytest.raises(UsageError, match=r"limits|max_c|headers|connect_timeout"):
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
        assert all(bool(each.command) != bool(each.url) for each in parse(config).values())


def test_without_the_sdk_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "mcp", None)
    monkeypatch.delitem(sys.modules, "ringfence.mcp")
    with pytest.raises(MissingExtraError, match=r"ringfence\[mcp\]"):
        import ringfence.mcp  # noqa: F401
