import datetime
import functools
import json
import math
import sys
from collections import defaultdict
from types import MappingProxyType
from typing import Annotated

import jsonschema
import pytest
from pydantic import BaseModel, Field

from ringfence import RequestContext, Tool, ToolError, tool
from ringfence.errors import UsageError


class Address(BaseModel, strict=True):
    city: str
    since: datetime.date


@tool
async def send(
    to: Address,
    request: RequestContext,
    copies: Annotated[int, Field(ge=1)] = 1,
    tags: list[str] = [],  # noqa: B006
    note: str = Field("none", description="From the field."),
):
    """Send a letter.

    It goes by post.

    Args:
        to: Where it goes.
        note: From the docstring.
    """
    tags.append("seen")
    return to, request, copies, tags, note


TO = {"city": "Oslo", "since": "2020-01-02"}


def test_the_schema_comes_from_hints_and_docstring_and_hides_the_context():
    properties = send.parameters["properties"]
    assert (send.name, send.description) == ("send", "Send a letter.\n\nIt goes by post.")
    assert set(properties) == {"to", "copies", "tags", "note"}
    assert send.parameters["required"] == ["to"]
    assert properties["to"]["description"] == "Where it goes."
    assert properties["note"]["description"] == "From the field."
    assert properties["copies"] == {"default": 1, "minimum": 1, "type": "integer"}
    jsonschema.validate({"to": TO}, send.parameters)


async def test_arguments_become_typed_objects_and_defaults_are_not_shared():
    ctx = RequestContext()
    expected = (Address(city="Oslo", since=datetime.date(2020, 1, 2)), ctx, 1, ["seen"], "none")
    assert await send.invoke(ctx, {"to": TO}) == expected
    assert await send.invoke(ctx, MappingProxyType({"to": TO})) == expected


@pytest.mark.parametrize(
    ("arguments", "why"),
    [
        ({}, "to: Field required"),
        ({"to": TO, "copies": 0}, "copies: Input should be greater"),
        ({"to": TO, "request": "forged"}, "request: Extra inputs"),
        ({"to": object()}, "not a JSON value"),
        ('{"to": {"ci', "Invalid JSON"),
        ("[1]", "object"),
        ("[" * 100_000, "recursion limit"),
        ('{"to": "\ud800"}', "Bad arguments"),
    ],
    ids=range(8),
)
async def test_bad_arguments_are_explained(arguments, why):
    with pytest.raises(ToolError, match=why):
        await send.invoke(RequestContext(), arguments)


async def test_methods_partials_and_callable_objects_are_tools():
    marker = object()

    class Mailer:
        sender = "ada"

        @tool(max_calls=1)
        async def mail(self, to: str, ctx: "RequestContext | None" = None, key: str = marker):
            return self.sender, to, ctx, key

        async def __call__(self, to: str):
            return to

        letters = send

    def query(sql: str, database: str):
        """Ask."""
        return sql, database

    ctx, mailer, bound = RequestContext(), Mailer(), tool(functools.partial(query, database="mine"))
    assert await mailer.mail.invoke(ctx, {"to": "bo"}) == ("ada", "bo", ctx, marker)
    with pytest.raises(ToolError, match="skipped"):
        await mailer.mail.invoke(ctx, {"to": "bo"})
    assert (mailer.letters, repr(Mailer.mail)) == (send, "Tool('mail')")
    assert await tool(mailer).invoke(ctx, {"to": "bo"}) == "bo"
    assert (bound.name, bound.description, bound(sql="x")) == ("query", "Ask.", ("x", "mine"))
    with pytest.raises(ToolError, match="database: Extra"):
        await bound.invoke(ctx, {"sql": "x", "database": "theirs"})


async def test_a_given_schema_passes_the_arguments_on_as_they_are():
    raw = Tool(lambda ctx, arguments: arguments, name="raw", parameters={"type": "object"})
    assert await raw.invoke(RequestContext(), '{"any": [1]}') == {"any": [1]}
    with pytest.raises(ToolError, match="JSON object"):
        await raw.invoke(RequestContext(), "1")


def generator():
    yield


def unknown(value: "Missing"): ...  # noqa: F821
def opaque(value: functools.partial): ...


@pytest.mark.parametrize(
    ("mistake", "fix"),
    [
        (lambda: tool(lambda: 1), "Pass name="),
        (lambda: tool(lambda ctx: 1, name="t"), "ctx: RequestContext"),
        (lambda: tool(lambda *args: 1, name="t"), "named parameter"),
        (lambda: tool(unknown), "'Missing' is not defined"),
        (lambda: tool(opaque), "types that pydantic knows"),
        (lambda: tool(generator), "returns its result"),
        (lambda: tool("send"), "get_tools"),
        (lambda: tool(send), r"wrap its \.fn"),
        (lambda: tool(send.fn, max_calls=-1), "0 or more"),
    ],
)
def test_a_mistake_names_its_fix(mistake, fix):
    with pytest.raises(UsageError, match=fix):
        mistake()


def test_a_tool_cannot_be_changed():
    with pytest.raises(AttributeError, match="shared between requests"):
        send.max_calls = 5


def test_a_given_schema_keeps_the_docstring_as_the_description():
    def search(ctx, arguments):
        """Search the notes."""

    assert tool(search, parameters={"type": "object"}).description == "Search the notes."


async def test_a_default_that_json_cannot_hold_stays_out_of_the_schema():
    async def find(most: float = math.inf, span: tuple[float, float] = (0, math.inf)):
        return most, span

    assert "default" not in json.dumps(tool(find).parameters, allow_nan=False)
    assert await tool(find).invoke(RequestContext()) == (math.inf, (0, math.inf))


@pytest.mark.skipif(sys.version_info < (3, 14), reason="Annotations are deferred from 3.14.")
def test_a_deferred_annotation_may_name_what_only_type_checkers_import():
    exec("def read(ctx: RequestContext, page: int) -> Unimported: ...", module := {})
    assert list(tool(module["read"]).parameters["properties"]) == ["page"]


@pytest.mark.parametrize("behind", [{"seen": []}, defaultdict(list), defaultdict(list, other=[])])
async def test_a_view_as_a_default_carries_nothing_to_the_next_call(behind):
    view = MappingProxyType(behind)

    @tool
    async def note(text: str, notes: dict = view):
        notes["seen"].append(text)
        return notes["seen"]

    assert [await note.invoke(RequestContext(), {"text": text}) for text in "ab"] == [["a"], ["b"]]
