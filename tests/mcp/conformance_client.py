"""An application on `McpManager`, for the conformance suite to run: it calls every tool once."""

import asyncio
import json
import os
import sys
import time
from dataclasses import replace

import httpx2
import jwt
from mcp.client.oauth import (
    OAuthApp,
    RegisteredClient,
    ServerSettings,
    client_credentials,
    jwt_bearer,
)

from ringfence import RequestContext
from ringfence.mcp import McpManager, TokenStore
from ringfence.store import open_store

URL, SCENARIO = sys.argv[-1], os.environ["MCP_CONFORMANCE_SCENARIO"]
GIVEN = json.loads(os.environ.get("MCP_CONFORMANCE_CONTEXT", "{}"))


async def sign(audience):
    names = {"iss": GIVEN["client_id"], "sub": GIVEN["client_id"], "aud": audience}
    claims = {**names, "exp": int(time.time()) + 60, "jti": os.urandom(8).hex()}
    return jwt.encode(claims, GIVEN["private_key_pem"], GIVEN["signing_algorithm"])


async def exchange(grant):
    form = {
        "grant_type": "urn:ietf:params:oauth:grant-type:token-exchange",
        "requested_token_type": "urn:ietf:params:oauth:token-type:id-jag",
        "subject_token_type": "urn:ietf:params:oauth:token-type:id_token",
        "subject_token": GIVEN["idp_id_token"],
        "client_id": GIVEN["idp_client_id"],
        "audience": grant.issuer,
        "resource": grant.resource,
    }
    async with httpx2.AsyncClient() as http:
        return (await http.post(GIVEN["idp_token_endpoint"], data=form)).json()["access_token"]


async def settings(store):
    """What the scenario has told the application's operator."""
    if "client_id" not in GIVEN:
        # Two of the suite's authorization servers fall short of what the SDK asks by default:
        # one sends no `iss`, and one's metadata names another issuer.
        return ServerSettings(
            allow_fixed_redirect_uri="cimd" in SCENARIO,
            skip_issuer_metadata_validation="metadata-backcompat" in SCENARIO,
        )
    found = await OAuthApp("ringfence", store=store).auth(URL, user_id="operator").discover()
    client = RegisteredClient(
        issuer=found.authorization_server.issuer,
        client_id=GIVEN["client_id"],
        client_secret=GIVEN.get("client_secret"),
        assertion_provider=sign if "private_key_pem" in GIVEN else None,
    )
    chosen = ServerSettings(client=client)
    if "pre-registration" in SCENARIO:
        return chosen
    grant = jwt_bearer(exchange) if "idp_id_token" in GIVEN else client_credentials
    return replace(chosen, grant=grant, scopes=[])


async def main():
    async def sign_in(ctx, server, url):
        async with httpx2.AsyncClient() as browser:
            await manager.finish_sign_in(ctx, (await browser.get(url)).headers["location"])
        return True

    store = TokenStore(open_store("memory:"))
    oauth = OAuthApp(
        "ringfence",
        store=store,
        redirect_uri="http://127.0.0.1/{issuer_hash}/callback",
        client_metadata_url="https://conformance-test.local/client-metadata.json",
        server_settings={URL: await settings(store)},
    )
    manager = McpManager({"suite": {"url": URL}}, oauth=oauth, sign_in=sign_in)
    async with manager, RequestContext(owner="ada") as ctx:
        for tool in await manager.get_tools(ctx):
            print(await tool.invoke(ctx, dict.fromkeys(tool.parameters.get("required", ()), 2)))


asyncio.run(main())
