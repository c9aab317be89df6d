import json
import re
from base64 import b64encode
from itertools import product

import pytest
from mcp import types

from ringfence import ToolError
from ringfence.mcp.client.remote import tool_name
from ringfence.mcp.client.results import result_value
from ringfence.mcp.schemas import check_arguments
from ringfence.mcp.server.convert import tool_result
from ringfence.models import File, Image
from tests.mcp.support import on_loopback

PNG = b"\x89PNG" + bytes(300)
PDF = b"%PDF-1.7 ..."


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
        schema = {"properties": properties}
        check_arguments("t", schema, {"far": 1})
        check_arguments("t", schema, {"odd": "x"})
    with pytest.raises(ToolError, match=r"n: x+' is not of type 'integer'") as caught:
        check_arguments("t", schema, {"n": "x" * 10_000})
    assert not fetched
    assert len(str(caught.value)) < 500


def read(*content, structured=None, **more):
    blocks = [types.TextContent(text=c) if isinstance(c, str) else c for c in content]
    return result_value(types.CallToolResult(content=blocks, structured_content=structured, **more))


def blob(data, kind=None):
    resource = types.BlobResourceContents(uri="x://a/b", mime_type=kind, blob=b64encode(data))
    return types.EmbeddedResource(resource=resource)


def picture(data, kind="image/png"):
    return types.ImageContent(data=b64encode(data), mime_type=kind)


def test_a_result_without_text_still_says_something():
    assert read(structured={"a": 1}) == '{"a":1}'
    with pytest.raises(ToolError, match="no reason"):
        read(is_error=True)
    with pytest.raises(ToolError, match=r"^No.\n\[an attachment, not shown\]\n.*7"):
        read("No.", picture(PNG), structured={"code": 7}, is_error=True)


@pytest.mark.parametrize(
    ("texts", "structured"),
    [
        (['{\n  "b": [1], "a": "\\u00e9"}'], {"a": "é", "b": [1]}),
        (["Found:", '{"a": 1, "b": 2}'], {"a": 1, "b": 2}),
        (["5"], {"result": 5}),
        (["5"], {"result": "5"}),
        (["a", "b"], {"result": ["a", "b"]}),
        (['{"a": 1}', '{"a": 2}'], {"result": [{"a": 1}, {"a": 2}]}),
    ],
)
def test_a_value_that_is_sent_twice_is_read_once(texts, structured):
    assert read(*texts, structured=structured) == "\n".join(texts)


def test_a_value_that_the_text_only_sums_up_is_read_too():
    assert read("Found 2.", structured={"ids": [7, 9]}) == 'Found 2.\n{"ids":[7,9]}'
    image, rest = read(picture(PNG), structured={"n": 1, "of": [b64encode(PNG).decode()]})
    assert (image, json.loads(rest)) == (Image.load(PNG), {"n": 1, "of": ["[as above]"]})


def test_pictures_and_files_are_judged_by_their_bytes_and_keep_their_order():
    parts = read("a", picture(PNG, "image/jpeg"), blob(PDF), blob(PNG), blob(b"x,y\n", "text/csv"))
    assert parts == ["a", Image.load(PNG), File.load(PDF, "b"), Image.load(PNG), "x,y\n"]
    sound = types.AudioContent(data="AA==", mime_type="audio/wav")
    broken = types.ImageContent(data="é", mime_type="image/png")
    link = types.ResourceLink(name="n", uri="x://n", description="Notes")
    assert read(sound, broken, blob(bytes(range(256))), link).splitlines() == [
        "[audio/wav audio, not shown]",
        "[image/png image, not shown]",
        "[binary resource x://a/b, not shown]",
        "[resource n: x://n] Notes",
    ]


def test_values_become_content():
    assert tool_result("\ud800").content[0].text == "?"
    assert tool_result('{"a": 1}').structured_content is None
    assert tool_result([1]).structured_content is None
    assert tool_result({"a": float("nan")}).structured_content == {"a": None}
    whole = types.CallToolResult(content=[])
    assert tool_result(whole) is whole
    pdf, far = File.load(PDF, "a b.pdf"), File("https://example.com/;base64,a.pdf", "far")
    sound, odd = File("data:audio/wav;base64,AA=="), File("data:text/plain;base64,/w==")
    mixed = ["look", Image.load(PNG), pdf, File.load(b"notes"), far, sound, odd]
    _, image, document, notes, link, audio, binary = tool_result(mixed).content
    assert (image.mime_type, audio.type, notes.resource.text) == ("image/png", "audio", "notes")
    assert (link.uri, binary.resource.blob) == (far.url, "/w==")
    assert document.resource.mime_type == "application/pdf"
    assert result_value(tool_result(["look", pdf])) == ["look", pdf]
