"""The limits of recovery, and any text at all. The forms are tested in test_openai_reply.py."""

import json

import pytest
from hypothesis import event, given
from hypothesis import strategies as st

from ringfence.models.formats.text_calls import recover
from tests.models.asking import add, note

TOOLS = (add, note)
CALL = '{"name": "add", "arguments": {"a": 1}}'
XML = "<tool_call><function=add>%s</function></tool_call>"
FORMS = (CALL, f"[TOOL_CALLS][{CALL}]", f"```json\n{CALL}\n```", XML % "<parameter=a>1</parameter>")
pieces = st.text(max_size=3) | st.sampled_from(
    (
        *("<tool_call>", "</tool_call>", "<think>", "</think>", "<|python_tag|>", "```", *FORMS),
        *("<function=note>", "</function>", "<parameter=tags>", "</parameter>", '"name"', "\ud800"),
        *(*'[]{}:,"\\>', "NaN", "9" * 5000, "[" * 2000),
    )
)


@given(st.sampled_from(FORMS), st.lists(st.tuples(st.integers(0, 90), st.integers(0, 3), pieces)))
def test_a_damaged_call_is_a_call_to_a_real_tool_or_stays_text(text, damage):
    for at, lost, piece in damage:
        text = text[:at] + piece + text[at + lost :]
    prose, calls = recover(text, TOOLS)
    event(f"recovered: {bool(calls)}")
    assert {call.name for call in calls} <= {"add", "note"}
    assert text.strip().startswith(prose) if calls else prose == text


@pytest.mark.parametrize(
    ("write", "limit"),
    [
        pytest.param(CALL.ljust, 1 << 20, id="characters"),
        pytest.param(lambda n: f"<tool_call>{CALL}</tool_call>" * n, 128, id="tagged calls"),
        pytest.param(lambda n: json.dumps([json.loads(CALL)] * n), 128, id="listed calls"),
        pytest.param(lambda n: XML % ("<parameter=a>1</parameter>" * n), 1024, id="parameters"),
    ],
)
def test_a_reply_past_a_limit_stays_text(write, limit):
    assert recover(write(limit), TOOLS)[1]
    assert recover(write(limit + 1), TOOLS) == (write(limit + 1), ())


def test_nesting_too_deep_to_parse_stays_text():
    deep = "[" * 200_000 + "]" * 200_000
    for text in (CALL.replace("1", deep), XML % f"<parameter=a>{deep}</parameter>"):
        assert recover(text, TOOLS) == (text, ())
