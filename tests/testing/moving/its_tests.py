"""The app's own tests, which no step changes. `app` is a fixture that gives the module."""

import asyncio
import contextvars

import pytest

PROMPT, ANSWER = "plan.md small English", "Answer in English.small edited plan.md"


async def read(stream):
    return "".join([piece async for piece in stream])


def test_the_document_is_remembered(app):
    app.set_active_document("plan.md")
    assert app.get_active_document() == "plan.md"


def test_the_model_is_put_back(app):
    with app.using_model("large"):
        assert app.get_active_model() == "large"
    assert app.get_active_model() is None


def test_there_is_one_manager(app):
    assert app.get_mcp_manager() is app.get_mcp_manager() is not None


async def test_the_loop_streams(app):
    assert await read(app.my_loop(PROMPT)) == ANSWER
    assert app.get_active_document() == "plan.md"


async def test_a_run_is_replayed(app):
    app.start_run("replayed", PROMPT)
    assert await read(app.follow_run("replayed")) == ANSWER
    assert await read(app.follow_run("replayed")) == ANSWER


async def test_a_user_chats(app):
    assert await read(app.chat("token-a", "chat", PROMPT)) == ANSWER


async def test_a_stranger_does_not(app):
    with pytest.raises(KeyError):
        await read(app.chat("guess", "chat", PROMPT))


async def test_a_run_outlives_its_client(app, monkeypatch):
    left, ended, seen = asyncio.Event(), asyncio.Event(), []

    async def think():
        await left.wait()
        try:
            seen.extend((app.get_active_document(), app.get_mcp_manager()))
        finally:
            ended.set()

    monkeypatch.setattr(app, "think", think)
    stream = app.chat("token-a", "dropped", PROMPT)
    await anext(stream)
    await stream.aclose()
    left.set()
    await ended.wait()
    assert seen == ["plan.md", app.get_mcp_manager()]


def test_the_nightly_script_runs_as_cron_starts_it(app):
    assert "".join(contextvars.Context().run(app.nightly, PROMPT)) == ANSWER
