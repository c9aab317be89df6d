"""Why an attempt failed, whether to try again, and how to tell the user without a secret."""

from __future__ import annotations

import json
import random
import re
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from types import MappingProxyType
from urllib.parse import quote

FIRST_WAIT = 0.5
LONGEST_WAIT = 60.0

_FIXES = MappingProxyType(
    {
        401: "Check the API key. One from the environment goes only to the environment's endpoint.",
        402: "Check the account's credit.",
        403: "Check that the API key may use this model.",
        404: "Check the model's name and base_url (most OpenAI-style servers need /v1 at its end).",
        407: "Check the user and password in HTTP_PROXY.",
        413: "Send a shorter history, or smaller images.",
        429: "Run fewer requests at once, raise max_retries, or check the account's quota.",
    }
)
_STATUSES = MappingProxyType(
    {
        "invalid_request_error": 400,
        "authentication_error": 401,
        "billing_error": 402,
        "permission_error": 403,
        "not_found_error": 404,
        "request_too_large": 413,
        "rate_limit_error": 429,
        "insufficient_quota": 429,
        "overloaded_error": 529,
    }
)


class Failure(Exception):
    """One failed attempt. It never leaves this package: `said` may hold a secret."""

    def __init__(
        self,
        cause: str,
        fix: str,
        *,
        retry: bool = False,
        said: object = "",
        status: int | None = None,
        after: float = 0.0,
    ) -> None:
        super().__init__(cause)
        self.cause, self.fix, self.said = cause, fix, said
        self.retry, self.status, self.after = retry, status, after

    @classmethod
    def of_response(cls, status: int, headers: Mapping[str, str], body: bytes) -> Failure:
        """An HTTP error."""
        retry = status in (408, 409, 429) or (status >= 500 and status != 501)
        if b"insufficient_quota" in body or headers.get("x-should-retry") == "false":
            retry = False
        if status < 400:
            fix = "Redirects are not followed. Set base_url to the final address."
        elif status < 500:
            fix = _FIXES.get(status, "Check the model's settings, and the length of the history.")
        else:
            fix = "Try again later, or add a second model with FallbackModel."
        cause, after = f"answered {status}", _retry_after(headers)
        return cls(cause, fix, retry=retry, said=gist(body), status=status, after=after)

    @classmethod
    def of_event(cls, error: object) -> Failure:
        """An error that came inside a stream, after a status of 200."""
        fields = error if isinstance(error, dict) else {}
        code = fields.get("code")
        if not (isinstance(code, int) and 400 <= code < 600):
            code = _STATUSES.get(str(fields.get("type")), 500)
        failure = cls.of_response(code, {}, json.dumps({"error": error}).encode())
        failure.cause = "reported an error in its stream"
        return failure

    def wait(self, attempt: int, deadline: float | None) -> float | None:
        """Seconds until the next attempt, or `None` if there should be none."""
        backoff = FIRST_WAIT * 2.0 ** min(attempt, 4)
        # Jitter goes on top of Retry-After, or a thousand runs would all come back together.
        wait = self.after + backoff * random.uniform(0.5, 1.0)  # noqa: S311
        late = deadline is not None and time.monotonic() + wait >= deadline
        return wait if self.retry and self.after <= LONGEST_WAIT and not late else None

    def explain(self, who: str, attempts: int, secrets: Iterable[str]) -> str:
        """The message for the user."""
        said = str(self.said or "")
        for secret in sorted(secrets, key=len, reverse=True):
            for form in (secret, quote(secret, safe=""), json.dumps(secret)[1:-1]):
                said = said.replace(form, "[hidden]")
        said = "".join(c if c.isprintable() else " " for c in " ".join(said.split())[:500])
        tries = f" ({attempts} attempts)" if attempts > 1 else ""
        quoted = f": {said.rstrip('.')}" if said else ""
        asked = f" It asks for a wait of {self.after:.0f} s." if self.after >= 1 else ""
        return f"{who} {self.cause}{tries}{quoted}.{asked} {self.fix}"


def gist(body: bytes) -> str:
    """The part of an error's body that is worth showing."""
    text = body.decode(errors="replace").strip()
    if text.startswith("<"):
        title = re.search(r"<title>([^<]*)</title>", text, re.IGNORECASE)
        return f"an HTML page ({title[1].strip()})" if title else "an HTML page"
    with suppress(ValueError, RecursionError):
        found = json.loads(text)
        for name in ("error", "message", "detail"):
            if isinstance(found, dict) and found.get(name):
                found = found[name]
        return found if isinstance(found, str) else json.dumps(found, ensure_ascii=False)
    return text


def _retry_after(headers: Mapping[str, str]) -> float:
    from email.utils import mktime_tz, parsedate_tz  # Slow to load, and seldom needed.

    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1.0)):
        with suppress(ValueError):
            return max(0.0, float(headers.get(name, "")) * unit)
    with suppress(ValueError, OverflowError):
        if date := parsedate_tz(headers.get("retry-after", "")):
            return max(0.0, mktime_tz(date) - time.time())
    return 0.0
