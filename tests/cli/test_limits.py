"""Money, time, open files, the model's context, and streams that cannot be written."""

import asyncio
import json
import os
import re
import resource
import subprocess
from pathlib import Path

import pytest

from ringfence.cli.edit import limits, problems
from tests.cli.harness import (
    asked_about,
    calling,
    command,
    costing,
    editing,
    invoke,
    outcomes,
    shown,
    start,
)
from tests.clock import steady
from tests.models.server import Raw, Turn

PRICED = ("--model", "openai:gpt-4o")
needs_full = pytest.mark.skipif(not os.path.exists("/dev/full"), reason="There is no /dev/full.")


def test_the_cost_is_shown(model_server, make):
    make(*"ab")
    model_server.play(costing(0.25))
    out = invoke(model_server, ".").stdout
    assert (out.count("14 out, $0.5000, "), out.count("28 out, $1.00, ")) == (2, 1)
    assert json.loads(command(model_server, "resume", "--json").stdout)["usage"]["cost"] == 1


def test_max_cost_buys_whole_files_and_resume_buys_more(model_server, make):
    make(*(f"{n}.md" for n in range(9)))
    model_server.play(costing(0.125))
    result = invoke(model_server, ".", *PRICED, "--max-cost", "1", "--write")
    assert (result.exit_code, len(model_server.requests)) == (1, 8)
    assert "4 written, 5 failed" in result.stdout
    assert "reached --max-cost" in result.stdout
    assert "8 written, 1 failed" in command(model_server, "resume").stdout
    assert command(model_server, "resume", "--max-cost", "5").exit_code == 0
    assert len(model_server.requests) == 18


def test_max_cost_stops_loops_that_cost_more_than_the_first(model_server, make):
    make(*"abcd")
    reading = costing(0.125, lambda request: Turn(calls=[("read_document", {})]))
    model_server.play(lambda r: (costing(0.001) if len(model_server.requests) < 3 else reading)(r))
    found = outcomes(model_server, ".", *PRICED, "--max-cost", "1").values()
    assert sorted(str(entry["problem"]) for entry in found) == ["None", *["budget"] * 3]
    assert 1 <= sum(entry["usage"]["cost"] for entry in found) <= 1.3


def test_max_cost_needs_a_price(model_server, make):
    make(*"abc")
    result = invoke(model_server, ".", "--max-cost", "1")
    assert (result.exit_code, model_server.requests) == (2, [])
    assert ("--max-cost" in result.stderr, "price=" in result.stderr) == (True, False)


@pytest.mark.parametrize("value", ["0", "-1", "nan", "inf", "$5"])
@pytest.mark.parametrize("flag", ["--max-cost", "--timeout"])
def test_a_limit_that_is_no_number_above_zero(model_server, flag, value):
    result = invoke(model_server, "missing.md", flag, value)
    assert (result.exit_code, flag in result.stderr) == (2, True)


@steady
def test_the_timeout_is_for_each_file(model_server, make):
    make(*"ab")
    model_server.play(lambda r: Raw(end="hang") if shown(r)[0] == "a" else editing()(r))
    result = invoke(model_server, ".", "--timeout", "1", "--jobs", "1", "--write", "--quiet")
    assert (result.exit_code, result.stderr) == (1, "")
    assert "It took over 1 s" in result.stdout
    assert "raise --timeout" in result.stdout
    assert [Path(name).read_text() for name in "ab"] == ["teh cat\n", "the cat\n"]


def test_the_jobs_fit_the_limit_on_open_files(model_server, make):
    make(*(f"{n}.md" for n in range(160)))
    crowd = asyncio.Event()

    async def step(request):
        if model_server.connections >= 80:
            crowd.set()
        await crowd.wait()
        return editing()(request)

    def limited():
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))

    model_server.play(step)
    with start(model_server, ".", "--write", "--quiet", text=True, preexec_fn=limited) as process:
        out, err = process.communicate()
    assert ("160 files: 160 written" in out, err) == (True, "")


@pytest.mark.parametrize(
    ("most", "shared", "each", "jobs"),
    [(128, 2, 0, 80), (128, 0, 1, 17), (20, 0, 0, 1), (resource.RLIM_INFINITY, 0, 9, 200)],
)
def test_mcp_servers_count_against_that_limit(monkeypatch, most, shared, each, jobs):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (most, most))
    assert limits.fitted(200, shared=shared, each=each) == jobs


@pytest.mark.parametrize(("context", "status"), [(4096, "failed"), (32768, "written")])
def test_a_server_that_cuts_the_prompt_never_halves_a_file(model_server, make, context, status):
    path = make("a.md", data=(before := b"A line of plain prose.\n" * 1000))
    half = ("update_document", {"content": "A line of plain prose.\n" * 500})
    turns = [Turn(calls=[("read_document", {"page": 2})]), Turn(calls=[half]), Turn("Done.")]
    model_server.play(
        costing(0, lambda _: turns.pop(0), lambda request: min(len(request.body) // 4, context))
    )
    entry = outcomes(model_server, path, "--write")["a.md"]
    assert (entry["status"], path.read_bytes() == before) == (status, status == "failed")


def test_a_rewrite_from_the_first_page_alone_is_refused(model_server, make):
    path = make("a.md", data=(before := b"A line of plain prose.\n" * 1000))
    model_server.play(lambda r: calling(("update_document", {"content": shown(r)[1]}))(r))
    assert outcomes(model_server, path, "--write")["a.md"]["status"] == "unchanged"
    assert path.read_bytes() == before


@pytest.mark.parametrize(
    ("message", "shown"),
    [
        ("It needs a key. Set X_API_KEY, or pass api_key=.", "It needs a key. Set X_API_KEY."),
        ("No price. Give it price=Price(...). Or wait.", "No price. Or wait."),
        ("Too long. Use OllamaModel(context=8192).", "Too long."),
        ("It went silent. If it is slow, raise idle_timeout.", "It went silent."),
        ("HTTP 400. max_tokens=9 is too few", "HTTP 400. max_tokens=9 is too few"),
    ],
)
def test_advice_names_no_python_argument(message, shown):
    assert problems.without_arguments(message) == shown


@pytest.mark.parametrize("stream", ["pipe", "closed", pytest.param("full", marks=needs_full)])
def test_a_broken_standard_error_stops_nothing(model_server, make, stream):
    make(*(f"{n}.md" for n in range(20)))
    reader, writer = os.pipe()
    os.close(reader)
    with open("/dev/full" if stream == "full" else os.devnull, "w") as full:
        options = {
            "pipe": {"stderr": writer},
            "closed": {"preexec_fn": lambda: os.close(2)},
            "full": {"stderr": full},
        }[stream]
        with start(model_server, ".", "--write", "--json", "--jobs", "2", **options) as process:
            out = process.communicate()[0]
    os.close(writer)
    assert [entry["status"] for entry in json.loads(out)["files"]] == ["written"] * 20
    assert process.returncode == 0


@needs_full
@pytest.mark.parametrize("verb", [("run", "Fix it", ".", "--quiet"), ("history",), ("--help",)])
def test_a_full_standard_output_is_one_line(model_server, make, verb):
    make("a.md")
    with open("/dev/full", "w") as full, start(model_server, verb=verb, stdout=full) as process:
        err = process.communicate()[1]
    assert process.returncode == 1
    assert re.fullmatch(rb"Error: Cannot write the output: No space left on device\.\n", err)


def test_a_closed_pipe_for_both_streams_stops_nothing(model_server, make):
    make(*"abcdef")
    reader, writer = os.pipe()
    os.close(reader)
    for verb in (("run", "Fix it", ".", "--jobs", "1"), ("apply",)):
        start(model_server, verb=verb, stdout=writer, stderr=subprocess.STDOUT).wait()
    os.close(writer)
    assert {Path(name).read_text() for name in "abcdef"} == {"the cat\n"}
    assert len(asked_about(model_server)) == 6
