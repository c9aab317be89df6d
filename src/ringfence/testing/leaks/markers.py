"""Unique texts that stand for a request's owner, document and model."""

from __future__ import annotations

import re
import secrets
from typing import NamedTuple

MODEL_PREFIX = "marker:"  # An agent passes over such a name, in any process.
# The check's token is all digits, so that it can be looked for in text of any case.
_MARKER = re.compile(r"(owner|document|model)-(\d{1,9})-rf(\d{12})", re.IGNORECASE)


class Marker(NamedTuple):
    check: str
    request: int
    kind: str

    def __str__(self) -> str:
        return f"{self.kind}-{self.request}-rf{self.check}"


def new_check() -> str:
    return f"{secrets.randbelow(10**12):012}"


def markers_in(text: str) -> set[Marker]:
    return {Marker(check, int(n), kind.lower()) for kind, n, check in _MARKER.findall(text)}
