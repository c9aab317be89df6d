import asyncio

import pytest

from ringfence import RequestContext, RequestVar, active_document, current_context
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


def test_the_mark_changes_with_what_travels_and_a_closed_context_has_a_snapshot():
    with RequestContext(owner="ada") as ctx:
        marks = [inner.portable_mark(ctx)]
        for change in (notes.get, lambda: notes.get().append(1), lambda: active_document.set("d")):
            change()
            marks.append(inner.portable_mark(ctx))
        RequestVar("local").set(1)
        assert (len(set(marks)), inner.portable_mark(ctx)) == (4, marks[-1])
    assert inner.snapshot(ctx)["values"] == {"notes": [1]}
    assert inner.last_value(ctx, active_document) == "d"
    with pytest.raises(ContextClosedError):
        ctx.snapshot()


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
