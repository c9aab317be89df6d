"""One HTTP request that has passed the guard: the card, A2A's own methods, or the facade's."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from hashlib import sha256
from importlib.metadata import version
from typing import Any
from urllib.parse import quote

from a2a.server.context import ServerCallContext
from a2a.server.request_handlers.response_helpers import build_error_response
from a2a.server.routes.common import DefaultServerCallContextBuilder
from a2a.server.routes.jsonrpc_dispatcher import JsonRpcDispatcher
from a2a.types import AgentCard
from a2a.utils.errors import ContentTypeNotSupportedError, VersionNotSupportedError
from google.protobuf.json_format import MessageToDict, ParseDict, ParseError
from pydantic_core import from_json
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from ringfence.a2a import rpc
from ringfence.a2a.facade import A2aLocalFacade
from ringfence.a2a.tasks.keeper import Refusal
from ringfence.a2a.tasks.methods import CONTEXT, Tasks
from ringfence.context import RequestContext, inner
from ringfence.errors import UsageError
from ringfence.integrations.guard import OWNER, Receive, Scope, Send

CARD_PATH = "/.well-known/agent-card.json"
_OLD_METHODS = ("message/", "tasks/", "agent/")


def make_card(name: str, secured: bool, files: bool, fields: Mapping[str, Any]) -> dict[str, Any]:
    about = f"Hand a task to {name}, and get its answer."
    plain, media = (
        ["text/plain", "application/json"],
        ["image/png", "image/jpeg", "application/pdf"],
    )
    card = {
        "name": name,
        "description": about,
        "version": version("ringfence"),
        "capabilities": {"streaming": True, "pushNotifications": False},
        "defaultInputModes": plain + media,
        "defaultOutputModes": plain + media * files,
        "skills": [{"id": name, "name": name, "description": about, "tags": ["general"]}],
    }
    if secured:
        card["securitySchemes"] = {"bearer": {"httpAuthSecurityScheme": {"scheme": "Bearer"}}}
        card["securityRequirements"] = [{"schemes": {"bearer": {}}}]
    try:
        return dict(MessageToDict(ParseDict({**card, **fields}, AgentCard())))
    except (ParseError, TypeError) as error:
        raise UsageError(f"card does not fit A2A's AgentCard: {error}") from None


class Endpoint:
    def __init__(
        self,
        tasks: Tasks,
        facade: A2aLocalFacade,
        card: Mapping[str, Any],
        url: str | None,
        context: Callable[[str], RequestContext],
    ) -> None:
        self._dispatcher = JsonRpcDispatcher(tasks, _CallContexts())
        self._facade, self._card, self._url, self._context = facade, card, url, context

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        route = scope["method"], scope["path"]
        if route == ("POST", "/"):
            async with inner.claim(self._context(scope[OWNER]), scope[OWNER]) as ctx:
                reply = await self._answer(ctx, Request({**scope, CONTEXT: ctx}, receive))
                return await reply(scope, receive, send)
        if route == ("GET", CARD_PATH):
            root = quote(scope.get("root_path", "").rstrip("/"))
            host = Request(scope).headers.get("host", "localhost")
            url = self._url or f"{scope.get('scheme', 'http')}://{host}{root}/"
            interface = {"url": url, "protocolBinding": "JSONRPC", "protocolVersion": "1.0"}
            reply = _json({"supportedInterfaces": [interface], **self._card})
            tag = f'"{sha256(reply.body).hexdigest()[:32]}"'
            if tag in Request(scope).headers.get("if-none-match", ""):
                reply = Response(status_code=304)
            reply.headers.update({"etag": tag, "cache-control": "private, max-age=300"})
        else:
            problem = f"Send JSON-RPC with POST to /, or GET {CARD_PATH}."
            reply = _json(rpc.error_response(None, -32600, problem), 404)
        return await reply(scope, receive, send)

    async def _answer(self, ctx: RequestContext, request: Request) -> Response:
        try:
            # Stricter than the SDK's parser, which lets in what the SDK cannot send back.
            body = from_json(await request.body(), allow_inf_nan=False)
        except ValueError as error:
            # JSON is taken under any type, since `curl -d` calls it a form.
            if "json" not in request.headers.get("content-type", "json").lower():
                why = f"Send JSON, with Content-Type: application/json. This is not JSON: {error}."
                return _json(build_error_response(None, ContentTypeNotSupportedError(why)))
            return _json(rpc.error_response(None, rpc.PARSE_ERROR, f"This is not JSON: {error}."))
        try:
            if rpc.method_of(body) not in JsonRpcDispatcher.METHOD_TO_MODEL:
                return _json(await self._other_method(ctx, request, body))
            rpc.params_of(body)
            reply = await self._dispatcher.handle_requests(request)
        except Exception as error:
            return _json(rpc.failure(body, error.error if isinstance(error, Refusal) else error))
        sent = json.loads(bytes(reply.body)) if isinstance(reply, JSONResponse) else {}
        if sent.get("error", {}).get("code") == rpc.INTERNAL_ERROR:
            # The SDK has logged it, and would also show the caller the exception's text.
            return _json(rpc.error_response(body, rpc.INTERNAL_ERROR, rpc.INTERNAL_MESSAGE))
        return reply

    async def _other_method(self, ctx: RequestContext, request: Request, body: Any) -> object:
        answer = await self._facade.adispatch(ctx, body)
        if (
            body["method"].startswith(_OLD_METHODS)
            and answer.get("error", {}).get("code") == rpc.NO_METHOD
            and not request.headers.get("a2a-version", "").startswith("1")
        ):
            why = "That is a method of A2A 0.3. Use A2A 1.0, with the header A2A-Version: 1.0."
            return build_error_response(rpc.id_of(body), VersionNotSupportedError(why))
        return answer


class _CallContexts(DefaultServerCallContextBuilder):
    def build(self, request: Request) -> ServerCallContext:
        call = super().build(request)
        call.state[CONTEXT] = request.scope[CONTEXT]
        return call


def _json(data: object, status: int = 200) -> Response:
    return Response(json.dumps(data), status, media_type="application/json")
