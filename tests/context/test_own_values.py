"""Defaults and factories give each context a value of its own."""

import json
import threading
from dataclasses import dataclass, field

import pytest
from pydantic import BaseModel

from ringfence import RequestContext, RequestVar

notes = RequestVar("notes", factory=list, portable=True)


class Filter(BaseModel):
    tags: list[str] = []


@pytest.mark.parametrize("options", [{}, {"shared": True}, {"portable": True}])
def test_a_default_that_is_data_is_copied(options):
    prefs = RequestVar("prefs", default=Filter(), **options)
    for owner in ("ada", "bo"):
        with RequestContext(owner=owner) as ctx:
            prefs.get().tags.append(owner)
            assert prefs.get().tags == [owner]
            assert prefs.get(ctx=ctx.child()).tags == [owner] * ("shared" in options)
            assert ctx.snapshot()["values"] == {}


def test_a_default_that_holds_a_lock_is_shared():
    @dataclass
    class Engine:
        lock: object = field(default_factory=threading.Lock)

    var = RequestVar("engine", default=(engine := Engine()))
    assert var.get(ctx=RequestContext()) is engine


@pytest.mark.parametrize(
    "cross",
    [
        RequestContext.fork,
        lambda ctx: RequestContext.restore(json.loads(json.dumps(ctx.snapshot()))),
    ],
)
def test_after_crossing_children_still_make_their_own_and_inherit_what_was_set(cross):
    made, given = RequestContext(), RequestContext(values={notes: ["set"]})
    notes.get(ctx=made).append("made")
    made, given = cross(cross(made)), cross(given)
    first, second = notes.get(ctx=made.child()), notes.get(ctx=made.child())
    assert (notes.get(ctx=made), first, first is second) == (["made"], [], False)
    assert RequestVar("notes", portable=True).get(ctx=made) == ["made"]
    assert notes.get(ctx=given.child()) == ["set"]
