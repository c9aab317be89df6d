"""Telling data, of which each request can have a copy, from things that it must share."""

from __future__ import annotations

import gc
import re
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from copy import copy, deepcopy
from datetime import date, time, timedelta, tzinfo
from enum import Enum
from functools import partial
from numbers import Number
from pathlib import PurePath
from types import (
    BuiltinFunctionType,
    EllipsisType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    NoneType,
    SimpleNamespace,
)
from typing import Any, TypeVar
from uuid import UUID

from ringfence._runtime.frozen import Frozen

T = TypeVar("T")
E = TypeVar("E", bound=BaseException)
_FIXED = (
    *(NoneType, EllipsisType, Number, str, bytes, range, date, time, timedelta, tzinfo, Enum),
    *(PurePath, UUID, re.Pattern, type, FunctionType, BuiltinFunctionType),
)
_HOLDERS = (
    *(object, tuple, frozenset, list, set, dict, bytearray, slice, SimpleNamespace),
    *(MappingProxyType, deque, defaultdict, OrderedDict),
)
_ARRAYS = (("array", "array"), ("numpy", "ndarray"))  # By name, so that neither is imported.
_DATA_MODULES = ("abc", "argparse", "collections", "collections.abc", "ipaddress", "typing")
_WRITTEN_IN_C = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE


def copier(value: T) -> Callable[[], T] | None:
    """What makes each user's own copy, if this is data that can be changed.

    It is not if it is immutable all the way down, or holds anything but data, such as a lock.
    """
    changeable, views = False, []
    for item, held in _walk(value):
        if isinstance(item, Frozen) or not all(map(_holds_data, type(item).__mro__)):
            return None
        changeable = changeable or _can_change(item, bool(held))
        if type(item) is MappingProxyType:
            views.append(item)
    make = partial(_copied, value, views)
    try:
        return make if changeable and make() is not value else None
    except Exception:  # Its class refuses, so it is no plain data.
        return None


def _copied(value: T, views: list[MappingProxyType[Any, Any]]) -> T:
    # `deepcopy` refuses a view, so it is told beforehand what each one's copy is.
    behind = list(map(_empty_like, views))
    memo = dict(zip(map(id, views), map(MappingProxyType, behind), strict=True))
    for view, own in zip(views, behind, strict=True):
        own.update(deepcopy(dict(view), memo))
    return deepcopy(value, memo)


def _empty_like(view: MappingProxyType[Any, Any]) -> Any:
    own = copy(gc.get_referents(view)[0]) if _fills_itself(view) else {}
    own.clear()
    return own


def _fills_itself(view: MappingProxyType[Any, Any]) -> bool:
    """Whether a mere read can change it, as one of a `defaultdict` does."""
    return hasattr(gc.get_referents(view)[0], "__missing__")


def _walk(value: object) -> Iterator[tuple[object, list[object]]]:
    """Each part of a value that is not known to be fixed, with what it holds."""
    seen, queue = {id(value)}, [value]
    for item in queue:
        if isinstance(item, _FIXED):
            continue
        if type(item) is MappingProxyType:
            held = [*item, *item.values()]
        else:  # What it really holds: its own account, for pickle, may leave a lock out.
            named = getattr(item, "__dict__", {})
            held = [p for p in gc.get_referents(item) if p is not type(item) and p is not named]
            held += named.values()
        yield item, held
        queue += {id(part): part for part in held if id(part) not in seen}.values()
        seen.update(map(id, held))


def _holds_data(kind: type) -> bool:
    if kind in _HOLDERS or kind.__module__ in _DATA_MODULES:
        return True
    if _is_array(kind):
        return True
    # The standard library's other classes are locks, queues and the like. It does not hold those
    # that it only built for a caller, as `make_dataclass` does.
    standard = kind.__module__.partition(".")[0] in sys.stdlib_module_names
    return not kind.__flags__ & _WRITTEN_IN_C and (not standard or kind.__module__ == "types")


def _is_array(kind: type) -> bool:
    return (kind.__module__, kind.__name__) in _ARRAYS


def _can_change(item: object, holds_any: bool) -> bool:
    if isinstance(item, list | set | dict | bytearray | deque | SimpleNamespace):
        return True
    if any(map(_is_array, type(item).__mro__)):
        return True
    if type(item) is MappingProxyType:
        return _fills_itself(item)
    frozen = getattr(getattr(item, "__dataclass_params__", None), "frozen", False)
    # An object that holds nothing is a sentinel, whose identity is its whole meaning.
    return holds_any and not (frozen or isinstance(item, tuple | frozenset | slice))


def fresh(error: E) -> E:
    """The same error, never raised, for a run to put its own traceback and result on."""
    # Not copy(), which calls __init__ with arguments that many exceptions do not take.
    twin = type(error).__new__(type(error), *error.args)
    twin.args = error.args
    for name, value in vars(error).items():
        vars(twin)[name] = copy(value) if type(value) in (list, dict, set) else value
    for slot in (each for kind in type(error).__mro__ for each in vars(kind).values()):
        if type(slot) is MemberDescriptorType:
            with suppress(AttributeError):  # It is unset, or is read-only.
                if getattr(twin, slot.__name__, slot) is not (value := slot.__get__(error)):
                    slot.__set__(twin, value)
    return twin


def taken_over(error: E) -> E:
    """A caught error as this run's own. A user's code may raise one object in many runs."""
    twin = fresh(error).with_traceback(error.__traceback__)
    twin.__cause__ = error.__cause__ if error.__suppress_context__ else error.__context__
    # Or the next run to meet it would get this one's frames.
    error.__traceback__ = error.__context__ = None
    return twin


def copy_error(error: E) -> E | None:
    """An error like this one that shares nothing with it, or `None` if there can be none."""
    try:
        own = deepcopy(error)
        # A class whose arguments are not its `args` comes back with another message.
        alike = type(own) is type(error) and str(own) == str(error)
    except Exception:
        return None
    return own if alike and own is not error else None
