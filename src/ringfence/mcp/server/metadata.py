"""Telling OAuth clients where to sign in (RFC 9728). Tokens are the application's business."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

from mcp.shared.auth import ProtectedResourceMetadata
from pydantic import ValidationError
from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import JSONResponse, PlainTextResponse

from ringfence._messages import copy_nested
from ringfence.errors import UsageError
from ringfence.integrations.guard import App, Receive, Scope, Send
from ringfence.tools.arguments import explain

WELL_KNOWN = "/.well-known/oauth-protected-resource"
_PLAIN = r"[!#-\[\]-~]+"  # What can stand between quotes in a header.


class ProtectedResource:
    def __init__(self, fields: Mapping[str, Any]) -> None:
        example = 'Write oauth={"authorization_servers": ["https://login.example"]}.'
        if not isinstance(fields, Mapping):
            raise UsageError(f"oauth must be a dict. {example}")
        try:
            ProtectedResourceMetadata.model_validate({"resource": "http://localhost", **fields})
        except ValidationError as error:
            raise UsageError(f"oauth is not valid: {explain(error)}. {example}") from None
        # As they were given: clients compare an issuer letter for letter.
        self._fields = {"bearer_methods_supported": ["header"], **copy_nested(dict(fields))}
        self._scopes = self._fields.get("scopes_supported") or []
        words = [*self._scopes, self._fields.get("resource", "/")]
        if not all(isinstance(word, str) and re.fullmatch(_PLAIN, word) for word in words):
            raise UsageError("Write oauth's resource and scopes in ASCII, with no space or quote.")

    def before(self, app: App) -> App:
        """An app that answers for the metadata, and points to it from each of `app`'s 401s."""

        async def with_metadata(scope: Scope, receive: Receive, send: Send) -> None:
            await self._serve(app, scope, receive, send)

        return with_metadata

    async def _serve(self, app: App, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await app(scope, receive, send)
        headers = Headers(raw=scope["headers"])
        resource = self._fields.get("resource")
        if resource is None:
            host = headers.get("host", "")
            if not re.fullmatch(r"[\w.:\[\]-]+", host, re.ASCII):
                return await PlainTextResponse("Host is not valid.", 400)(scope, receive, send)
            resource = f"{scope['scheme']}://{host}{quote(scope.get('root_path', ''))}/mcp"
        if WELL_KNOWN in scope["path"]:
            public = {"Access-Control-Allow-Origin": "*", "Access-Control-Allow-Headers": "*"}
            document = JSONResponse({**self._fields, "resource": resource}, headers=public)
            return await document(scope, receive, send)
        # Beneath the mount point, since a mounted app is not asked about the site's root.
        base, endpoint = re.subn(r"(?<!/)/mcp/?$", "", resource)
        found_at = f"{base.rstrip('/')}{WELL_KNOWN}{'/mcp' * endpoint}"
        challenge = f'Bearer resource_metadata="{found_at}"'
        if self._scopes:
            challenge += f', scope="{" ".join(self._scopes)}"'
        if "authorization" in headers:
            challenge += ', error="invalid_token"'

        async def point(message: Scope) -> None:
            if message.get("status") == 401:
                MutableHeaders(scope=message)["www-authenticate"] = challenge
            await send(message)

        return await app(scope, receive, point)
