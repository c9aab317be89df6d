"""What reads a server's headers and errors, or a user's names and addresses, takes any text."""

import json
import math
from contextlib import suppress
from unittest.mock import patch

from hypothesis import given, settings
from hypothesis import strategies as st

from ringfence.errors import UsageError
from ringfence.models import failures
from ringfence.models.endpoint import ollama_host, parse_url
from ringfence.models.failures import Failure, spent_for
from ringfence.models.formats.families import claude, gpt
from ringfence.models.formats.frames import LineParser
from ringfence.models.formats.quirks import taught
from ringfence.models.formats.thought import InlineThought
from tests.models.test_sse import cut

quick = settings(max_examples=60)
places = st.lists(st.integers(0, 200), max_size=5)


def made_of(*words):
    return st.lists(st.sampled_from(words) | st.text(max_size=2), max_size=6).map("".join)


times = made_of(
    *("0", "1", "-", ".", "e999", "9" * 400, "nan", "inf", "ms", "s", "m", "T", "Z"),
    *("2030-01-01T00:00:00", "0001-01-01T00:00:00", "Wed, 21 Oct 2099 07:28:00 ", "+9999"),
)
values = st.recursive(
    st.none() | st.integers() | made_of("retry in ", "9", "s", "<title>", "\ud800", "\x1b"),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["error", "message", "code", "type"]), inner)
    ),
    max_leaves=4,
)


@quick
@given(times, times, times)
def test_any_header_gives_a_wait_that_ends(after, after_ms, reset):
    headers = {"retry-after": after, "retry-after-ms": after_ms}
    wait = Failure.of_response(429, headers, b"").wait(0, None)
    assert wait is None or 0 <= wait <= failures.LONGEST_WAIT + 1
    left = {"x-ratelimit-remaining-tokens": "0", "x-ratelimit-reset-tokens": reset}
    assert 0 <= spent_for(left) <= 2


@quick
@given(st.sampled_from([301, 400, 404, 429, 500]), values, st.binary(max_size=4))
def test_any_error_is_told_in_printable_text(status, value, noise):
    body = json.dumps(value).encode() + noise
    for failure in (Failure.of_response(status, {}, body), Failure.of_event(value)):
        assert failure.explain("It", 1, ()).isprintable()
        assert not math.isnan(failure.after)
        assert all(isinstance(quirk, str) for quirk in taught(failure))


@quick
@given(st.lists(st.sampled_from([b"{}", b"\r", b"\n", b" ", b"\xff"])).map(b"".join), places)
def test_lines_are_the_same_however_they_are_cut(data, places):
    parser = LineParser()
    lines = [line for part in [*filter(None, cut(data, places)), b""] for line in parser.feed(part)]
    assert lines == [line for line in data.splitlines() if line.strip()]


@quick
@given(made_of("<think>", "</think>", "<", "</", "think", " ", "\n"), places)
def test_a_thought_is_the_same_however_it_is_cut(text, places):
    def split(pieces):
        inline = InlineThought()
        parts = [("", piece) if inline.over else inline.feed(piece) for piece in pieces]
        parts += [] if inline.over else [inline.feed("", last=True)]
        return [*map("".join, zip(*parts, strict=True))]

    assert split(cut(text, places)) == split([text])


@quick
@given(made_of("gpt-", "o", "claude-", "opus-", "5", ".", "-", "-pro", "codex", "\u0663", "\u00b2"))
def test_any_models_name_gives_a_level_that_it_takes(name):
    if family := gpt(name):
        assert family.effort("none") in (family.efforts or (None,))
    assert claude(name) is None or "claude-" in name


@quick
@given(made_of("http://", "https://", "[", "]", "::1", ":", "80", "99999", "/", "@", "?", "a", "."))
def test_any_address_has_a_host_or_is_refused(text):
    with patch("os.environ", {"OLLAMA_HOST": text}):
        completed = ollama_host()
    for address in (text, completed):
        with suppress(UsageError):
            url = parse_url(address)
            assert url.hostname
            assert (url.password, url.port == 0) == (None, False)
