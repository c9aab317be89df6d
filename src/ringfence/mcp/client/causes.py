"""Why a request failed, as a value. Callers that share a failure never share an exception."""

from __future__ import annotations

import re
from contextlib import suppress
from typing import NamedTuple

import httpx2
from mcp import MCPError, types
from mcp.client.oauth import AuthorizationRequiredError, Challenge, OAuthError
from mcp.shared.exceptions import UrlElicitationRequiredError

from ringfence.models.failures import retry_after

MAX_WAIT_SECONDS = 3600.0


class Cause(NamedTuple):
    """What went wrong.

    Attributes:
        text: A few words that hold no secret.
        status: The HTTP status, if there was one.
        wait: The seconds of `Retry-After`.
        urls: Pages that the server wants the owner to visit first.
        oauth: The owner has to sign in, or to grant more scopes.
        challenge: What the server asked for in that case.
    """

    text: str
    status: int = 0
    wait: float = 0.0
    urls: tuple[str, ...] = ()
    oauth: bool = False
    challenge: Challenge | None = None

    @property
    def needs_sign_in(self) -> bool:
        return self.oauth or bool(self.urls)

    @property
    def denied(self) -> bool:
        """The server works, and does not accept this caller."""
        return self.needs_sign_in or self.status in (401, 403)


class Unreachable(Exception):
    """No connection could be made, so nothing was sent."""

    def __init__(self, cause: Cause) -> None:
        super().__init__(cause.text)
        self.cause = cause


class HttpError(OAuthError):
    """A status that the SDK would hide. With this base, it fails only its own request."""

    def __init__(self, cause: Cause) -> None:
        super().__init__(cause.text)
        self.cause = cause


def cause_of(error: BaseException) -> Cause:
    """Errors of other kinds show only their type: their text may hold a key."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, Unreachable | HttpError):
        return error.cause
    known = isinstance(error, MCPError | OSError | OAuthError)
    cause = Cause(one_line((known and str(error)) or type(error).__name__))
    if isinstance(error, AuthorizationRequiredError):
        text = cause.text + _scope(error.challenge)
        return Cause(text, 401, oauth=True, challenge=error.challenge)
    if isinstance(error, MCPError):
        with suppress(ValueError, TypeError, AttributeError):
            pages = UrlElicitationRequiredError.from_error(error.error).elicitations
            return cause._replace(urls=tuple(page.url for page in pages[:5] if is_page(page.url)))
    return cause


def cause_in(response: httpx2.Response) -> Cause:
    """The cause that an error response gives. Of its body, only a JSON-RPC error is used."""
    said = Cause("")
    with suppress(ValueError):
        error = types.JSONRPCError.model_validate_json(response.content)
        said = cause_of(MCPError.from_jsonrpc_error(error))
    status = response.status_code
    words = said.text or httpx2.codes.get_reason_phrase(status) or "An error"
    text = f"{words} (HTTP {status}){_scope(Challenge.from_response(response, ''))}"
    if wait := min(retry_after(response.headers), MAX_WAIT_SECONDS):
        text += f"; it asks for a wait of {wait:.0f} s"
    return Cause(text, status, wait, said.urls)


def is_page(url: str) -> bool:
    """Whether an application can safely make a link of it."""
    return url.isprintable() and re.fullmatch(r"(?i)https?://\S{1,8000}", url) is not None


def one_line(text: str) -> str:
    """A server's words, which may reach a terminal."""
    return "".join(c if c.isprintable() else " " for c in text[:1000].rstrip("."))


def _scope(challenge: Challenge | None) -> str:
    scopes = " ".join(challenge.scopes) if challenge else ""
    return scopes and f"; it needs the scope {one_line(scopes)}"
