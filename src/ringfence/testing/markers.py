"""Unique texts that stand for a request's owner, document and model."""

from __future__ import annotations

import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Lock
from typing import Any, NamedTuple

from ringfence.agent import Agent

# The check's token is all digits, so that it can be looked for in text of any case.
_MARKER = re.compile(r"(owner|document|model)-(\d{1,9})-rf(\d{12})", re.IGNORECASE)
_PATCHING = Lock()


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


@contextmanager
def agents_keep_their_models() -> Iterator[None]:
    """Let an agent whose context names a marker as its model use its own: no server has that."""

    def resolve(agent: Agent[Any], model: Any) -> Any:
        marked = isinstance(model, str) and _MARKER.fullmatch(model)
        return before(agent, agent._model if marked else model)

    with _PATCHING:
        before, Agent._resolve = Agent._resolve, resolve  # type: ignore[assignment]
    try:
        yield
    finally:
        with _PATCHING:
            if Agent._resolve is resolve:  # Otherwise a check that began later still needs it.
                Agent._resolve = before  # type: ignore[method-assign]
