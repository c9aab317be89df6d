"""The back end that assigns through GitHub's REST API."""

from __future__ import annotations

import asyncio
import json
import os
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from math import inf
from threading import Lock
from types import MappingProxyType
from typing import TYPE_CHECKING, Self

from ringfence._runtime.checks import check_limit
from ringfence.assign.ledger import Target
from ringfence.context import RequestContext
from ringfence.errors import ToolError, UsageError
from ringfence.models.endpoint import _parse
from ringfence.models.failures import Failure, gist

if TYPE_CHECKING:
    from ringfence.models.pool import Pools

MAX_ATTEMPTS = 3
MAX_BODY = 4 << 20
LONGEST_LIMIT = 3600.0
_COPILOT = "copilot-swe-agent[bot]"
_UNKNOWN = "The outcome is unknown: look at the assignees before you try again."
_FIXES = MappingProxyType(
    {
        401: "Check the token.",
        403: "Give the token write access to issues and pull requests.",
        404: "Check the number, the repository's name, and that the token can see it.",
        410: "The issue was deleted, or the repository's issues are turned off.",
    }
)


class GitHub:
    """Assigns in one repository. One instance serves any number of threads and event loops.

    The agent `copilot` is GitHub's coding agent. Any other name is taken as a login.

    Args:
        repository: `owner/name`.
        token: By default `$GH_TOKEN` or `$GITHUB_TOKEN`. Copilot needs a user's token.
        base_url: By default `$GITHUB_API_URL`, or GitHub's public API. Another needs `token=`.
        timeout: Seconds for one HTTP request.
        max_wait: The longest wait for a rate limit to pass. With a longer one, the call fails.
    """

    def __init__(
        self,
        repository: str,
        *,
        token: str | None = None,
        base_url: str | None = None,
        timeout: float = 30.0,
        max_wait: float = 30.0,
    ) -> None:
        if not re.fullmatch(r"[\w-]{1,100}/(?!\.\.?$)[\w.-]{1,100}", str(repository), re.ASCII):
            raise UsageError("The repository is not valid. Write it like 'owner/name'.")
        if not timeout:
            raise UsageError(f"timeout is {timeout!r}. Use a number of seconds above 0.")
        check_limit("timeout", timeout, whole=False)
        check_limit("max_wait", max_wait, whole=False)
        usual = os.environ.get("GITHUB_API_URL") or "https://api.github.com"
        url = _parse(usual if base_url is None else base_url)
        # A base_url may be a tenant's own server, which must not get the operator's token.
        if token is None and url.geturl() == usual.rstrip("/"):
            token = os.environ.get("GH_TOKEN") or os.environ.get("GITHUB_TOKEN")
        if not (isinstance(token, str) and re.fullmatch(r"[!-~]+", token := token.strip())):
            raise UsageError(
                "GitHub needs a token, as one word of ASCII. Pass token=, or set GH_TOKEN, which "
                "is sent only to GITHUB_API_URL or to GitHub's public API."
            )
        self._repository, self._token, self._url = repository, token, url
        self._timeout, self._max_wait = timeout, max_wait or 0.0
        self._lock = Lock()
        self._pools: Pools | None = None
        self._not_before = -inf  # The limit is the token's, so it holds for every request.

    def __repr__(self) -> str:
        return f"GitHub({self._repository!r})"

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        """Close the connections. The end of their event loop does so too."""
        if self._pools:
            await self._pools.aclose()

    async def __call__(self, ctx: RequestContext, target: Target, agent: str) -> None:
        """Add the agent to the assignees, and see that it is there.

        Raises:
            ToolError: It is not. The message names the cause and the fix, and never the token.
        """
        login = _COPILOT if agent.lower() == "copilot" else agent
        for _ in range(MAX_ATTEMPTS):
            while (wait := self._not_before - time.monotonic()) > 0:
                if wait > self._max_wait:
                    raise ToolError(f"GitHub's rate limit is spent. Try again in {wait:.0f} s.")
                await asyncio.sleep(wait)
            ctx.require_open()
            status, headers, body = await self._post(target.number, login)
            # Only a rate limit is tried again. After anything else the agent may have started.
            if (wait := _limited_for(status, headers, body)) < 0:
                return self._judge(status, body, login)
            with self._lock:
                self._not_before = max(self._not_before, time.monotonic() + wait)
        raise ToolError(f"GitHub's rate limit refused {MAX_ATTEMPTS} attempts. Try again later.")

    async def _post(self, number: int, login: str) -> tuple[int, Mapping[str, str], bytes]:
        from ringfence.models.pool import Pools

        with self._lock:
            pools = self._pools = self._pools or Pools(self._url.geturl(), self._timeout)
        # A pull request is an issue to this endpoint.
        url = pools.url / f"repos/{self._repository}/issues/{number}/assignees"
        headers = {
            "accept": "application/vnd.github+json",
            "authorization": f"Bearer {self._token}",
            "user-agent": "ringfence",
            "x-github-api-version": "2022-11-28",
        }
        try:
            async with asyncio.timeout(self._timeout):
                with pools.current() as session:
                    post = session.post(
                        url, json={"assignees": [login]}, headers=headers, allow_redirects=False
                    )
                    async with await pools.wait(post, inf) as response:
                        body = b""
                        while len(body) <= MAX_BODY and (chunk := await pools.read(response, inf)):
                            body += chunk
                        return response.status, response.headers, body
        except TimeoutError:
            why = f"did not answer in {self._timeout:g} s. {_UNKNOWN}"
        except Failure as failure:
            sent = failure.cause == "broke off its reply"
            why = f"{failure.cause}. {_UNKNOWN if sent else 'Check base_url and the network.'}"
        # Raised out here so that it has no __context__: aiohttp's errors hold the headers.
        raise ToolError(f"GitHub {why}")

    def _judge(self, status: int, body: bytes, login: str) -> None:
        if status >= 300:
            if status < 400:
                fix = "The repository or the issue has moved. Use its new name or number."
            else:
                fix = _FIXES.get(status, "Check the agent's name." if status < 500 else _UNKNOWN)
            failure = Failure(f"answered {status}", fix, said=gist(body))
            raise ToolError(failure.explain("GitHub", 1, (self._token,)))
        try:
            assigned = any(_is(user, login.lower()) for user in json.loads(body)["assignees"] or ())
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
            raise ToolError(
                f"GitHub's answer is not an issue. Check base_url. {_UNKNOWN}"
            ) from None
        if not assigned:
            raise ToolError(
                f"GitHub answered {status}, but did not assign {login}. The token needs push "
                "access, and the agent must be enabled for the repository. Copilot needs a user's "
                "token, not a workflow's or an app installation's."
            )


def _is(user: Mapping[str, str], login: str) -> bool:
    # A bot is listed under the name that it is shown by, and its page has the name of its app.
    shown, page = user["login"].lower(), user.get("html_url", "").lower()
    if shown == login or (login, shown) == (_COPILOT, "copilot"):
        return True
    return login.endswith("[bot]") and page.endswith(f"/apps/{login.removesuffix('[bot]')}")


def _limited_for(status: int, headers: Mapping[str, str], body: bytes) -> float:
    """Seconds until a rate limit has passed, or -1 if this answer is not one."""
    if status not in (403, 429):
        return -1
    with suppress(KeyError, ValueError):
        return min(max(int(headers["retry-after"]), 0), LONGEST_LIMIT)
    if spent := headers.get("x-ratelimit-remaining") == "0":
        with suppress(KeyError, ValueError, OverflowError):
            return min(max(int(headers["x-ratelimit-reset"]) - time.time(), 1), LONGEST_LIMIT)
    return 60 if spent or status == 429 or b"rate limit" in body.lower() else -1
