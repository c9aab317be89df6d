"""Why an attempt failed, whether to try again, and how to tell the user without a secret."""

from __future__ import annotations

import json
import random
import re
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import datetime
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
        429: "Try again later, or check the account's rate limits and quota.",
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
        "rate_limit_exceeded": 429,
        "overloaded_error": 529,
        "server_is_overloaded": 503,
    }
)
_SHORTEN = "Send less, start a new conversation, or give the agent a memory= that trims it."
NO_PICTURES = (
    r"unknown variant .image_url|image_url is only supported|supports? (image|multimodal|vision)"
    r"|image input is not (supported|enabled)|not a multimodal model|required for image input"
)
# What an error's text tells, whatever its status: its code, the words, and the fix.
_CAUSES = (
    (
        "model_auth",
        r"insufficient_quota|credit balance is too low|spend_limit_reached|api usage limits",
        "Check the account's credit and quota.",
    ),
    ("model_auth", r"api key not valid|pass a valid api key|invalid_api_key", _FIXES[401]),
    (
        "too_long",
        r"context_length_exceeded|(prompt|input) is too long|request too large|maximum context len"
        r"|(exceed|(longer|greater) than).{0,40}(context (len|window|size|limit)|model len)"
        r"|context (length|window|size).{0,10} exceed|reduce the length of the m|prompt too long"
        r"|input token count.{0,40}exceeds|maximum prompt length|string_above_max_length"
        r"|exceeded model token limit|range of input length|max_new_tokens. must be <=",
        _SHORTEN,
    ),
    (
        "refused",
        r"content_filter|content.policy|content filtering|invalid_prompt|policy_violation"
        r"|bio_policy|was flagged|(invalid|unsupported)[_ ](base64.)?image|image_(parse|too|file)"
        r"|could not process (image|pdf)|pdf specified was not valid|failed_to_download_image"
        rf"|{NO_PICTURES}",
        "Change the request, or use another model.",
    ),
)
_CODES = MappingProxyType(
    dict.fromkeys((401, 402, 403), "model_auth") | {413: "too_long", 429: "rate_limited"}
)
# The headers that say how much is left of an allowance, and when it is whole again.
_ALLOWANCES = tuple(
    (header.format("remaining"), header.format("reset"))
    for header in (
        "x-ratelimit-{}-requests",
        "x-ratelimit-{}-tokens",
        "anthropic-ratelimit-requests-{}",
        "anthropic-ratelimit-input-tokens-{}",
        "anthropic-ratelimit-output-tokens-{}",
    )
)


class Failure(Exception):
    """One failed attempt. It never reaches a user: `said` may hold a secret.

    Attributes:
        throttled: The server has no room just now, which says nothing about this request.
        crowded: It was throttled while the server was at work on an earlier call of ours.
    """

    attempts = 1
    crowded = False

    def __init__(
        self,
        cause: str,
        fix: str,
        *,
        retry: bool = False,
        said: object = "",
        status: int | None = None,
        after: float = 0.0,
        code: str | None = "model_unavailable",
    ) -> None:
        super().__init__(cause)
        self.cause, self.fix, self.said = cause, fix, said
        self.retry, self.status, self.after = retry, status, after
        self.code = code
        self.throttled = retry and status in (429, 503, 529) and after <= LONGEST_WAIT

    @classmethod
    def of_response(cls, status: int, headers: Mapping[str, str], body: bytes) -> Failure:
        """An HTTP error."""
        retry = status in (408, 409, 429) or (status >= 500 and status != 501)
        retry = retry and headers.get("x-should-retry") != "false"
        if status < 400:
            fix = "Redirects are not followed. Set base_url to the final address."
        elif status < 500:
            fix = _FIXES.get(status, "Check the model's settings, and the length of the history.")
        else:
            fix = "Try again later, or add a second model with FallbackModel."
        about_request = status in (400, 422)
        code = _CODES.get(status, None if about_request else "model_unavailable")
        text = body[:4000].decode(errors="replace").lower()
        for known, words, advice in _CAUSES:
            if re.search(words, text):
                code, fix, retry = known, advice, False
                break
        after = retry_after(headers) or (_wait_in(text) if status == 429 else 0.0)
        cause, said = f"answered {status}", gist(body)
        return cls(cause, fix, retry=retry, said=said, status=status, after=after, code=code)

    @classmethod
    def of_event(cls, error: object) -> Failure:
        """An error that came inside a stream, after a status of 200."""
        fields = error if isinstance(error, dict) else {}
        code = fields.get("code")
        if not (isinstance(code, int) and 400 <= code < 600):
            code = _STATUSES.get(str(code)) or _STATUSES.get(str(fields.get("type")), 500)
        failure = cls.of_response(code, {}, json.dumps({"error": error}).encode())
        failure.cause = "reported an error in its stream"
        return failure

    def wait(self, step: int | None, deadline: float | None) -> float | None:
        """Seconds until the next attempt, or `None` if there should be none.

        The backoff doubles with each `step`. With no step there is none: a gate sets the pace.
        """
        backoff = 0.0 if step is None else FIRST_WAIT * 2.0 ** min(step, 4)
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
        if isinstance(found, list) and len(found) == 1:  # Gemini's form.
            found = found[0]
        for name in ("error", "message", "detail"):
            if isinstance(found, dict) and found.get(name):
                found = found[name]
        return found if isinstance(found, str) else json.dumps(found, ensure_ascii=False)
    return text


def retry_after(headers: Mapping[str, str]) -> float:
    """The seconds that a response asks us to wait, or 0."""
    from email.utils import mktime_tz, parsedate_tz  # Slow to load, and seldom needed.

    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1.0)):
        with suppress(ValueError):
            return max(0.0, float(headers.get(name, "")) * unit)
    with suppress(ValueError, OverflowError):
        if date := parsedate_tz(headers.get("retry-after", "")):
            return max(0.0, mktime_tz(date) - time.time())
    return 0.0


def _wait_in(text: str) -> float:
    """Gemini, for one, names the wait only in its message."""
    found = re.search(r"(?:retry|try again) in ([\d.hms]+)", text)
    return _duration(found[1]) if found else 0.0


def _duration(text: str) -> float:
    """Seconds, from such text as `6m0s` or `20ms`."""
    units = {"h": 3600, "m": 60, "s": 1, "ms": 0.001, "": 1}
    found = re.findall(r"(\d{1,9}(?:\.\d+)?)(ms|[hms]|$)", text[:40])
    return sum(float(number) * units[unit] for number, unit in found)


def spent_for(headers: Mapping[str, str]) -> float:
    """Seconds for which the rate-limit headers say that nothing more will be taken."""
    longest = 0.0
    for remaining, resets in _ALLOWANCES:
        if headers.get(remaining) == "0":
            reset = headers.get(resets, "")
            with suppress(ValueError, OverflowError):
                is_time = "T" in reset
                when = datetime.fromisoformat(reset).timestamp() if is_time else 0.0
                longest = max(longest, when - time.time() if is_time else _duration(reset))
    # The reset is when the whole allowance is back. Some of it comes back sooner.
    return min(longest, 2.0)
