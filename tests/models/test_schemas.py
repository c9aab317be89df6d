import copy
from typing import Any, Literal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from jsonschema import Draft202012Validator
from pydantic import BaseModel, TypeAdapter, create_model

from ringfence.models.formats.schemas import for_ollama, for_output, for_tool
from tests.models.test_sse import quick
from tests.models.vendors import nodes


class Tree(BaseModel):
    title: str
    twigs: list["Tree"]


def holding(kind):
    return create_model("Holder", it=(kind, ...)).model_json_schema()


@pytest.mark.parametrize(
    ("kind", "value"),
    [(tuple[int, int], [1, 2]), (tuple[int, str] | None, [1, "a"]), (list[tuple[()]], [[]])],
)
def test_every_array_gets_items_and_takes_what_it_took(kind, value):
    schema = for_tool(holding(kind), inline=False)
    assert all("items" in node for node in nodes(schema) if node.get("type") == "array")
    Draft202012Validator(schema).validate({"it": value})


def test_a_definition_that_holds_itself_is_shown_once_and_kept():
    schema = for_tool(holding(Tree), inline=True)
    assert schema["properties"]["it"]["required"] == ["title", "twigs"]
    twig = {"title": "a", "twigs": []}
    Draft202012Validator(schema).validate({"it": {"title": "b", "twigs": [twig]}})


def test_definitions_that_double_at_each_level_stay_small():
    levels = {str(n): {"anyOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(60)}
    schema = for_tool({"properties": {"a": {"$ref": "#/$defs/0"}}, "$defs": levels}, inline=True)
    assert len(list(nodes(schema))) < 11_000


def test_ollama_is_told_in_the_keywords_that_it_keeps():
    given = {"a": True, "b": {"oneOf": [{"const": 1}]}, "c": {"allOf": [{"type": "string"}]}}
    told = {"a": {}, "b": {"anyOf": [{"enum": [1]}]}, "c": {"type": "string"}}
    assert for_ollama({"properties": given}) == {"properties": told}


@pytest.mark.parametrize("kind", [Tree, Any, dict[str, int], tuple[int, str], list[Any]])
def test_what_no_vendor_can_hold_a_model_to(kind):
    assert for_output(holding(kind)) is None
    assert for_output(TypeAdapter(list[int]).json_schema()) is None


def test_a_field_may_be_named_like_a_keyword():
    fields = dict.fromkeys(("default", "format", "items"), (Literal["a", "b"], "a"))
    schema = for_output(create_model("Odd", **fields).model_json_schema())
    assert schema["required"] == [*fields]
    assert schema["properties"]["default"].keys() == {"enum", "title", "type"}


KEYS = ("type", "properties", "items", "prefixItems", "anyOf", "allOf", "$ref", "$defs", "a")
LEAVES = st.sampled_from(["array", "object", "#/$defs/a", True, None])


@quick
@given(
    st.dictionaries(
        st.sampled_from(KEYS),
        st.recursive(
            LEAVES,
            lambda s: st.lists(s, max_size=2) | st.dictionaries(st.sampled_from(KEYS), s),
            max_leaves=12,
        ),
    )
)
def test_any_schema_is_taken_and_left_unchanged(schema):
    before = copy.deepcopy(schema)
    for_ollama(for_tool(schema, inline=True))
    for_output(schema)
    assert schema == before
