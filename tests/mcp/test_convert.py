import re
from itertools import product

import pytest
from mcp import types

from ringfence import Tool, ToolError
from ringfence.mcp.convert import check_arguments, result_text, tool_name, tool_result
from ringfence.models import Image
from tests.mcp.support import on_loopback


def test_names_suit_providers_and_never_collide():
    servers = ["a", "a_", "a__b", "a.b", "a_b", "é", "s" * 70, "s" * 71]
    names = ["c", "_c", "b__c", "c.d", "c_d", "c/d", "c\n", "", "\ud800", "t" * 70, "t" * 71]
    names.append(tool_name("a", "c.d").removeprefix("mcp__a__"))  # One that apes a changed name.
    made = [tool_name(*pair) for pair in product(servers, names)]
    assert len(set(made)) == len(made)
    assert all(re.fullmatch(r"mcp__[A-Za-z0-9_-]{1,59}", name) for name in made)
    assert tool_name("my-files", "read_file") == "mcp__my-files__read_file"


def test_a_schema_is_applied_but_its_references_are_not_fetched():
    fetched = []

    async def app(scope, receive, send):
        fetched.extend([scope] * (scope["type"] == "http"))

    with on_loopback(app) as url:
        properties = {"far": {"$ref": url}, "odd": {"pattern": r"\p{L}"}, "n": {"type": "integer"}}
        tool = Tool(print, parameters={"properties": properties})
        check_arguments(tool, {"far": 1})
        check_arguments(tool, {"odd": "x"})
    with pytest.raises(ToolError, match=r"n: x+' is not of type 'integer'") as caught:
        check_arguments(tool, {"n": "x" * 10_000})
    assert not fetched
    assert len(str(caught.value)) < 500


def test_a_result_without_text_still_says_something():
    assert result_text(types.CallToolResult(content=[], structured_content={"a": 1})) == '{"a":1}'
    with pytest.raises(ToolError, match="no reason"):
        result_text(types.CallToolResult(content=[], is_error=True))


def test_values_become_content():
    assert tool_result("\ud800").content[0].text == "?"
    assert tool_result('{"a": 1}').structured_content is None
    assert tool_result([1]).structured_content is None
    assert tool_result({"a": float("nan")}).structured_content == {"a": None}
    whole = types.CallToolResult(content=[])
    assert tool_result(whole) is whole
    sound = types.AudioContent(data="AA==", mime_type="audio/wav")
    mixed = ["look", Image.load(b"\x89PNG"), Image("https://example.com/a.png"), sound]
    assert result_text(tool_result(mixed)).splitlines() == [
        "look",
        "[image/png image, not shown]",
        "[resource image: https://example.com/a.png]",
        "[audio/wav audio, not shown]",
    ]
