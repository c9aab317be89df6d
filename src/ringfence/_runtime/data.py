"""Telling data, of which each request can have a copy, from things that it must share."""

from __future__ import annotations

import gc
import re
import sys
from collections import OrderedDict, defaultdict, deque
from contextlib import suppress
from copy import copy, deepcopy
from datetime import date, time, timedelta, tzinfo
from enum import Enum
from numbers import Number
from pathlib import PurePath
from types import (
    BuiltinFunctionType,
    EllipsisType,
    FunctionType,
    MemberDescriptorType,
    NoneType,
    SimpleNamespace,
)
from typing import TypeVar
from uuid import UUID

from ringfence._runtime.frozen import Frozen

E = TypeVar("E", bound=BaseException)
_FIXED = (
    *(NoneType, EllipsisType, Number, str, bytes, range, date, time, timedelta, tzinfo, Enum),
    *(PurePath, UUID, re.Pattern, type, FunctionType, BuiltinFunctionType),
)
_HOLDERS = (object, tuple, frozenset, list, set, dict, bytearray, slice, SimpleNamespace)
_DATA_MODULES = ("abc", "argparse", "collections", "collections.abc", "ipaddress", "typing")
_WRITTEN_IN_C = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE


def needs_copy(value: object) -> bool:
    """Whether this is data that can be changed, so that each user needs a `deepcopy` of it.

    It is not if it is immutable all the way down, or holds anything but data, such as a lock.
    """
    seen, queue, changeable = {id(value)}, [value], False
    for item in queue:
        if isinstance(item, _FIXED):
            continue
        if isinstance(item, Frozen) or not all(map(_holds_data, type(item).__mro__)):
            return False
        # What it really holds: its own account, for pickle, may leave a lock out.
        named = getattr(item, "__dict__", {})
        held = [p for p in gc.get_referents(item) if p is not type(item) and p is not named]
        held += named.values()
        changeable = changeable or _can_change(item, bool(held))
        queue += {id(part): part for part in held if id(part) not in seen}.values()
        seen.update(map(id, held))
    try:
        return changeable and deepcopy(value) is not value
    except Exception:  # Its class refuses, so it is no plain data.
        return False


def _holds_data(kind: type) -> bool:
    if kind in (*_HOLDERS, deque, defaultdict, OrderedDict) or kind.__module__ in _DATA_MODULES:
        return True
    # The standard library's other classes are locks, queues and the like. It does not hold those
    # that it only built for a caller, as `make_dataclass` does.
    standard = kind.__module__.partition(".")[0] in sys.stdlib_module_names
    return not kind.__flags__ & _WRITTEN_IN_C and (not standard or kind.__module__ == "types")


def _can_change(item: object, holds_any: bool) -> bool:
    if isinstance(item, list | set | dict | bytearray | deque | SimpleNamespace):
        return True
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
