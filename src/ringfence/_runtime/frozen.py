"""Objects that cannot be changed, so that requests can share them."""

from __future__ import annotations

from dataclasses import MISSING, fields
from typing import Any, TypeVar

C = TypeVar("C", bound=type[Any])


def quick_init(cls: C) -> C:
    """Give a frozen, slotted dataclass an `__init__` of the same signature, at half the cost.

    The standard one calls `object.__setattr__` for each field, and a run makes some twenty of
    these objects. This one is generated the same way, but writes straight to the slots.
    """
    standard, scope, lines = cls.__init__, dict[str, Any](), []
    names = standard.__code__.co_varnames[: standard.__code__.co_argcount]
    given = dict(zip(reversed(names), reversed(standard.__defaults__), strict=False))
    for field in fields(cls):
        name = value = field.name
        scope |= {f"set_{name}": vars(cls)[name].__set__, f"make_{name}": field.default_factory}
        scope[f"default_{name}"] = given.get(name, field.default)
        if not field.init:
            value = f"default_{name}"
        elif field.default_factory is not MISSING:
            value = f"make_{name}() if {name} is default_{name} else {name}"
        lines.append(f"set_{name}(self, {value})")
    exec(f"def __init__({', '.join(names)}): {'; '.join(lines)}", scope)  # noqa: S102
    cls.__init__ = scope["__init__"]
    for copied in ("__defaults__", "__annotations__", "__qualname__"):
        setattr(cls.__init__, copied, getattr(standard, copied))
    return cls


class Frozen:
    """Refuses changes once it is built, since every request shares it."""

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(
            f"{type(self).__name__} is shared between requests, so {name} cannot be changed. "
            "Build another, or keep what varies in the RequestContext."
        )
