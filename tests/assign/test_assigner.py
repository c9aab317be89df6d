import asyncio
import json
import types

import pytest

from ringfence import Agent, RequestContext, ToolCall, current_context
from ringfence.assign import Assigner, Target
from ringfence.context.budget import Meter
from ringfence.errors import ContextClosedError, ToolError, UsageError
from ringfence.models import ScriptedModel
from ringfence.tools import queue
from tests.support import Overlap, in_threads


class Backend:
    def __init__(self, error=None):
        self.calls, self.error = [], error

    async def __call__(self, ctx, target, agent):
        assert current_context() is ctx
        self.calls.append((target, agent))
        await asyncio.sleep(0)
        if self.error:
            raise self.error


@pytest.fixture
def ctx(request_context):
    return request_context


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ({}, "exactly one"),
        ({"issue_number": 1, "pull_number": 2}, "exactly one"),
        *(({"issue_number": n}, "whole number") for n in (0, -1, True, "7", 1.0, 2**31)),
        *(({"pull_number": 1, "agent": a}, "one line") for a in ("", "a\nb", "a" * 101, None)),
        ({"issue_number": 1, "agent": "other"}, "Allowed: copilot"),
    ],
)
async def test_an_invalid_call_is_an_error_and_takes_no_slot(ctx, arguments, error):
    assigner = Assigner(backend := Backend(), allowed=["copilot"])
    result = await assigner.assign(ctx, **arguments)
    assert (result.success, result.skipped) == (False, False)
    assert error in result.error
    assert (await assigner.assign(ctx, pull_number=3)).success
    assert backend.calls == [(Target("pr", 3), "copilot")]
    assert (assigner.ledger(ctx).assigned, assigner.ledger(ctx).error_count) == (
        ["pr:3:copilot"],
        1,
    )


async def test_a_preview_takes_a_slot_but_does_not_wait(ctx):
    assigner = Assigner(Backend(), max_calls=2, min_interval=999, staged=True)
    results = [await assigner.assign(ctx, issue_number=n) for n in (1, 2, 3)]
    assert [(r.success, r.staged) for r in results] == [(True, True), (True, True), (False, False)]


async def test_an_empty_allow_list_allows_nobody(ctx):
    result = await Assigner(Backend(), allowed=[]).assign(ctx, issue_number=1)
    assert "Allowed: none" in result.error


@pytest.mark.parametrize(
    ("error", "kept", "told"),
    [
        (ToolError("No\nroom."), "No room.", "No room."),
        (ToolError("\x1b"), "The back end failed.", "The back end failed."),
        (
            OSError("secret"),
            "The back end failed with OSError: secret",
            "The back end failed with OSError.",
        ),
    ],
)
async def test_a_back_end_failure_keeps_its_slot(ctx, error, kept, told):
    assigner = Assigner(Backend(error))
    reply = await assigner.tool.invoke(ctx, {"issue_number": 1})
    assert (reply["success"], reply["skipped"], reply["error"]) == (False, False, told)
    assert (await assigner.assign(ctx, issue_number=2)).skipped
    assert assigner.ledger(ctx).errors == [f"issue:1:copilot:{kept}"]


async def test_the_interval_is_waited_after_the_slot_and_a_skip_does_not_wait(ctx, monkeypatch):
    pauses, release = [], asyncio.Event()

    async def sleep(seconds):
        pauses.append(seconds)
        await release.wait()

    monkeypatch.setattr(queue, "monotonic", lambda: 0.0)
    monkeypatch.setattr(queue, "asyncio", types.SimpleNamespace(**vars(asyncio) | {"sleep": sleep}))
    assigner = Assigner(backend := Backend(), max_calls=2)
    await assigner.assign(ctx, issue_number=1)
    second = asyncio.create_task(assigner.assign(ctx, issue_number=2))
    await asyncio.sleep(0)
    assert (await assigner.assign(ctx, issue_number=3)).skipped
    with RequestContext() as other:
        assert (await assigner.assign(other, issue_number=4)).success
    assert (pauses, [target.number for target, _ in backend.calls]) == ([10.0], [1, 4])
    release.set()
    assert (await second).success
    assert [r.target.number for r in assigner.ledger(ctx).results] == [1, 2, 3]


async def test_a_cancelled_call_says_whether_it_was_sent(ctx):
    assigner = Assigner(lambda *_: asyncio.Event().wait(), max_calls=2, min_interval=999)
    tasks = [asyncio.create_task(assigner.assign(ctx, issue_number=n)) for n in (1, 2)]
    await asyncio.sleep(0)
    assert assigner.ledger(ctx).results == []
    assert all(task.cancel() for task in tasks)
    await asyncio.wait(tasks)
    assert all(task.cancelled() for task in tasks)
    assert assigner.ledger(ctx).errors == [
        "issue:1:copilot:It was cancelled; outcome unknown.",
        "issue:2:copilot:It was cancelled before it was sent.",
    ]


async def test_a_request_that_ends_during_the_wait_assigns_nothing_more(monkeypatch):
    assigner = Assigner(backend := Backend(), max_calls=2, min_interval=0.01)
    monkeypatch.setattr(queue, "monotonic", lambda: 0.0)
    with RequestContext() as ctx:
        await assigner.assign(ctx, issue_number=1)
        late = asyncio.create_task(assigner.assign(ctx, issue_number=2))
        await asyncio.sleep(0)
    for call in (late, assigner.assign(ctx, issue_number=3)):
        with pytest.raises(ContextClosedError):
            await call
    assert len(backend.calls) == 1
    assert assigner.ledger(ctx).assigned == ["issue:1:copilot"]
    assert Assigner(backend).ledger(ctx).results == []


async def test_runs_children_and_forks_spend_the_same_slots(ctx):
    assigner = Assigner(Backend(), max_calls=2, min_interval=0)
    calls = [ToolCall("assign_to_agent", {"issue_number": n}) for n in (2, 3)]
    with ctx.fork() as fork:
        await assigner.assign(fork, issue_number=1)
    result = await Agent(tools=[assigner.tool], model=ScriptedModel([calls, "ok"])).run("Go.")
    replies = [json.loads(m.content) for m in result.messages if m.role == "tool"]
    assert [(r["target"], r["success"], r["skipped"]) for r in replies] == [
        ("issue:2", True, False),
        ("issue:3", False, True),
    ]
    assert assigner.ledger(ctx).assigned == ["issue:2:copilot"]
    assert assigner.ledger(fork).assigned == ["issue:1:copilot"]
    assert ctx.snapshot()["calls"] == {"assign_to_agent": 2}


def test_results_are_in_the_order_of_the_slots_across_threads(ctx, monkeypatch):
    overlap, take_slot = Overlap(), Meter.take_slot
    monkeypatch.setattr(Meter, "take_slot", lambda *a: (take_slot(*a), overlap.meet())[0])
    assigner = Assigner(lambda *_: None)
    in_threads(*[lambda: asyncio.run(assigner.assign(ctx, issue_number=1))] * 2)
    assert not overlap.happened
    assert [r.success for r in assigner.ledger(ctx).results] == [True, False]


async def test_the_tool_describes_itself_and_takes_no_true_for_a_number(ctx):
    tool = Assigner(Backend(), allowed=["copilot", "other"]).tool
    assert list(tool.parameters["properties"]) == ["issue_number", "pull_number", "agent"]
    assert "copilot, other" in tool.description
    with pytest.raises(ToolError, match="issue_number"):
        await tool.invoke(ctx, {"issue_number": True})


@pytest.mark.parametrize(
    "options",
    [
        {"backend": "octo/app"},
        {"max_calls": None},
        {"max_calls": -1},
        {"min_interval": float("nan")},
        {"allowed": "copilot"},
        {"allowed": [1]},
        {"allowed": True},
    ],
)
def test_bad_options_are_refused(options):
    with pytest.raises(UsageError):
        Assigner(**{"backend": Backend(), **options})


def test_the_context_must_be_one():
    with pytest.raises(UsageError, match="Pass a RequestContext"):
        Assigner(Backend()).ledger(None)
