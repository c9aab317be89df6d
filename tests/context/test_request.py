import asyncio
import contextvars
import copy
import gc
import pickle
import weakref

import pytest

from ringfence import (
    Budget,
    PromptCache,
    RequestContext,
    RequestVar,
    active_document,
    active_model,
    current_context,
)
from ringfence.errors import ContextClosedError, LimitError, NoContextError, UsageError
from tests.support import Overlap, in_threads

tenant = RequestVar[str]("tenant", default="public", portable=True)


def test_the_context_is_current_inside_its_with_and_leaves_no_trace():
    before = dict(contextvars.copy_context())
    with RequestContext(owner="ada", document="d", model="ollama:m") as ctx:
        assert current_context() is ctx
        assert (ctx.owner, active_document.get(), active_model.get()) == ("ada", "d", "ollama:m")
        ctx.document, ctx.model = "e", "ollama:n"
        assert (active_document.get(), active_model.get()) == ("e", "ollama:n")
    assert dict(contextvars.copy_context()) == before
    with pytest.raises(NoContextError, match="carry"):
        current_context()


def test_a_request_inside_another_inherits_nothing():
    outer = RequestContext(owner="ada", document="d", values={tenant: "acme"})
    with outer, active_model.override("ollama:m"):
        with RequestContext() as inner:
            assert (inner.owner, inner.document, inner.model) == (None, None, None)
            assert tenant.get() == "public"
            assert inner.prompt_cache is not outer.prompt_cache
            assert outer.model == "ollama:m"
        assert current_context() is outer


def test_a_child_starts_from_what_its_maker_sees_and_then_goes_its_own_way():
    with RequestContext(owner="ada", document="d", model="ollama:m") as ctx:
        with tenant.override("acme"):
            child = ctx.child(model=None)
        ctx.document = "parent's"
        assert (child.document, child.model, tenant.get(ctx=child)) == ("d", None, "acme")
        child.document = "child's"
        assert ctx.document == "parent's"
        assert child.id != ctx.id
        assert child.id == child.id
        assert (child.owner, child.prompt_cache) == ("ada", ctx.prompt_cache)
        assert tenant.get(ctx=child.child(values={tenant: None})) == "public"


def test_a_closed_context_refuses_use_but_can_be_inspected():
    with RequestContext(owner="ada") as ctx:
        child = ctx.child()
        stale = contextvars.copy_context()
    for use in (
        lambda: ctx.document,
        lambda: child.document,
        lambda: tenant.set("x", ctx=ctx),
        lambda: ctx.prompt_cache,
        lambda: ctx.on_close(print),
        lambda: stale.run(current_context),
        lambda: stale.run(tenant.get),
        *(ctx.child, ctx.fork, ctx.snapshot, ctx.require_owner),
        *(ctx.bind().__enter__, ctx.__enter__),
    ):
        with pytest.raises(ContextClosedError, match="detach"):
            use()
    assert (ctx.closed, ctx.owner, ctx.usage.tokens, ctx.calls) == (True, "ada", 0, ())
    assert repr(ctx) == f"<RequestContext {ctx.id} owner='ada' closed>"


def test_it_is_entered_once_but_bound_any_number_of_times():
    def bound():
        with ctx.bind(), ctx.bind():
            return current_context()

    with RequestContext() as ctx:
        with pytest.raises(UsageError, match="bind"):
            ctx.__enter__()
        assert in_threads(bound, bound) == [ctx, ctx]
        assert not ctx.closed


async def test_leaving_from_another_task_closes_it_and_never_raises():
    ctx = RequestContext()

    async def enter():
        ctx.__enter__()
        await asyncio.create_task(ctx.__aexit__(None, None, None))

    await asyncio.create_task(enter())
    assert ctx.closed


@pytest.mark.filterwarnings("ignore:A RequestContext was left")
def test_a_late_exit_does_not_unseat_the_request_that_came_after():
    def scenario():
        early = RequestContext().__enter__()
        with RequestContext() as later:
            early.__exit__(None, None, None)
            assert current_context() is later

    contextvars.Context().run(scenario)


def test_a_child_that_was_never_left_goes_with_its_parent():
    with RequestContext() as ctx:
        ctx.child().__enter__()
    with pytest.raises(NoContextError):
        current_context()


def test_callbacks_run_children_first_then_last_to_first_even_if_one_fails(caplog):
    seen = []
    ctx = RequestContext(document="d")
    ctx.on_close(lambda: seen.append(ctx.document))
    ctx.on_close(lambda: [][0])
    ctx.on_close(lambda: 1 / 0)
    ctx.on_close(lambda: seen.append("last"))
    ctx.on_close(ctx.close)
    ctx.child().on_close(lambda: seen.append("child"))
    with pytest.raises(ZeroDivisionError):
        ctx.close()
    assert seen == ["child", "last", "d"]
    assert "IndexError" in caplog.text
    assert ctx.closed


def test_a_closing_context_takes_no_new_child():
    ctx = RequestContext()
    ctx.on_close(ctx.child)
    with pytest.raises(ContextClosedError):
        ctx.close()


async def test_async_with_awaits_async_callbacks_and_keeps_a_cancellation():
    seen = []

    async def slow():
        await asyncio.sleep(0)
        seen.append("slow")

    async def cancelled():
        raise asyncio.CancelledError

    ctx = RequestContext()
    for callback in (lambda: seen.append("first"), slow, cancelled, lambda: 1 / 0):
        ctx.on_close(callback)
    with pytest.raises(asyncio.CancelledError):
        async with ctx:
            pass
    assert seen == ["slow", "first"]


async def test_a_sync_close_starts_an_async_callback_on_the_loop_that_added_it():
    ran_on = asyncio.get_running_loop().create_future()

    async def callback():
        ran_on.set_result(asyncio.get_running_loop())

    ctx = RequestContext()
    ctx.on_close(callback)
    await asyncio.to_thread(ctx.close)
    assert await ran_on is asyncio.get_running_loop()


def test_with_no_loop_an_async_callback_runs_to_its_end(caplog):
    async def callback():
        await asyncio.sleep(0)
        raise OSError("late")

    with RequestContext() as ctx:
        ctx.on_close(callback)
    assert "OSError: late" in caplog.text


def test_a_closed_child_is_not_kept_by_its_parent():
    with RequestContext() as ctx:
        with ctx.child() as child:
            gone = weakref.ref(child)
        del child
        gc.collect()
        assert gone() is None


def test_a_fork_outlives_its_request_with_portable_values_only():
    local = RequestVar("local", default="none")
    values = {tenant: "acme", local: "here"}
    with RequestContext(owner="ada", document="d", values=values) as ctx:
        fork, cache = ctx.fork(), ctx.prompt_cache
        other = ctx.fork(values={local: "given"})
    assert (fork.owner, fork.document, fork.prompt_cache) == ("ada", "d", cache)
    assert (tenant.get(ctx=fork), local.get(ctx=fork)) == ("acme", "none")
    assert local.get(ctx=other) == "given"


@pytest.mark.parametrize(
    ("made", "read"),
    [
        ("PromptCache", lambda ctx: ctx.prompt_cache),
        ("urandom", lambda ctx: ctx.id),
    ],
)
def test_what_is_made_on_first_use_is_made_once(monkeypatch, made, read):
    from ringfence.context import request

    overlap, make = Overlap(), getattr(request, made)
    monkeypatch.setattr(request, made, lambda *args: overlap.meet() or make(*args))
    ctx = RequestContext()
    first, second = in_threads(lambda: read(ctx), lambda: read(ctx))
    assert first is second
    assert not overlap.happened


def test_a_shared_cache_is_used_as_given():
    cache = PromptCache()
    assert RequestContext(prompt_cache=cache).child().prompt_cache is cache


def test_nesting_has_a_limit():
    ctx = RequestContext()
    for _ in range(63):
        ctx = ctx.child()
    with pytest.raises(LimitError, match="64 deep"):
        ctx.child()


@pytest.mark.parametrize(
    ("mistake", "fix"),
    [
        (lambda: RequestContext(owner=7), "str"),
        (lambda: RequestContext(owner=""), "None"),
        (lambda: RequestContext(budget={"timeout": 1}), "Budget"),
        (lambda: RequestContext(values={"tenant": "a"}), "RequestVar itself"),
        (lambda: RequestContext().require_owner(), "owner="),
        (lambda: RequestContext().on_close(None), "thing.close"),
        (lambda: pickle.dumps(RequestContext()), "snapshot"),
        (lambda: copy.copy(RequestContext()), "child"),
        (lambda: Budget(max_turns=-1), "0 or more"),
        (lambda: Budget(max_tokens=1.5), "whole number"),
        (lambda: Budget(max_tool_calls=True), "whole number"),
        (lambda: Budget(timeout=float("nan")), "seconds"),
    ],
)
def test_a_mistake_names_its_fix(mistake, fix):
    with pytest.raises(UsageError, match=fix):
        mistake()


def test_a_callback_runs_in_its_own_context_whoever_closes_it():
    ada, seen = RequestContext(document="ada's"), []
    for ctx in (ada, ada.child(document="the child's")):
        ctx.on_close(lambda: seen.append(active_document.get()))
    with RequestContext(document="bo's") as bo:
        ada.close()
        assert current_context() is bo
    assert seen == ["the child's", "ada's"]


async def test_a_second_close_does_not_cut_a_callback_off_from_its_variables():
    ctx, seen = RequestContext(document="d"), []

    async def callback():
        await asyncio.to_thread(ctx.close)
        seen.append(ctx.document)

    ctx.on_close(callback)
    await ctx.aclose()
    assert (seen, ctx.closed) == (["d"], True)
