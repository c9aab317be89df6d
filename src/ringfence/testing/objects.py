"""Looking inside an object without running any of its code, which might wake a lazy proxy."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import GetSetDescriptorType, MemberDescriptorType
from typing import Any, TypeVar

T = TypeVar("T")
_DESCRIPTORS = (GetSetDescriptorType, MemberDescriptorType)


def untraced(look: Callable[..., T], *args: Any) -> T:  # pragma: no cover (it stops the tracer)
    """Call it with no tracer, since a walk of many objects is far slower under coverage."""
    tracer = sys.gettrace()
    sys.settrace(None)
    try:
        return look(*args)
    finally:
        sys.settrace(tracer)


def of_class(cls: type, name: str) -> Any:
    return type.__getattribute__(cls, name)


def module_of(item: object) -> str:
    """The module of a class or a function."""
    read: Any = of_class if issubclass(type(item), type) else getattr
    try:
        return str(read(item, "__module__"))
    except AttributeError:
        return ""


def own_dict(item: object) -> dict[str, Any] | None:
    """An instance's `__dict__` itself, even where its class hides it behind a property."""
    for base in of_class(type(item), "__mro__"):
        if type(getter := of_class(base, "__dict__").get("__dict__")) in _DESCRIPTORS:
            with suppress(AttributeError, TypeError):
                found = getter.__get__(item)
                return found if issubclass(type(found), dict) else None
    return None


def attributes(item: object) -> Iterator[tuple[str, Any]]:
    """An instance's attributes and slots."""
    yield from dict.copy(own_dict(item) or {}).items()
    for base in of_class(type(item), "__mro__"):
        if "__slots__" in (members := of_class(base, "__dict__")):
            for name, slot in tuple(members.items()):
                if type(slot) is MemberDescriptorType:
                    with suppress(AttributeError, TypeError):
                        yield name, slot.__get__(item)


def short(value: object) -> str:
    """A key or a value, as short text."""
    if type(value) in (str, bytes, float, bool, type(None)) or (
        type(value) is int and value.bit_length() < 200
    ):
        return text if len(text := repr(value)) <= 60 else f"{text[:59]}…"
    if type(value) is tuple:
        return f"({', '.join(map(short, value[:4]))}{', …' * (len(value) > 4)})"
    return f"<{of_class(type(value), '__name__')}>"
