import json
import threading
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import AfterValidator, BaseModel, Field

from ringfence import RequestContext, Tool, ToolError, tool
from ringfence.tools.inner import Lending, has_own_schema, with_check


class Filter(BaseModel):
    words: list[str] = []


@dataclass(eq=False)
class Hashable:
    words: list[str] = field(default_factory=list)


LOCK = threading.Lock()


async def test_each_call_has_its_own_copy_of_a_default_that_is_data():
    @tool
    async def find(
        a: Filter = Filter(),  # noqa: B008
        b: Hashable = Field(Hashable(), description="Kept."),  # noqa: B008
        c: tuple[list[str]] = (["x"],),
        d: list[str] = Field(default_factory=list),  # noqa: B008
        e: Annotated[Filter, Field(default=Filter())] = Filter(),  # noqa: B008
        lock: Any = LOCK,
        locks: list[Any] = [LOCK],  # noqa: B006
    ):
        lists = [a.words, b.words, c[0], d, e.words]
        for words in lists:
            words.append("seen")
        return [len(words) for words in lists], lock, locks

    for _ in range(2):
        assert await find.invoke(RequestContext()) == ([1, 1, 2, 1, 1], LOCK, [LOCK])
    properties = find.parameters["properties"]
    assert (properties["b"]["description"], properties["c"]["default"]) == ("Kept.", [["x"]])
    assert "required" not in find.parameters


@tool
async def tag(
    tags: list[str] | None = None,
    where: Filter | int = 0,
    text: str | list[str] = "",
    rows: Iterable[dict[str, int]] = (),
):
    return tags, where, text, rows


@pytest.mark.parametrize(
    ("sent", "got"),
    [
        ({"tags": '["a", "[1]"]'}, (["a", "[1]"], 0, "", ())),
        ({"tags": "null", "text": '["a"]'}, (None, 0, '["a"]', ())),
        ({"where": json.dumps({"words": '["a"]'})}, (None, Filter(words=["a"]), "", ())),
        ({"rows": ['{"n": 1}', {"n": 2}]}, (None, 0, "", [{"n": 1}, {"n": 2}])),
        (json.dumps('{"tags": []}'), ([], 0, "", ())),
    ],
)
async def test_json_text_is_decoded_only_where_text_is_refused(sent, got):
    assert await tag.invoke(RequestContext(), sent) == got


@pytest.mark.parametrize(
    ("tags", "why"), [("a, b", "tags: .* array"), ("7", "tags: .* array"), ("[1]", "tags.0: ")]
)
async def test_text_with_no_plain_meaning_is_refused(tags, why):
    with pytest.raises(ToolError, match=why):
        await tag.invoke(RequestContext(), {"tags": tags})


NAMES = st.sampled_from(["tags", "where", "text", "rows", "words"])
VALUES = st.recursive(
    st.none() | st.integers() | st.text(max_size=3),
    lambda inner: st.lists(inner) | st.dictionaries(NAMES, inner) | inner.map(json.dumps),
    max_leaves=6,
)


@given(st.dictionaries(NAMES, VALUES))
def test_any_arguments_are_read_or_explained(sent):
    try:
        assert sent.keys() <= tag._parse(sent).keys()
    except ToolError as error:
        assert str(error).startswith("Bad arguments for tag: ")  # noqa: PT017


async def test_a_given_schema_decodes_its_lists_and_can_be_checked():
    def check(arguments):
        if arguments["tags"] != ["a"]:
            raise ToolError("No.")

    schema = {"properties": {"tags": {"type": "array"}, "text": {"type": "string"}}}
    raw = with_check(Tool(lambda ctx, arguments: arguments, name="raw", parameters=schema), check)
    ctx = RequestContext()
    assert await raw.invoke(ctx, {"tags": '["a"]', "text": "[]"}) == {"tags": ["a"], "text": "[]"}
    with pytest.raises(ToolError, match="No"):
        await raw.invoke(ctx, {"tags": []})
    assert (ctx.usage.tool_calls, has_own_schema(raw), has_own_schema(tag)) == (1, True, False)


async def test_the_approver_sees_the_validated_values_as_json_in_its_own_copy():
    @tool(needs_approval=True)
    async def purge(
        force: bool,
        path: Path,
        where: Filter,
        odd: Annotated[str, AfterValidator(lambda _: LOCK)],
        depth: int = 3,
        lock: Any = LOCK,
    ):
        return force, path, where

    def approve(ctx, call):
        seen.append(json.loads(json.dumps(call.arguments)))
        call.arguments["where"]["words"].clear()
        return True

    seen, sent = [], {"force": "true", "path": "a", "where": '{"words": ["w"]}', "odd": "o"}
    got = await purge.invoke(RequestContext(), sent, approve=approve)
    assert got == (True, Path("a"), Filter(words=["w"]))
    assert seen == [{"force": True, "path": "a", "where": {"words": ["w"]}, "odd": "o", "depth": 3}]


async def test_the_approver_cannot_change_the_arguments_of_a_given_schema():
    raw = Tool(lambda ctx, arguments: arguments, name="raw", parameters={}, needs_approval=True)
    got = await raw.invoke(
        RequestContext(), {"a": [1]}, approve=lambda ctx, call: call.arguments["a"].pop() == 1
    )
    assert got == {"a": [1]}


def test_a_schema_is_shared_neither_with_its_source_nor_with_a_borrower():
    schema = {"properties": {"a": {}}}
    shared = Tool(lambda ctx, arguments: 1, name="raw", parameters=schema)
    schema["properties"].clear()
    with Lending([shared]):
        shared.parameters["properties"]["b"] = {}
        assert list(shared.parameters["properties"]) == ["a", "b"]
        with RequestContext(owner="bo"):
            assert list(shared.parameters["properties"]) == ["a"]
    shared.parameters["properties"].clear()  # A borrower may have kept the tool.
    assert shared.parameters == {"properties": {"a": {}}}


@dataclass(eq=False)
class Held:
    tags: list[str]


async def test_a_default_inside_annotated_is_copied_for_each_call():
    @tool
    def grow(held: Annotated[Held, Field(default=Held([]), description="Tags")]):
        held.tags.append("x")
        return held.tags

    assert [await grow.invoke(RequestContext()) for _ in range(2)] == [["x"], ["x"]]
    assert grow.parameters["properties"]["held"]["description"] == "Tags"
    assert "required" not in grow.parameters
