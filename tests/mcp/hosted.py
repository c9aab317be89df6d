"""A hosted server on the SDK alone: its authorization server, and an MCP server behind it."""

import asyncio
import json
import secrets
import sys
import time
from contextlib import contextmanager

import httpx2
from mcp import types
from mcp.client.oauth import OAuthApp
from mcp.server import Server
from mcp.server.auth import provider
from mcp.server.auth.settings import AuthSettings, ClientRegistrationOptions
from mcp.shared.auth import OAuthToken
from starlette.responses import Response

from ringfence import RequestContext
from ringfence.mcp import McpManager, TokenStore
from ringfence.store import open_store
from tests.mcp.support import on_loopback


class Hosted:
    """The owner who signs in is whoever `browse` is told. Refresh tokens work once."""

    def __init__(self):
        self.clients, self.codes, self.access, self.refresh = {}, {}, {}, {}
        self.refreshed, self.sent = [], []
        self.url = self.issuer = self.app = None

    async def browse(self, url, person):
        """Sign in as a person would, and give the URL that the browser comes back to."""
        async with httpx2.AsyncClient(verify=False) as browser:
            back = (await browser.get(url)).headers["location"]
        self.codes[httpx2.URL(back).params["code"]].subject = person
        return back

    async def get_client(self, client_id):
        return self.clients.get(client_id)

    async def register_client(self, client):
        self.clients[client.client_id] = client

    async def authorize(self, client, params):
        code = secrets.token_hex(20)
        fields = params.model_dump(exclude={"state"}) | {"scopes": params.scopes or []}
        self.codes[code] = provider.AuthorizationCode(
            code=code, client_id=client.client_id, expires_at=time.time() + 300, **fields
        )
        back = str(params.redirect_uri)
        return provider.construct_redirect_uri(back, code=code, state=params.state)

    async def load_authorization_code(self, client, code):
        return self.codes.get(code)

    async def exchange_authorization_code(self, client, code):
        return self._issue(self.codes.pop(code.code))

    async def load_refresh_token(self, client, token):
        return self.refresh.get(token)

    async def exchange_refresh_token(self, client, token, scopes):
        self.refreshed.append(token.subject)
        return self._issue(self.refresh.pop(token.token))

    async def load_access_token(self, token):
        return self.access.get(token)

    verify_token = load_access_token

    def _issue(self, grant):
        access, refresh = (f"{grant.subject}.{secrets.token_hex(8)}" for _ in range(2))
        facts = grant.model_dump(include={"client_id", "scopes", "subject", "resource"})
        self.access[access] = provider.AccessToken(token=access, **facts)
        self.refresh[refresh] = provider.RefreshToken(token=refresh, **facts)
        scope = " ".join(grant.scopes)
        return OAuthToken(access_token=access, refresh_token=refresh, expires_in=3600, scope=scope)

    async def list_tools(self, request, params):
        names = ["who", "write", f"only_{request.request.user.access_token.subject}"]
        tools = [types.Tool(name=name, input_schema={"type": "object"}) for name in names]
        return types.ListToolsResult(tools=tools)

    async def call_tool(self, request, params):
        facts = [request.request.user.access_token.subject, request.meta.get("owner")]
        return types.CallToolResult(content=[types.TextContent(text=json.dumps(facts))])

    async def __call__(self, scope, receive, send):
        headers = dict(scope.get("headers", ()))
        token = headers.get(b"authorization", b"").decode().removeprefix("Bearer ")
        if scope.get("path") == "/mcp":
            self.sent.append((token, headers.get(b"mcp-session-id")))
        if headers.get(b"mcp-name") == b"write" and "write" not in self.access[token].scopes:
            challenge = {"www-authenticate": 'Bearer error="insufficient_scope", scope="write"'}
            return await Response(status_code=403, headers=challenge)(scope, receive, send)
        return await self.app(scope, receive, send)


@contextmanager
def hosted(wrap=lambda app: app):
    host = Hosted()

    def build(url):
        host.url, host.issuer = url, url.removesuffix("/mcp")
        settings = AuthSettings(
            issuer_url=host.issuer,
            resource_server_url=url,
            validate_token_resource=True,
            required_scopes=["read"],
            client_registration_options=ClientRegistrationOptions(enabled=True),
        )
        server = Server(
            "hosted",
            get_tool_input_schema=lambda name: None,
            on_list_tools=host.list_tools,
            on_call_tool=host.call_tool,
        )
        host.app = server.streamable_http_app(
            auth=settings, token_verifier=host, auth_server_provider=host
        )
        return wrap(host)

    with on_loopback(build=build):
        yield host


def oauth_app(store):
    back = "http://127.0.0.1/oauth/{issuer_hash}"
    return OAuthApp("Tests", store=TokenStore(store), redirect_uri=back)


async def work(store_url, url):
    """A worker process. For each owner on its input, it prints whom five calls at once were for."""
    with open_store(store_url) as store:
        async with McpManager({"h": {"url": url}}, oauth=oauth_app(store)) as manager:
            for line in sys.stdin:
                ctx = RequestContext(owner=line.strip())
                calls = [tool.invoke(ctx) for tool in (await manager.get_tools(ctx))[:1] * 5]
                answers = [json.loads(answer)[0] for answer in await asyncio.gather(*calls)]
                print(json.dumps(answers), flush=True)


if __name__ == "__main__":
    asyncio.run(work(*sys.argv[1:]))
