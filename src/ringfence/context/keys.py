"""A cached prompt's key: the same only for calls that no builder could tell apart."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from contextlib import suppress
from sys import getsizeof
from types import BuiltinFunctionType, MethodType
from typing import Any, NamedTuple
from weakref import ref

from ringfence.context.lifetime import Lifetime
from ringfence.errors import UsageError


class Key(NamedTuple):
    """One call of a builder.

    Attributes:
        exact: What the entry is found by. For a function with texts, or tuples of them, as its
            arguments: `(ref(function), arguments)`.
        loose: The same for calls that are only equal. Invalidation may forget too much by it.
        size: The bytes that `exact` keeps alive.
    """

    exact: tuple[Any, ...]
    loose: int
    size: int


# Of each key, this much is free: `maxsize` bounds it.
FREE_BYTES = 1024


def loose_key(build: Callable[..., object], args: tuple[Hashable, ...]) -> int:
    try:
        return hash((build, args))
    except TypeError as error:
        raise UsageError(
            f"A prompt's arguments are its key, so they must be hashable ({error}). "
            "Pass a tuple in place of a list."
        ) from None


def key_of(build: Callable[..., object], args: tuple[Hashable, ...], max_bytes: int) -> Key:
    """`==` is too weak: `1 == True`, `User(7) == Team(7)`, and one instant in two time zones."""
    loose = loose_key(build, args)
    if any(isinstance(arg, Lifetime) for arg in args):
        raise UsageError("A cached prompt cannot take a context. Pass the values it needs.")
    marks: list[object] = []
    queue: list[Any] = [build, *args]
    seen: dict[int, int] = {}
    size = 0
    for item in queue:
        kind: Any = type(item)
        if kind.__eq__ is object.__eq__ and item is not None and kind.__hash__:
            # Once such an object is gone nobody can ask for it, so the key need not keep it alive.
            with suppress(TypeError):
                marks.append(ref(item))
                continue
        size += getsizeof(item)
        if size > max_bytes + FREE_BYTES:  # It will not be stored, and the walk might never end.
            return Key((loose, object()), loose, size)
        if kind is str or item is None:
            marks.append(item)
        elif kind is tuple and all(type(each) is str for each in item):
            marks.append(item)
            size += sum(map(getsizeof, item))
        elif kind in (int, bool, bytes, MethodType, BuiltinFunctionType):
            marks.append((kind, item))
        elif kind in (float, complex):
            marks.append((kind, repr(item)))  # 0.0 == -0.0
        elif kind is not tuple and seen.setdefault(id(item), len(marks)) != len(marks):
            marks.append(seen[id(item)])
        else:
            parts = _parts(item)
            whole = item if kind not in (tuple, frozenset) and _hashable(item) else None
            marks.append((kind, len(parts), whole))
            queue += parts
    return Key((marks[0], tuple(marks[1:])), loose, size)


def _parts(item: Any) -> list[object]:
    if type(item) in (tuple, frozenset, list, set):
        return list(item)
    if type(item) is dict:
        return [*item, *item.values()]
    try:
        _, *state = item.__reduce_ex__(4)  # All that pickle would need to make it again.
    except Exception:
        return [repr(item), getattr(item, "__dict__", None)]
    return [*state[:2], *(list(items or ()) for items in state[2:4])]


def _hashable(item: object) -> bool:
    try:
        hash(item)
    except TypeError:
        return False
    return True
