"""A server's list of tools, as one caller was given it."""

from __future__ import annotations

from contextlib import suppress
from math import inf
from time import perf_counter
from typing import Any, NamedTuple

from mcp import Client, MCPError, types
from mcp.types.methods import validate_server_result

from ringfence.mcp.client.causes import Cause, Unreachable
from ringfence.tools import Tool

MAX_PAGES = 100
# A list is asked for again after this long, since a notice of change can be lost.
LIST_SECONDS = 60.0
READER = "read_linked_resource"
_SKIPPED = "ringfence/skipped"


class Offer(NamedTuple):
    """What the server said.

    Attributes:
        skipped: The names of the tools whose definitions are not valid.
        readable: It serves resources.
    """

    definitions: tuple[types.Tool, ...] = ()
    skipped: tuple[str, ...] = ()
    instructions: str = ""
    readable: bool = False


class Listing(NamedTuple):
    """An offer, the tools made from it, and how long they will do.

    Attributes:
        cause: Why the last attempt to list failed. The tools are then those from before.
        failing_since: When the attempts began to fail.
    """

    asked_at: float = -inf
    lasts: float = 0.0
    offer: Offer = Offer()
    tools: tuple[Tool, ...] = ()
    cause: Cause | None = None
    failing_since: float = inf


async def read_offer(client: Client, *, obey_ttl: bool) -> Listing:
    """Every page of the list. Its tools are left for the caller to make."""
    asked_at, lasts, cursor = perf_counter(), LIST_SECONDS, None
    found: dict[str, types.Tool] = {}
    if client.server_capabilities.tools is None:
        return Listing(asked_at, inf)
    for _ in range(MAX_PAGES):
        try:
            page, known = await client.list_tools(cursor=cursor), len(found)
        except MCPError as error:
            if cursor != "" or error.code != types.INVALID_PARAMS:
                raise
            break
        found.update((tool.name, tool) for tool in page.tools)
        if obey_ttl:
            lasts = min(lasts, page.ttl_ms / 1000)
        # An empty cursor is a cursor. But some servers mean "no more" by it, and so start
        # again, or refuse it.
        if page.next_cursor is None or (cursor == "" and len(found) == known):
            break
        cursor = page.next_cursor
    else:
        raise Unreachable(Cause(f"its list of tools has over {MAX_PAGES} pages"))
    skipped = tuple(name for name, tool in found.items() if _SKIPPED in (tool.meta or {}))
    usable = tuple(tool for name, tool in found.items() if name not in skipped and _for_model(tool))
    readable = client.server_capabilities.resources is not None and READER not in found
    return Listing(asked_at, lasts, Offer(usable, skipped, client.instructions or "", readable))


def sifted(tool: Any, revision: str) -> Any:
    """The tool, or a marker in its place: the SDK refuses a whole list for one bad entry."""
    page = {"tools": [tool], "resultType": "complete", "ttlMs": 0, "cacheScope": "private"}
    with suppress(ValueError):
        validate_server_result("tools/list", revision, page)
        schema = types.Tool.model_validate(tool, by_name=False).input_schema
        # A provider would refuse the whole request for one of these.
        fields, required = schema.get("properties", {}), schema.get("required", [])
        if isinstance(fields, dict | None) and isinstance(required, list | None):
            return tool
    name = tool.get("name") if isinstance(tool, dict) else tool
    return {"name": f"{name!r:.80}", "inputSchema": {"type": "object"}, "_meta": {_SKIPPED: True}}


def _for_model(tool: types.Tool) -> bool:
    """An MCP App keeps some tools for its own page."""
    ui = (tool.meta or {}).get("ui")
    audience = ui.get("visibility") if isinstance(ui, dict) else None
    return not isinstance(audience, list) or "model" in audience
