"""Whatever a server sends as a tool, a result or an error is used, or is set aside."""

import json
from contextlib import suppress

import httpx2
from hypothesis import given, settings
from hypothesis import strategies as st
from mcp import types
from mcp.types.version import HANDSHAKE_PROTOCOL_VERSIONS

from ringfence import ToolError
from ringfence.mcp.client.causes import cause_in, is_page
from ringfence.mcp.client.listing import sifted
from ringfence.mcp.client.remote import Limits
from ringfence.mcp.client.results import mend, result_value
from ringfence.models import File, Image

quick = settings(max_examples=50)
odd = st.sampled_from([None, True, 1, "", "x y\n", "aGk=", "/w==", "é", [], [1], {}, {"a": []}])


def record(**usual):
    """Each field is as usual, odd or missing."""
    given = {k: v if isinstance(v, st.SearchStrategy) else st.just(v) for k, v in usual.items()}
    spoiled = st.dictionaries(st.sampled_from([*usual]), odd | st.just(...), max_size=2)
    return st.builds(
        lambda good, bad: {k: v for k, v in (good | bad).items() if v is not ...},
        st.fixed_dictionaries(given),
        spoiled,
    )


kinds = st.sampled_from(["text", "image", "audio", "resource", "resource_link"])
resources = record(uri="file:///a%ff/", blob="aGk=") | record(uri="a:b", text="t")
blocks = record(
    type=kinds, text="t", data="aGk=", mimeType="a/b", uri="a:b", name="n", resource=resources
)


@quick
@given(st.lists(blocks | odd, max_size=3), odd, st.booleans())
def test_any_result_is_text_and_files_or_a_tools_error(content, structured, failed):
    mend(result := {"content": content, "structuredContent": structured, "isError": failed})
    with suppress(*[ToolError] * failed):
        value = result_value(types.CallToolResult.model_validate(result, by_name=False), "read")
        assert not failed
        assert all(isinstance(part, str | Image | File) for part in value)


@quick
@given(
    record(
        name="t",
        description="d",
        annotations=record(readOnlyHint=True, title="t"),
        inputSchema=record(type="object", properties=record(a={}), required=["a"]),
    )
    | odd
)
def test_any_tool_can_be_offered(sent):
    kept = sifted(sent, HANDSHAKE_PROTOCOL_VERSIONS[-1])
    tool = Limits(None).tool("s", types.Tool.model_validate(kept, by_name=False), lambda c, a: "")
    assert (tool.name[:8], tool.parameters["type"]) == ("mcp__s__", "object")


pages = record(mode="url", url="https://a.example", message="m", elicitationId="1")
errors = record(
    code=types.URL_ELICITATION_REQUIRED,
    message="m\x1b",
    data=record(elicitations=st.lists(pages, max_size=2)),
)
challenges = st.lists(st.sampled_from(["Bearer ", "scope=", '"', "a", ",", " ", "\\", "\t"]))


@quick
@given(st.integers(400, 599), record(jsonrpc="2.0", id=1, error=errors), challenges.map("".join))
def test_any_refusal_has_a_printable_cause(status, body, challenge):
    headers, request = {"www-authenticate": challenge}, httpx2.Request("POST", "http://a.example")
    cause = cause_in(
        httpx2.Response(status, headers=headers, content=json.dumps(body), request=request)
    )
    assert (cause.status, cause.text.isprintable()) == (status, True)
    assert all(map(is_page, cause.urls))
