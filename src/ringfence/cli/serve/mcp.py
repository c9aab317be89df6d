"""`ringfence serve mcp`."""

import re
from contextlib import suppress
from typing import Any

import click

from ringfence.cli.serve.common import auth_option, listen, load, origin_option, run_app, wrong_call
from ringfence.errors import MissingExtraError, UsageError


@click.command("mcp")
@click.argument("target", metavar="MODULE:TOOLS")
@click.option(
    "--http",
    "address",
    metavar="[HOST:]PORT",
    help="Serve streamable HTTP at /mcp, in place of stdio. HOST is 127.0.0.1 by default.",
)
@auth_option
@origin_option
def serve_mcp(
    target: str, address: str | None, authenticate: Any, origins: tuple[str, ...]
) -> None:
    """Serve tools to MCP clients.

    TOOLS names a tool, a function, a toolset, an agent, a list of these, or an McpServer. Each
    client has a request context of its own.
    """
    if address is None and (authenticate or origins):
        raise wrong_call("--auth and --origin are for HTTP. Add --http PORT, or leave them out.")
    place = re.fullmatch(r"(?:\[?(.*?)\]?:)?([0-9]{1,5})", "0" if address is None else address)
    if place is None or int(place[2]) > 65535:
        raise wrong_call(f"--http {address!r} is not an address. Write 8000 or 127.0.0.1:8000.")
    try:
        from ringfence.mcp import McpServer

        found = load(target)
        server = found if isinstance(found, McpServer) else McpServer(found)
        app = server.http_app(authenticate=authenticate, origins=origins)
    except (MissingExtraError, UsageError) as error:
        raise wrong_call(error) from None
    if address is None:
        with suppress(KeyboardInterrupt):
            server.run_stdio()
    else:
        listener, url = listen(place[1] or "127.0.0.1", int(place[2]), authenticate)
        run_app(app, listener, f"{url}/mcp")
