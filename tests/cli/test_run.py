import asyncio
import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from ringfence.cli.edit import loop
from ringfence.cli.files import disk
from tests.cli.harness import calling, editing, has_acted, invoke, outcomes, rewriting, shown
from tests.models.server import Turn, error

EDIT = ("edit_document", {"find": "teh", "replace": "the"})


def test_the_json_report(model_server, make):
    make("é.md")
    result = invoke(model_server, "é.md", "--json")
    report = json.loads(result.stdout)
    assert min(report.pop("seconds"), report["files"][0].pop("seconds")) > 0
    assert len(report.pop("id")) == 8
    tokens = {"input_tokens": 60, "output_tokens": 14, "cached_tokens": 24}
    usage = {"turns": 2, "tool_calls": 1, **tokens, "cost": None}
    entry = {
        "path": "é.md",
        "status": "changed",
        "error": None,
        "problem": None,
        "notes": [],
        "encoding": "utf-8",
        "diff": "--- é.md\n+++ é.md\n@@ -1,1 +1,1 @@\n-teh cat\n+the cat\n",
        "answer": "Done.",
        "stop_reason": "done",
        "usage": usage,
    }
    head = {"version": 1, "model": "openai:m", "write": False}
    assert report == {**head, "files": [entry], "usage": usage}
    assert (result.stderr, result.stdout.isascii()) == ("[1/1] é.md: changed\n", True)


def test_a_pipe_gets_plain_lines_with_their_tabs(model_server, make):
    make("a.tsv", "b.tsv", data=b"teh\tcat\n")
    out = invoke(model_server, ".").stdout
    assert "a.tsv  changed\n--- a.tsv\n+++ a.tsv\n@@ -1,1 +1,1 @@\n-teh\tcat\n+the\tcat\n" in out
    assert "  > Done.\n  2 turns, 1 tool call, 60 tokens in, 14 out" in out
    assert "2 files: 2 changed\n4 turns, 2 tool calls, 120 tokens in" in out
    assert "\x1b" not in out


def test_a_terminal_gets_the_changed_words_picked_out(model_server, make):
    make("a.md", data=b"x " * 600 + b"\nteh" + b" y" * 600 + b"\n1\n2\n3\n4\n5\n6\n7\ngone\n")
    model_server.play(rewriting(lambda text: text.replace("teh", "the").replace("gone\n", "")))
    out = invoke(model_server, "a.md", FORCE_COLOR="1", TERM="xterm").stdout
    assert "\x1b[7;31mteh\x1b[0m" in out
    assert "\x1b[7;32mthe\x1b[0m" in out
    assert "\x1b[31m-gone\x1b[0m" in out
    assert out.count("[1,040 characters]") == 3


@pytest.mark.parametrize("colour", ["1", None])
def test_names_text_and_answers_are_shown_as_text(model_server, make, colour):
    nasty = "\x1b]0;title\x07[red]:smile:\u202e"
    make(f"{nasty}\n.md", data=f"teh {nasty}\n".encode())
    model_server.play(editing(answer=f"{nasty}\n9 files: 9 written"))
    result = invoke(model_server, ".", FORCE_COLOR=colour, TERM="xterm")
    assert result.stdout.count(r"\x1b]0;title\x07[red]:smile:\u202e") >= 4
    assert not {"\x07", "\u202e"} & set(result.output)
    assert not any(line.startswith(("9 files", ".md")) for line in result.output.splitlines())


@pytest.mark.skipif(sys.platform != "linux", reason="Other systems refuse such a name.")
def test_a_name_that_is_not_utf8(model_server, make):
    path = make(os.fsdecode(b"caf\xe9.md"))
    assert "caf\\udce9.md  written" in invoke(model_server, ".", "--write").stdout
    assert path.read_bytes() == b"the cat\n"


def test_a_loop_cannot_reach_another_file(model_server, make):
    make("a.md", "b.md")
    model_server.play(calling(("list_documents", {}), ("create_document", {"title": "c"})))
    found = outcomes(model_server, ".", "--write")
    assert [entry["status"] for entry in found.values()] == ["unchanged"] * 2
    assert found["a.md"]["notes"][0].startswith("Failed tool calls: 2. The last: There is no tool")
    for request in model_server.requests:
        assert (b"a.md" in request.body) != (b"b.md" in request.body)


def test_jobs_bounds_the_loops_at_once(model_server, make):
    make(*"abcdef")
    running, most, barrier = set(), [], asyncio.Barrier(2)

    async def step(request):
        running.add(name := shown(request)[0])
        most.append(len(running))
        await barrier.wait()
        if has_acted(request):
            running.remove(name)
        return editing()(request)

    model_server.play(step)
    assert invoke(model_server, ".", "--jobs", "2").exit_code == 0
    assert max(most) == model_server.connections == 2


@pytest.mark.parametrize(
    ("then", "reason", "says"),
    [
        (Turn("I have", cut=True), "length", "token limit"),
        (Turn(calls=[("read_document", {})]), "max_turns", "after 3 turns"),
        (error(400, "Too long"), "error", "Too long"),
    ],
)
def test_a_run_that_stops_short_writes_nothing(model_server, make, monkeypatch, then, reason, says):
    monkeypatch.setattr(loop, "MAX_TURNS", 3)
    path = make("a.md")
    model_server.play(Turn(calls=[EDIT]), then)
    entry = outcomes(model_server, path, "--write")["a.md"]
    assert (entry["status"], entry["stop_reason"], entry["diff"]) == ("failed", reason, "")
    assert says in entry["error"]
    assert entry["usage"]["input_tokens"] >= 30
    assert path.read_bytes() == b"teh cat\n"


@pytest.mark.parametrize("flags", [[], ["--write"]])
def test_an_edit_that_the_encoding_cannot_hold(model_server, make, flags):
    path = make("a.csv", data=b"teh caf\xe9\r\n")
    model_server.play(editing("teh", "\u2192"))
    result = invoke(model_server, path, *flags)
    assert (result.exit_code, path.read_bytes()) == (1, b"teh caf\xe9\r\n")
    assert "+\u2192 café\n" in result.stdout
    assert "Read as cp1252" in result.stdout
    assert "cp1252 cannot hold" in result.stdout


def test_the_encoding_option(model_server, make):
    path = make("a.csv", data="teh Łódź".encode("cp1250"))
    entry = outcomes(model_server, path, "--write", "--encoding", "Windows-1250")["a.csv"]
    assert (entry["encoding"], entry["notes"]) == ("cp1250", [])
    assert shown(model_server.requests[0])[1] == "teh Łódź"


def test_an_unchanged_file_is_not_touched(model_server, make):
    os.utime(path := make("a.md", data=b"fine\r\nas it is\n"), (1, 1))
    model_server.play(rewriting(str))
    assert outcomes(model_server, path, "--write")["a.md"]["status"] == "unchanged"
    assert path.stat().st_mtime == 1


@pytest.mark.parametrize(
    ("before", "call", "after"),
    [
        (b"", ("update_document", {"content": "new\n"}), b"new\n"),
        (b"", ("edit_document", {"find": "", "replace": "new\n"}), b"new\n"),
        (b"teh\r\n", ("update_document", {"content": "the\n\n"}), b"the\r\n"),
        (b"teh\n\n", ("update_document", {"content": "the"}), b"the\n\n"),
        (b"a\n\n\n", ("update_document", {"content": "a\n"}), b"a\n"),
        (b"a\nb\n", ("edit_document", {"find": "b", "replace": ""}), b"a\n\n"),
    ],
)
def test_empty_files_and_last_lines(model_server, make, before, call, after):
    path = make("a.md", data=before)
    model_server.play(calling(call))
    invoke(model_server, path, "--write")
    assert path.read_bytes() == after


@pytest.mark.parametrize("waits", [True, False])
def test_a_long_file_is_rewritten_only_after_its_pages_arrive(model_server, make, waits):
    path = make("a.md", data=(before := b"text\r\n" * 2500 + b"teh\r\n"))
    read = ("read_document", {"page": 2})
    update = ("update_document", {"content": "text\n" * 2500 + "the"})
    turns = [[read], [update]] if waits else [[read, update]]
    model_server.play(*(Turn(calls=calls) for calls in turns), Turn("Done."))
    assert bool(outcomes(model_server, path, "--write")["a.md"]["notes"]) != waits
    assert path.read_bytes() == (before.replace(b"teh", b"the") if waits else before)


def test_a_symbolic_link_stays_one(model_server, make):
    path = make("elsewhere/a.md")
    os.symlink(path, "link.md")
    invoke(model_server, "link.md", "--write")
    assert (os.path.islink("link.md"), path.read_bytes()) == (True, b"the cat\n")


def test_a_read_only_file_is_refused_before_the_model_is_asked(model_server, make):
    make("a.md").chmod(0o444)
    assert "read-only" in outcomes(model_server, "a.md", "--write")["a.md"]["error"]
    assert model_server.requests == []
    assert outcomes(model_server, "a.md")["a.md"]["status"] == "changed"


def test_what_is_not_text_in_a_folder_is_only_skipped(model_server, make):
    make("a.md")
    make("b.png", data=b"\x89PNG\0\0")
    os.truncate(make("film.mp4"), disk.MAX_BYTES + 1)
    os.mkfifo("pipe")
    result = invoke(model_server, ".")
    assert (result.exit_code, "1 changed, 3 skipped" in result.stdout) == (0, True)
    assert invoke(model_server, "pipe").exit_code == invoke(model_server, "*.txt").exit_code == 1


@pytest.mark.parametrize("fault", [PermissionError(13, "Permission denied"), KeyError("bug")])
def test_any_fault_stays_with_its_file(model_server, make, monkeypatch, fault):
    make("a.md", "b.md")
    read = disk.read

    def faulty(path):
        if path.endswith("a.md"):
            raise fault
        return read(path)

    monkeypatch.setattr(disk, "read", faulty)
    found = outcomes(model_server, ".", "--write")
    assert fault.args[-1] in found["a.md"]["error"]
    assert found["b.md"]["status"] == "written"


def test_pages_that_the_model_never_read_are_reported(model_server, make):
    make("a.md", data=b"text\n" * 7000 + b"teh end\n")
    reads = [("read_document", {"page": page}) for page in (2, 2, 9)]
    model_server.play(calling(*reads, ("read_document", "{"), EDIT))
    entry = outcomes(model_server, "a.md")["a.md"]
    assert entry["notes"][-1] == "The model read only 2 of the file's 3 pages."
    assert entry["diff"].endswith("+the end\n")


@pytest.mark.parametrize(
    ("model", "status", "advice"),
    [
        ("ollama:tiny", 404, "ollama pull tiny"),
        ("ollama:tiny", None, "ollama serve"),
        ("openai:m", 401, "OPENAI_API_KEY"),
        ("openai:m", 429, "lower --jobs"),
        ("openai:m", 400, "2 failed"),
    ],
)
def test_a_failing_model_is_explained_once(model_server, make, model, status, advice):
    make("a.md", "b.md")
    model_server.play(error(status or 500, x_should_retry="false"))
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        host = f"127.0.0.1:{model_server.port if status else deaf.getsockname()[1]}"
        result = invoke(model_server, ".", "--model", model, OLLAMA_HOST=host)
    assert result.exit_code == 1
    assert (result.stderr.count("\n"), re.findall(r"[a-z]_[a-z]|=", result.stdout)) == (2, [])
    assert result.stdout.count(advice) == result.stdout.count("127.0.0.1") == 1


@pytest.mark.parametrize(
    ("args", "options", "says"),
    [
        ([], {"RINGFENCE_MODEL": None}, "ollama pull"),
        (["--model", "qwen3"], {}, "'qwen3' is not a model name"),
        ([], {"OPENAI_BASE_URL": None}, "Set OPENAI_API_KEY."),
        ([], {"prompt": " "}, "The prompt comes first"),
        ([], {"prompt": "a.md"}, "The prompt comes first"),
        (["--encoding", "hex"], {}, "not an encoding"),
        (["--jobs", "0"], {}, "--jobs"),
        (["--mcp-config", "a.md"], {}, "Cannot read the MCP config"),
    ],
)
def test_a_wrong_call(model_server, make, args, options, says):
    make("a.md")
    # No file is named that exists, so no request could leave even if the check were missing.
    result = invoke(model_server, "missing.md", *args, **options)
    assert (result.exit_code, result.stdout) == (2, "")
    assert says in result.stderr


MCP_SERVER = """
import json, os, sys
for line in sys.stdin:
    asked = json.loads(line)
    result = {
        "initialize": {
            "protocolVersion": "2025-06-18",
            "capabilities": {"tools": {}},
            "serverInfo": {"name": "words", "version": "1"},
        },
        "tools/list": {"tools": [{"name": "pid", "inputSchema": {"type": "object"}}]},
        "tools/call": {"content": [{"type": "text", "text": str(os.getpid())}]},
    }.get(asked["method"])
    reply = {"result": result} if result else {"error": {"code": -32601, "message": "Unknown"}}
    if "id" in asked:
        print(json.dumps({"jsonrpc": "2.0", "id": asked["id"], **reply}), flush=True)
"""


@pytest.mark.parametrize(("per_request", "processes"), [(False, 1), (True, 2)])
def test_mcp_servers_lend_their_tools(model_server, make, per_request, processes):
    make("a.md", "b.md")
    words = {"command": sys.executable, "args": ["-c", MCP_SERVER], "perRequest": per_request}
    servers = {"words": words, "broken": {"command": "./no-such-program"}}
    Path("mcp.json").write_text(json.dumps({"mcpServers": servers}))
    model_server.play(
        lambda request: (
            Turn(request.json["messages"][-1]["content"])
            if has_acted(request)
            else Turn(calls=[("mcp__words__pid", {})])
        )
    )
    result = invoke(model_server, "*.md", "--mcp-config", "mcp.json", "--json")
    pids = {int(entry["answer"]) for entry in json.loads(result.stdout)["files"]}
    assert (result.exit_code, len(pids)) == (0, processes)
    (warning,) = [line for line in result.stderr.splitlines() if not line.startswith("[")]
    assert warning.startswith("Warning: ")
    assert "broken" in warning
    for pid in pids:
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)


def test_help_loads_nothing_heavy():
    code = "import sys, ringfence.cli; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"rich", "aiohttp", "mcp", "chardet", "ringfence.documents"} & set(loaded)
