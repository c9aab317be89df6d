"""Where a model's requests go, and which key and headers may go with them."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from urllib.parse import SplitResult, urlsplit

from ringfence.errors import UsageError

_VENDORS = (
    ("openai", (".api.openai.com",)),
    ("azure", (".openai.azure.com", ".cognitiveservices.azure.com")),
    ("anthropic", (".api.anthropic.com",)),
    ("gemini", (".generativelanguage.googleapis.com",)),
    ("mistral", (".mistral.ai",)),
    ("deepseek", (".api.deepseek.com",)),
    ("openrouter", (".openrouter.ai",)),
)


class NoKey(UsageError):
    """A vendor needs a key, and none was given."""


def locate(
    prefix: str, default: str, base_url: str | None, api_key: str | None, usual: str = ""
) -> tuple[SplitResult, str]:
    """The address and the key, from the arguments or else from `PREFIX_*` variables.

    `default` is the vendor's own address. `usual` is the environment's, if another variable has it.
    """
    usual = usual or os.environ.get(f"{prefix}_BASE_URL") or default
    url = parse_url(usual if base_url is None else base_url)
    if api_key is None:
        # A base_url may be a tenant's own server, which must not get the operator's key.
        same = base_url is None or base_url.strip().rstrip("/") == usual.strip().rstrip("/")
        api_key = os.environ.get(f"{prefix}_API_KEY", "") if same else ""
    if not isinstance(api_key, str) or not re.fullmatch(r"[ -~]*", api_key := api_key.strip()):
        raise UsageError("The API key must be one line of ASCII text. Copy it again.")
    if not api_key and url.hostname == urlsplit(default).hostname:
        raise NoKey(f"{url.hostname} needs a key. Set {prefix}_API_KEY, or pass api_key=.")
    return url, api_key


def parse_url(text: str) -> SplitResult:
    url = None
    with suppress(ValueError):
        if isinstance(text, str) and re.fullmatch(r"[^\s\\\x00-\x1f]+", text.strip()):
            parts = urlsplit(text.strip())
            if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
                parts.hostname.encode("idna")
                url = parts
    # The text is not quoted, since it may hold a password, or be a key in the wrong place.
    if url is None:
        raise UsageError("The base URL is not valid. Write it like http://localhost:8000/v1.")
    if "@" in url.netloc:
        raise UsageError(
            "The base URL holds a user or a password. Pass api_key=, or put an Authorization "
            "header in ModelSettings(extra_headers=)."
        )
    return url._replace(path=url.path.rstrip("/"), fragment="")


def overlaid(ours: dict[str, str], theirs: Mapping[str, str] | None) -> dict[str, str]:
    """Our headers under a user's, whatever the case of their names."""
    if not theirs:
        return ours
    theirs = {name.lower(): value for name, value in theirs.items()}
    # A key that we send in two headers must go from both, or it might serve in place of theirs.
    for both in (("authorization", "x-api-key"), ("authorization", "api-key")):
        if theirs.keys() & both and ours.get(both[0]) == f"Bearer {ours.get(both[1])}":
            ours = {name: value for name, value in ours.items() if name not in both}
    return ours | theirs


def credentials(headers: Mapping[str, str] | None) -> bytes:
    """A digest of the headers that say whose limits a request counts against."""
    sign = r"(?!idempotency).*(auth|key|token|secret|organization|project|workspace|tenant)"
    found = sorted((k.lower(), v) for k, v in (headers or {}).items() if re.match(sign, k.lower()))
    return hashlib.sha256(ascii(found).encode()).digest() if found else b""


def vendor_at(url: SplitResult) -> str:
    """Whose server this is, if its address tells."""
    host = f".{url.hostname}"
    found = next((vendor for vendor, ends in _VENDORS if host.endswith(ends)), "")
    return found or ("ollama" if url.port == 11434 else "")


def ollama_host() -> str:
    """`OLLAMA_HOST` also tells the server where to listen, so any part of it may be missing."""
    scheme, _, rest = os.environ.get("OLLAMA_HOST", "").strip().rpartition("://")
    address, slash, path = rest.partition("/")
    if address.count(":") > 1 and "[" not in address:
        address = f"[{address}]"
    host, port = re.split(r"(?=:\d+$)|$", address, maxsplit=1)
    host = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "[::]": "[::1]"}.get(host, host)  # noqa: S104
    port = port or ("" if scheme else ":11434")
    return f"{scheme or 'http'}://{host}{port}{(slash + path).rstrip('/')}"
