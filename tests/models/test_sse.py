import asyncio
import json
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ringfence.errors import ModelError
from ringfence.models.formats.frames import EventParser
from tests.models.asking import Watcher, add, ask
from tests.models.server import FakeServer, Raw, Turn, framed

quick = settings(derandomize=True, deadline=None, max_examples=30, database=None)
TURN = Turn("Z\u00fcrich \U0001f642\u2028\r\ndata: x", [("add", {"a": "\u00e9"})], "hm\u2026")


def parse(chunks):
    parser = EventParser()
    return [event for chunk in [*filter(None, chunks), b""] for event in parser.feed(chunk)]


def cut(data, places):
    edges = sorted({0, len(data), *(place % (len(data) + 1) for place in places)})
    return [data[start:end] for start, end in pairwise(edges)]


@pytest.mark.parametrize("end", [b"\n", b"\r\n", b"\r"])
def test_every_pair_of_cuts_gives_the_same_events(end):
    data = b"\xef\xbb\xbfdata: a\n\n: hi\n\nid: 1\ndata:b\n:\ndata:c\n\ndata:\n\n\ndata: d"
    data = data.replace(b"\n", end)
    for first in range(len(data)):
        for second in range(first, len(data)):
            assert parse(cut(data, [first, second])) == [b"a", b"b\nc", b"d"]


@quick
@given(
    st.lists(st.sampled_from([b"data:", b"\r", b"\n", b":", b" ", b"\xff", b"x"])),
    st.lists(st.integers(0, 200)),
)
def test_any_bytes_parse_the_same_however_they_are_cut(parts, places):
    data = b"".join(parts)
    assert parse(cut(data, places)) == parse([data])


@pytest.fixture(scope="module")
def shared():
    with FakeServer() as server:
        yield server


def played(server, wire, step, watcher=None):
    server.play(step)
    return asyncio.run(ask(server.model(wire, max_retries=0), tools=(add,), emit=watcher))


@pytest.mark.parametrize("wire", ["openai", "responses", "anthropic", "ollama"])
class TestOverHttp:
    @quick
    @given(places=st.lists(st.integers(0, 5000), max_size=8), end=st.sampled_from([b"\n", b"\r\n"]))
    def test_a_stream_cut_anywhere_gives_the_same_reply(self, shared, wire, places, end):
        data = (
            framed(wire, TURN.events(wire)).replace(b"\n\n", b"\n\n: ping\n\n").replace(b"\n", end)
        )
        parts = [x for part in cut(data, places) for x in (part, lambda: asyncio.sleep(0.001))]
        watcher = Watcher()
        assert played(shared, wire, Raw(parts), watcher) == played(shared, wire, TURN)
        assert (watcher.shown(), watcher.shown("reasoning")) == (TURN.text, TURN.reasoning)

    @quick
    @given(place=st.integers(0, 5000), end=st.sampled_from(["whole", "close"]))
    def test_a_stream_that_ends_anywhere_is_whole_or_an_error(self, shared, wire, place, end):
        data = framed(wire, TURN.events(wire))
        data = data[: place % len(data)]
        try:
            reply = played(shared, wire, Raw(data, end=end))
        except ModelError:
            assert end == "close" or not data.endswith((b"[DONE]", b'"message_stop"}'))
        else:
            assert reply.message == played(shared, wire, TURN).message

    @settings(quick, max_examples=80)
    @given(data=st.data())
    def test_any_value_anywhere_gives_a_sound_reply_or_our_error(self, shared, wire, data):
        events = json.loads(json.dumps(TURN.events(wire)))
        holder, key = data.draw(st.sampled_from(list(slots(events))))
        odd = [None, True, -1, 1.5, "", "x", "\ud800", [], [1], {}, {"a": 1}, [{"index": []}]]
        holder[key] = data.draw(st.sampled_from(odd))
        watcher = Watcher()
        try:
            reply = played(shared, wire, Raw(framed(wire, events)), watcher)
        except ModelError:
            return
        message = reply.message
        texts = [message.content, message.reasoning, *(text for _, text in watcher)]
        texts += [text for c in message.tool_calls for text in (c.name, c.arguments, c.id)]
        assert "".join(texts).encode() is not None
        assert min(reply.input_tokens, reply.output_tokens, reply.cached_tokens) >= 0
        shared.play(Turn("ok"))
        assert asyncio.run(ask(shared.model(wire), message)).message.content == "ok"


def slots(value):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            if key not in ("object", "created", "model", "sequence_number", "logprobs", "item_id"):
                yield value, key
                yield from slots(value[key])
