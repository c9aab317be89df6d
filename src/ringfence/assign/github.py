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
from typing import TYPE_CHECKING, Self, TypeAlias

from ringfence._runtime.checks import check_limit
from ringfence.assign.ledger import Skipped, Target
from ringfence.context import RequestContext
from ringfence.errors import ToolError, UsageError
from ringfence.models.client.admission import Gate
from ringfence.models.endpoint import parse_url
from ringfence.models.failures import Failure, gist, retry_after

if TYPE_CHECKING:
    from ringfence.models.client.pool import Pools

Answer: TypeAlias = tuple[int, bytes]
MAX_ATTEMPTS = 3
MAX_BODY = 4 << 20
LONGEST_LIMIT = 3600.0
_COPILOT = "copilot-swe-agent[bot]"  # The one of its logins that the REST API takes.
_COPILOT_LOGINS = frozenset({_COPILOT, "copilot-swe-agent", "copilot", "@copilot"})
_OPTIONS = ("target_repo", "base_branch", "custom_instructions", "custom_agent", "model")
_UNKNOWN = "The outcome is unknown: look at the assignees before you try again."
_FIXES = MappingProxyType(
    {
        401: "Check the token.",
        403: "Give the token read and write access to actions, contents, issues and pull requests.",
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
        agent_assignment: How the agent should work, in GitHub's own fields: `target_repo`,
            `base_branch`, `custom_instructions`, `custom_agent` and `model`.
    """

    def __init__(
        self,
        repository: str,
        *,
        token: str | None = None,
        base_url: str | None = None,
        timeout: float = 30.0,
        max_wait: float = 30.0,
        agent_assignment: Mapping[str, str] | None = None,
    ) -> None:
        if not re.fullmatch(r"[\w-]{1,100}/(?!\.\.?$)[\w.-]{1,100}", str(repository), re.ASCII):
            raise UsageError("The repository is not valid. Write it like 'owner/name'.")
        check_limit("timeout", timeout, whole=False, required=True, zero=False)
        check_limit("max_wait", max_wait, whole=False)
        options = {} if agent_assignment is None else agent_assignment
        if not isinstance(options, Mapping) or not all(
            name in _OPTIONS and isinstance(value, str) for name, value in options.items()
        ):
            raise UsageError(f"agent_assignment takes a dict of text for: {', '.join(_OPTIONS)}.")
        self._extra = {"agent_assignment": dict(options)} if options else {}
        usual = os.environ.get("GITHUB_API_URL") or "https://api.github.com"
        url = parse_url(usual if base_url is None else base_url)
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
        self._gate = Gate()  # The limit is the token's, so it holds for every request.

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
        """Add the agent to the assignees unless it is among them, and see that it is there.

        Raises:
            ToolError: It is not. The message names the cause and the fix, and never the token.
        """
        login = _COPILOT if agent.lower() in _COPILOT_LOGINS else agent
        # A pull request is an issue to both endpoints.
        path = f"repos/{self._repository}/issues/{target.number}"
        status, body = await self._send(ctx, path, None)
        if status == 200:  # If it cannot be read, the answer to the assignment says why.
            kind, assigned = _read(body, login, "Nothing was assigned.")
            if kind != target.kind:
                it = (
                    "a pull request, not an issue"
                    if kind == "pr"
                    else "an issue, not a pull request"
                )
                raise Skipped(f"Number {target.number} is {it}.")
            if assigned:
                return
        sent = {"assignees": [login], **self._extra}
        self._judge(*await self._send(ctx, f"{path}/assignees", sent), login)

    async def _send(self, ctx: RequestContext, path: str, sent: object) -> Answer:
        """A GET, or a POST of `sent`. A POST is repeated only after a rate limit."""

        async def wait_out() -> None:
            while wait := self._gate.held():
                if wait > max(self._max_wait, 0.5):  # Less than that is the gate's own pacing.
                    raise ToolError(f"GitHub's rate limit is spent. Try again in {wait:.0f} s.")
                await asyncio.sleep(wait)

        async def attempt() -> Answer:
            ctx.require_open()
            status, headers, body = await self._request(path, sent)
            if (wait := _limited_for(status, headers, body)) is not None:
                self._gate.hold(wait)
                raise Failure("has a rate limit", "Try again later.", retry=True, status=429)
            if sent is None and status >= 500 and status != 501:
                fix = "Nothing was assigned. Try again later."
                raise Failure(f"answered {status}", fix, retry=True, said=gist(body))
            return status, body

        try:
            return await self._gate.send(attempt, MAX_ATTEMPTS - 1, None, wait_out)
        except Failure as failure:
            why = failure.explain("GitHub", failure.attempts, (self._token,))
        # Raised out here so that it has no __context__: aiohttp's errors hold the headers.
        raise ToolError(why)

    async def _request(self, path: str, sent: object) -> tuple[int, Mapping[str, str], bytes]:
        from ringfence.models.client.pool import Pools

        with self._lock:
            pools = self._pools = self._pools or Pools(self._url.geturl(), self._timeout)
        method, unknown = ("GET", "Nothing was assigned.") if sent is None else ("POST", _UNKNOWN)
        headers = {
            "accept": "application/vnd.github+json",
            "authorization": f"Bearer {self._token}",
            "user-agent": "ringfence",
            "x-github-api-version": "2022-11-28",
        }
        try:
            async with asyncio.timeout(self._timeout):
                with pools.current() as session:
                    request = session.request(
                        method, pools.url / path, json=sent, headers=headers, allow_redirects=False
                    )
                    async with await pools.answer(request, inf) as answer:
                        response = answer.response
                        body = b""
                        while len(body) <= MAX_BODY and (chunk := await answer.read(inf)):
                            body += chunk
                        return response.status, response.headers, body
        except TimeoutError:
            raise Failure(f"did not answer in {self._timeout:g} s", unknown) from None
        except Failure as failure:
            left = failure.cause == "broke off its reply"
            fix = unknown if left else "Check base_url and the network."
            raise Failure(failure.cause, fix) from None

    def _judge(self, status: int, body: bytes, login: str) -> None:
        if status >= 300:
            if status < 400:
                fix = "The repository or the issue has moved. Use its new name or number."
            else:
                fix = _FIXES.get(status, "Check the agent's name." if status < 500 else _UNKNOWN)
            failure = Failure(f"answered {status}", fix, said=gist(body))
            raise ToolError(failure.explain("GitHub", 1, (self._token,)))
        if not _read(body, login, _UNKNOWN)[1]:
            raise ToolError(
                f"GitHub answered {status}, but did not assign {login}. The token needs push "
                "access, and the agent must be enabled for the repository. Copilot needs a user's "
                "token, not a workflow's or an app installation's."
            )


def _read(body: bytes, login: str, outcome: str) -> tuple[str, bool]:
    """The kind of an issue, and whether the login is among its assignees."""
    with suppress(ValueError, TypeError, LookupError, AttributeError, RecursionError):
        issue = json.loads(body)
        assigned = any(_is(user, login.lower()) for user in issue["assignees"] or ())
        return "issue" if issue.get("pull_request") is None else "pr", assigned
    raise ToolError(f"GitHub's answer is not an issue. Check base_url. {outcome}")


def _is(user: Mapping[str, str], login: str) -> bool:
    # A bot is listed under the name that it is shown by, and its page has the name of its app.
    shown, page = user["login"].lower(), user.get("html_url", "").lower()
    if shown == login or {shown, login} <= _COPILOT_LOGINS:
        return True
    return login.endswith("[bot]") and page.endswith(f"/apps/{login.removesuffix('[bot]')}")


def _limited_for(status: int, headers: Mapping[str, str], body: bytes) -> float | None:
    """Seconds until a rate limit has passed, if this answer is one."""
    if status not in (403, 429):
        return None
    if (after := retry_after(headers)) or headers.get("retry-after") == "0":
        return min(after, LONGEST_LIMIT)
    if spent := headers.get("x-ratelimit-remaining") == "0":
        with suppress(KeyError, ValueError, OverflowError):
            return min(max(int(headers["x-ratelimit-reset"]) - time.time(), 1), LONGEST_LIMIT)
    return 60 if spent or status == 429 or b"rate limit" in body.lower() else None
