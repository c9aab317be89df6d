"""Objects that cannot be changed, so that requests can share them."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import MISSING, fields
from typing import Any, Self, TypeVar

from ringfence.errors import UsageError

C = TypeVar("C", bound=type[Any])


def quick_init(cls: C) -> C:
    """Give a frozen, slotted dataclass an `__init__` of the same signature, at a third of the cost.

    The standard one calls `object.__setattr__` for each field, and a run makes some twenty of these
    objects. This one makes the object a thawed twin of its class while it assigns the fields.
    """
    if "t" in getattr(sys, "abiflags", ""):
        return cls  # With no GIL, changing an object's class stops every other thread.
    standard = cls.__init__
    thawed = {name: getattr(object, name) for name in ("__setattr__", "__delattr__")}
    scope = {"twin": type(cls.__name__, (cls,), {"__slots__": (), **thawed}), "cls": cls}
    scope |= {"become": vars(object)["__class__"].__set__, "standard": standard}
    names = ", ".join(standard.__code__.co_varnames[: standard.__code__.co_argcount])
    lines = [f"if self.__class__ is not cls: return standard({names})", "become(self, twin)"]
    for field, default in zip(reversed(fields(cls)), standard.__defaults__[::-1], strict=False):
        if field.default_factory is not MISSING:
            scope |= {f"no_{field.name}": default, f"make_{field.name}": field.default_factory}
            lines.append(f"if {field.name} is no_{field.name}: {field.name} = make_{field.name}()")
    lines += [
        *(f"self.{field.name} = {field.name}" for field in fields(cls)),
        "self.__class__ = cls",
    ]
    exec("\n    ".join([f"def __init__({names}):", *lines]), scope)  # noqa: S102
    cls.__init__ = scope["__init__"]
    for copied in ("__defaults__", "__annotations__", "__qualname__"):
        setattr(cls.__init__, copied, getattr(standard, copied))
    return cls


def opens_pickles(*released: str) -> Callable[[C], C]:
    """Let a frozen, slotted dataclass open a pickle from when it had only these fields.

    Such a pickle is a bare list of values, which the standard method would put in the wrong slots.
    """

    def decorate(cls: C) -> C:
        def set_state(self: Any, state: list[Any]) -> None:
            known = fields(self)
            names = [field.name for field in known]
            if len(state) != len(known):
                names[: len(fields(cls))] = released  # A subclass's own fields follow.
            values = dict(zip(names, state, strict=True))
            for field in known:
                object.__setattr__(self, field.name, values.get(field.name, field.default))

        cls.__setstate__ = set_state
        return cls

    return decorate


def reduced(value: Any, **changes: object) -> tuple[Any, ...]:
    """For pickle: an `opens_pickles` dataclass, or a subclass of one, with some fields changed."""
    state = [changes.get(field.name, getattr(value, field.name)) for field in fields(value)]
    return object.__new__, (type(value),), state


class Shared:
    """What many requests use at once. Its copy is itself, and it stays in its process."""

    __slots__ = ()

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __getstate__(self) -> object:
        raise _Unpicklable(
            f"A {type(self).__name__} cannot be pickled. Build it at module level, and import it "
            "in the other process."
        )


class _Unpicklable(UsageError, TypeError):
    """Libraries that try whether a thing pickles expect a `TypeError`."""


class Frozen:
    """Refuses changes once it is built, since every request shares it."""

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(
            f"{type(self).__name__} is shared between requests, so {name} cannot be changed. "
            "Build another, or keep what varies in the RequestContext."
        )
