"""The way from a holder to a marker, as text."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from itertools import pairwise
from types import CellType, FunctionType
from typing import Any, NamedTuple, TypeAlias

from ringfence.testing.leaks.markers import Marker
from ringfence.testing.objects import attributes, own_dict, short

Trail: TypeAlias = "tuple[Any, Trail | None]"  # An object, and the trail of what holds it.


class Found(NamedTuple):
    markers: set[Marker]
    trail: Trail


def path(trail: Trail) -> str:
    """What to write after the holder's name to get the value, such as `.rows[3]['owner']`."""
    return "".join(step for _, step in _steps(trail))


def _steps(trail: Trail) -> Iterator[tuple[Any, str]]:
    """Each object on the way, and how the next is got from it."""
    chain: list[Any] = []
    link: Trail | None = trail
    while link is not None:
        item, link = link
        chain.append(item)
    chain.reverse()
    named = None
    for place, (outer, inner) in enumerate(pairwise(chain)):
        if outer is named:
            continue
        if inner is own_dict(outer):  # Its entries read better as attributes.
            named, inner = inner, chain[place + 2]
        yield outer, _step(outer, inner)


def _step(outer: Any, inner: object) -> str:
    cls = type(outer)
    if cls is CellType:
        return ".cell_contents"
    if cls is FunctionType and type(inner) is CellType:
        return f".__closure__[{[cell is inner for cell in outer.__closure__].index(True)}]"
    for name, value in attributes(outer):
        if value is inner:
            return f".{name}"
    if issubclass(cls, dict):
        for key, value in dict.copy(outer).items():
            if value is inner and key is not inner:
                return f"[{short(key)}]"
        return "" if issubclass(type(inner), str) else ".keys()"
    for base in (list, tuple, deque):
        if issubclass(cls, base):
            for number, value in enumerate(tuple(base.__iter__(outer))):
                if value is inner:
                    return f"[{number}]"
    return "" if issubclass(type(inner), str) else f" → {short(inner)}"
