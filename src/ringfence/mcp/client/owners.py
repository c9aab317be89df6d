"""Each owner's own connection to a server. It lives on the manager's loop."""

from __future__ import annotations

from contextlib import suppress

from mcp.client.oauth import OAuthError

from ringfence.mcp.client.connection import Connection
from ringfence.mcp.client.pool import Server
from ringfence.mcp.client.transport import Caller

MAX_OWNERS = 1024


class Owners:
    """A server's connections by owner. The one that was used longest ago makes room."""

    def __init__(self, server: Server) -> None:
        self.shared = Connection(server, shared=True)
        self._table: dict[object, Connection] = {}

    async def find(self, caller: Caller) -> Connection:
        if not (caller.headers or caller.auth):
            return self.shared
        grant: object = None
        if caller.auth:
            # Read each time: another process may have signed this owner in, or erased them.
            with suppress(OAuthError):  # The request itself will fail, and say why.
                status = await caller.auth.status()
                grant = (status.state, status.scopes)
        key = (caller.owner, caller.headers)
        found = self._table.pop(key, None)
        if found and grant is not None and found.grant != grant:
            found.retire()
            found = None
        if found is None:
            found = Connection(self.shared.server, through=None if caller.auth else self.shared)
            found.grant = grant
        self._table[key] = found
        if len(self._table) > MAX_OWNERS:
            self._table.pop(next(iter(self._table))).retire()
        return found
