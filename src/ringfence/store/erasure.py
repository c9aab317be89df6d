"""The mark that an erase leaves, so that work from before it cannot write the owner back."""

from __future__ import annotations

import json
from collections.abc import Iterable
from hashlib import blake2b
from math import inf
from typing import Any

from ringfence.context.inner import began, get_current
from ringfence.errors import StoreError

# An export is handed on, and whoever held these could act as the owner elsewhere.
CREDENTIALS = "ringfence.oauth"


class Erased(StoreError):
    """Not a `ConflictError`, which callers answer by reading again and writing again."""

    def __init__(self, *_: object) -> None:
        super().__init__(
            "This owner's data was erased after this request began, so nothing was written. "
            "To store something new, open a new RequestContext."
        )


def owner_mark(owner: str) -> int:
    """A number that stands for the owner, and holds none of its text."""
    digest = blake2b(owner.encode("utf-8", "surrogatepass"), digest_size=8).digest()
    return int.from_bytes(digest) >> 1


def work_began(owner: str) -> float:
    """When the current request began, if it is this owner's. No erase is later than `inf`."""
    ctx = get_current()
    return began(ctx) if ctx is not None and ctx.owner == owner else inf


def exported(
    owner: str,
    records: Iterable[tuple[str, str, int, dict[str, Any]]],
    journals: Iterable[tuple[str, str, str, str, list[str]]],
) -> dict[str, Any]:
    return {
        "format": 1,
        "owner": owner,
        "records": [
            {"kind": kind, "id": name, "version": version, "data": data}
            for kind, name, version, data in records
            if kind != CREDENTIALS
        ],
        "journals": [
            {"kind": kind, "id": name, "state": state, "data": _parsed(data)}
            | {"entries": [_parsed(entry) for entry in entries]}
            for kind, name, state, data, entries in journals
        ],
    }


def _parsed(text: str) -> Any:
    """What is damaged goes as its text: it is still the owner's, as is all the rest."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text
