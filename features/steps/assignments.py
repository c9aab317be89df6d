import asyncio
import json
import subprocess
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path

from behave import given, then, when

from ringfence import RequestContext
from ringfence.assign import Assigner, GitHub
from tests.assign.github_server import TOKEN, GitHubServer
from tests.support import in_threads

NUMBERS = range(1, 6)
APP = """
from ringfence.assign import Assigner, GitHub

tools = [Assigner(GitHub("octo/app", token={token!r}, base_url={url!r}), max_calls=1).tool]
"""


@given("a GitHub repository in which Copilot can be assigned")
def repository(context):
    context.github = GitHubServer()
    context.add_cleanup(context.github.__exit__)
    context.backend = GitHub("octo/app", token=TOKEN, base_url=context.github.url)


def together(*calls):
    async def main():
        return await asyncio.gather(*calls)

    return asyncio.run(main())


@when("five issues are assigned at once with max_calls=1, from {workers}")
def five_in_process(context, workers):
    assigner = Assigner(context.backend, max_calls=1)
    calls = [assigner.assign(context.request_context, issue_number=n) for n in NUMBERS]
    if workers == "tasks":
        results = together(*calls)
    else:
        results = in_threads(*(lambda call=call: asyncio.run(call) for call in calls))
    context.assignments = [asdict(result) for result in results]


@when(
    "five issues are assigned at once with max_calls=1, "
    "as five tools/call lines in one write to a real process"
)
def five_pipelined(context):
    hello = {
        "protocolVersion": "2025-06-18",
        "capabilities": {},
        "clientInfo": {"name": "features", "version": "1"},
    }
    calls = [{"name": "assign_to_agent", "arguments": {"issue_number": n}} for n in NUMBERS]
    messages = [
        {"id": 0, "method": "initialize", "params": hello},
        {"method": "notifications/initialized"},
        *({"id": n, "method": "tools/call", "params": call} for n, call in enumerate(calls, 1)),
    ]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "app.py").write_text(APP.format(token=TOKEN, url=context.github.url))
        done = subprocess.run(
            [Path(sys.executable).with_name("ringfence"), "serve", "mcp", "app:tools"],
            input="".join(json.dumps({"jsonrpc": "2.0", **m}) + "\n" for m in messages).encode(),
            cwd=folder,
            capture_output=True,
            timeout=60,
        )
    assert done.returncode == 0, done.stderr
    replies = [json.loads(line) for line in done.stdout.splitlines()][1:]
    assert [reply["id"] for reply in replies] == list(NUMBERS), replies
    context.assignments = [json.loads(r["result"]["content"][0]["text"]) for r in replies]
    assert context.assignments[0]["success"], "the first to arrive should have the slot"


@then("one assignment succeeds and four are skipped")
def one_of_five(context):
    outcomes = sorted((result["success"], result["skipped"]) for result in context.assignments)
    assert outcomes == [(False, True)] * 4 + [(True, False)], context.assignments


@then("GitHub was asked to assign {count:d} issue")
@then("GitHub was asked to assign {count:d} issues")
def asked(context, count):
    assert len(context.github.requests) == count, context.github.requests


@when("two {things} assign issues 1 and 2 at once, with max_calls=1")
def two_at_once(context, things):
    assigner, ctx = Assigner(context.backend), context.request_context
    with RequestContext() as other:
        if things.startswith("assigners"):
            pairs = [(assigner, ctx), (Assigner(context.backend), ctx)]
        else:
            pairs = [(assigner, ctx), (assigner, other)]
        together(*(a.assign(c, issue_number=n) for n, (a, c) in enumerate(pairs, 1)))
    context.ledgers = [a.ledger(c) for a, c in pairs]


@then("each ledger lists its own assignment and no other")
def own_ledgers(context):
    listed = [(ledger.assigned, len(ledger.results)) for ledger in context.ledgers]
    assert listed == [(["issue:1:copilot"], 1), (["issue:2:copilot"], 1)], listed


@when('issue {number:d} is assigned to "{agent}" by a {mode} assigner')
def one(context, number, agent, mode):
    assigner = Assigner(context.backend, staged=mode == "staged")
    asyncio.run(assigner.assign(context.request_context, issue_number=number, agent=agent))
    context.ledger = assigner.ledger(context.request_context)


@then('the assignment summary says "{words}"')
def summary_says(context, words):
    assert words in context.ledger.summary(), context.ledger.summary()


@then("the ledger lists nothing as assigned, and {count:d} error")
@then("the ledger lists nothing as assigned, and {count:d} errors")
def nothing_assigned(context, count):
    assert (context.ledger.assigned, context.ledger.error_count) == ([], count)
