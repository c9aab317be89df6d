"""A journal reads back as it was written, and one that was altered is named as damaged."""

import asyncio
import json
from contextlib import suppress

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from ringfence import Message
from ringfence.agent.state import CallEnded, Corrected, Decided, Replied, Started
from ringfence.durable import DurableRuns
from ringfence.durable.format import Note, Opened, Shown, Unreadable, dump, load
from ringfence.durable.status import status_of
from ringfence.durable.story import Story
from ringfence.store import open_store
from ringfence.store.inner import Key, journals
from tests.durable.kit import ada, refunder

KEY = Key("ada", "run", "r")
TEXT = st.text(st.characters(), max_size=8)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 2) | st.floats(allow_nan=False) | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=2),
    max_leaves=4,
)


@pytest.fixture(scope="module")
def journal():
    async def play():
        runs = DurableRuns(store := open_store("memory:"), [agent := refunder([])])
        await runs.start(ada(), agent, "go", id="r", conversation="c")
        await runs.decide(ada(), "r", (await runs.resume(ada(), "r")).pending[0].id, approve=True)
        await runs.resume(ada(), "r")
        return await journals(store).read(KEY)

    return asyncio.run(play())


@settings(max_examples=40)
@given(TEXT, JSON, st.lists(st.integers(0, 9), max_size=3).map(tuple))
def test_an_entry_reads_back_as_it_was_written(text, value, path):
    user, reply = Message("user", text), Message("assistant", text)
    for entry in (
        Opened(text, text, 1.5, text, user),
        Shown("text", text),
        Note({text: value}),
        Decided(text, False, text),
        Started(user),
        Corrected(user),
        Replied(reply, True, False),
        CallEnded(1, Message("tool", text, (), "id")),
    ):
        again, where = load(dump(entry, path), Message("user", "another"))
        assert (type(again), repr(again)) == (type(entry), repr(entry))
        assert where == (() if isinstance(entry, Opened | Shown | Note | Decided) else path)


@settings(max_examples=200)
@example(line=-1, at=1, value=[], how="field")
@example(line=-1, at=3, value=1, how="field")
@given(st.integers(0, 99), st.integers(0, 9), JSON, st.sampled_from(["field", "cut", "drop"]))
def test_an_altered_journal_is_read_or_named_as_damaged(journal, line, at, value, how):
    head, entries = journal[0], [*journal[1]]
    line %= len(entries)
    fields = json.loads(entries[line])
    fields[at % len(fields)] = value
    altered = {"field": [json.dumps(fields)], "cut": [entries[line][:at]], "drop": []}
    entries[line : line + 1] = altered[how]
    with suppress(Unreadable):
        run = status_of(Story(KEY).read(head, entries), None)
        assert how != "cut"
        assert run.transcript()


def test_an_entry_that_nests_too_deep_is_named_as_damaged(journal):
    with pytest.raises(Unreadable, match="Entry 1 "):
        Story(KEY).read(journal[0], ["[" * 100_000])
