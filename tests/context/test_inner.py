import asyncio

import pytest

from ringfence import PromptCache, RequestContext, RequestVar, active_document, current_context
from ringfence.context import inner
from ringfence.errors import ContextClosedError, UsageError

notes = RequestVar("notes", factory=list, portable=True)


def test_a_context_goes_to_one_caller_only():
    one, shared = RequestContext(owner="ada"), RequestContext()
    assert inner.claim(one, "ada", client=1) is inner.claim(one, "ada", client=1) is one
    assert inner.claim(one.child(), "ada")
    assert inner.claim(shared.child(), "ada", named=False)
    for refused, why in [
        (lambda: inner.claim(one, "ada", client=2), "another caller"),
        (lambda: inner.claim(one, "ada"), "another caller"),
        (lambda: inner.claim(shared.child(), "bo", named=False), "another caller"),
        (lambda: inner.claim(RequestContext(owner="ada"), "bo"), "another owner"),
        (lambda: inner.claim(RequestContext(), "bo"), "another owner"),
        (lambda: inner.claim(None, "bo"), "NoneType"),
        (lambda: inner.claim(asyncio.sleep(0), "bo"), "plain function"),
    ]:
        with pytest.raises(UsageError, match=why):
            refused()
    assert not one.closed


def test_a_closed_context_has_a_snapshot_from_which_a_run_resumes():
    with RequestContext(owner="ada", document="d", model=(model := object())) as ctx:
        notes.get().append(1)
    saved = inner.snapshot(ctx)
    assert (saved["model"], inner.last_value(ctx, active_document)) == (None, "d")
    with pytest.raises(ContextClosedError):
        ctx.snapshot()
    whole, part = (RequestContext(model=model).child() for _ in range(2))
    inner.resume_values(whole, saved)
    inner.resume_values(part, {"values": saved["values"]})
    assert (whole.document, whole.model, notes.get(ctx=whole)) == ("d", model, [1])
    assert (part.document, notes.get(ctx=part)) == (None, [1])


def test_an_offered_cache_does_not_replace_one():
    ctx, first = RequestContext(), PromptCache()
    inner.offer_cache(ctx, first)
    inner.offer_cache(ctx, PromptCache())
    assert ctx.prompt_cache is first


async def test_the_tree_can_be_inspected():
    ctx = RequestContext().__enter__()
    child = ctx.child()
    child.on_close(int)
    assert (inner.parent(child), inner.parent(ctx), inner.root(child.child())) == (ctx, None, ctx)
    assert inner.closer_loops(child) == [asyncio.get_running_loop()]
    assert inner.began(child.fork()) == inner.began(ctx)
    inner.on_cancel(ctx, lambda: closing.append(inner.closing(ctx)))
    closing = []
    ctx.close()
    with pytest.raises(ContextClosedError):
        current_context(required=False)
    inner.leave(ctx)
    assert (closing, current_context(required=False)) == ([True], None)
