"""What one object holds, as far as that is the project's state."""

from __future__ import annotations

import argparse
import array
import asyncio
import gc
import io
import itertools
import queue
import sys
import threading
from collections import ChainMap, OrderedDict, UserDict, UserList, deque
from collections.abc import Callable, Container
from configparser import RawConfigParser
from contextlib import suppress
from contextvars import ContextVar
from functools import _lru_cache_wrapper, partial, reduce
from operator import or_
from types import FunctionType, MappingProxyType, MethodType, ModuleType, SimpleNamespace
from typing import Any, TypeAlias

from ringfence.testing.objects import attributes, module_of, of_class, own_dict

# From a place to its value. A place is an attribute's name, an index, or a key in a 1-tuple.
Contents: TypeAlias = dict[Any, Any]
Reader: TypeAlias = Callable[[Any], Contents]
PLAIN = frozenset((str, int, float, bool, bytes, complex, type(None)))
COLLECTIONS = (dict, list, set, deque)
_HOLDERS = (SimpleNamespace, argparse.Namespace, UserDict, UserList, ChainMap, threading.Event)
# Where a library keeps its user's values in a class of its own: `app.state`, `client.headers`.
_FOR_USERS = ("state", "headers", "_headers", "cookies", "_cookies", "jar")
_USERS_TYPES = (
    *("State", "Headers", "CaseInsensitiveDict"),
    *("Cookies", "CookieJar", "RequestsCookieJar"),
)
CACHE_SIZE = "cache_info().currsize"
MAX_ARRAY_BYTES = 2**20  # An array is copied after every test.
# Python, test tools and ORMs make these on first use.
_NOT_STATE = ("_hypothesis", "_sa_", "_abc_", "_pytest", "pytestmark")
_SET_BY_DJANGO = ("client", "async_client", "atomics", "_pre_setup_ran_eagerly")  # For each test.


class Same:
    """A dict's key or a set's member that is compared by identity, so none of its code runs."""

    def __init__(self, item: object) -> None:
        self.item = item

    def __hash__(self) -> int:
        return id(self.item)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Same) and other.item is self.item


class Readers:
    """Picks the reader for an object. A library's object has one only for its collections.

    Args:
        modules: The names of the modules that are watched.
    """

    def __init__(self, modules: Container[str]) -> None:
        self._modules = modules
        self._by_type: dict[int, Reader | None] = {}

    def of(self, item: object) -> Reader | None:
        if id(cls := type(item)) not in self._by_type:
            self._by_type[id(cls)] = self._of_type(cls)
        reader = self._by_type[id(cls)]
        if reader in (read_class, _function, _memo) and module_of(item) not in self._modules:
            return None
        return reader

    def _of_type(self, cls: type) -> Reader | None:
        for base, reader in _READERS:
            if issubclass(cls, base):
                return reader
        modules = [module_of(base) for base in of_class(cls, "__mro__")]
        libraries = {m.partition(".")[0] for m in modules if m not in self._modules}
        libraries -= sys.stdlib_module_names
        if "logging" in modules or "unittest.mock" in modules or _RUNNERS & libraries:
            return None
        if modules[0] in self._modules:
            if libraries and libraries <= _PYDANTIC:  # Another library's base has its own privates.
                return _model
            return _public if libraries or "enum" in modules else read_all
        if cls is array.array or (modules[0], of_class(cls, "__name__")) == ("numpy", "ndarray"):
            return _array
        if issubclass(cls, (*COLLECTIONS, tuple, frozenset)):
            return read_items
        if issubclass(cls, _HOLDERS) or _is_djangos_settings(cls):
            return _public if libraries else read_all
        if of_class(cls, "__name__") in _USERS_TYPES:
            return read_all_collections
        if libraries:
            return read_all_collections if "collections.abc" in modules else read_collections
        return None


def read_items(item: Any) -> Contents:
    cls = type(item)
    if issubclass(cls, OrderedDict):
        with suppress(Exception):  # It hashes its keys again, and minds another thread's write.
            return {(_key(key),): value for key, value in tuple(OrderedDict.items(item))}
    if issubclass(cls, dict):
        return {(_key(key),): value for key, value in tuple(dict.items(item))}
    for base in (list, tuple, deque, set, frozenset):
        if issubclass(cls, base):
            members = tuple(base.__iter__(item))
            if base in (set, frozenset):
                return {(_key(member),): None for member in members}
            return dict(enumerate(members))
    return {}


def read_all(item: object) -> Contents:
    return read_items(item) | dict(attributes(item))


def read_namespace(namespace: Any) -> Contents:
    return {
        name: value
        for name, value in tuple(namespace.items())
        if type(name) is str
        and not name.startswith(_NOT_STATE)
        and not (name[:1] == "_" == name[-1:] and type(value) is not FunctionType)
        and not name.startswith("__annotate")
    }


def read_class(cls: type) -> Contents:
    held = read_namespace(of_class(cls, "__dict__"))
    if any(module_of(base) == "django.test.testcases" for base in of_class(cls, "__mro__")):
        held = {name: value for name, value in held.items() if name not in _SET_BY_DJANGO}
    # The first query adds each `backref` to its class.
    return {n: v for n, v in held.items() if module_of(type(v)) != "sqlalchemy.orm.attributes"}


def read_collections(item: object) -> Contents:
    """Such as `app.config`. The rest of a library's object is its own business."""
    return {n: v for n, v in read_all_collections(item).items() if n[:1] != "_" or _is_users(n, v)}


def read_all_collections(item: object) -> Contents:
    return {
        name: value
        for name, value in attributes(item)
        if type(name) is str and (issubclass(type(value), COLLECTIONS) or _is_users(name, value))
    }


def _is_users(name: str, value: object) -> bool:
    if name == "_wrapped":
        return _is_djangos_settings(type(value))
    return name in _FOR_USERS and of_class(type(value), "__name__") in _USERS_TYPES


def _is_djangos_settings(cls: type) -> bool:
    return (module_of(cls), of_class(cls, "__name__")) == ("django.conf", "Settings")


def _public(item: object) -> Contents:
    held = read_all(item).items()  # Only `_name_` tells one member of an enum from the next.
    return {k: v for k, v in held if type(k) is not str or k[:1] != "_" or k == "_name_"}


def _model(model: object) -> Contents:
    return reduce(or_, _model_tables(model), _public(model))


def _model_tables(model: object) -> list[Contents]:
    names = ("__pydantic_private__", "__pydantic_extra__")
    return [table for name, table in attributes(model) if name in names and type(table) is dict]


def _function(fn: FunctionType) -> Contents:
    held = read_namespace(vars(fn)) | {"__wrapped__": vars(fn).get("__wrapped__")}
    if fn.__globals__.get("__name__") == fn.__module__:  # Or else it is another's wrapper.
        held |= {"__defaults__": fn.__defaults__, "__kwdefaults__": fn.__kwdefaults__}
        for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True):
            with suppress(ValueError):  # It is empty.
                held[f"<closure>.{name}"] = cell.cell_contents
    else:
        held.pop("statistics", None)  # tenacity's record of the latest call.
    return held


def _method(method: MethodType) -> Contents:
    return {"__func__": method.__func__, "__self__": method.__self__}


def _array(data: Any) -> Contents:
    size = len(data) * data.itemsize if type(data) is array.array else data.nbytes
    return {"tobytes()": data.tobytes()} if size <= MAX_ARRAY_BYTES else {}


def _memo(fn: Any) -> Contents:
    info = fn.cache_info()
    held = {CACHE_SIZE: info.currsize}
    if info.currsize == 1:  # What a getter, such as `get_settings()`, hands to every caller.
        parts = gc.get_referents(fn)
        table = [part for part in parts if type(part) is dict and part is not vars(fn)][-1]
        if () in table:
            # A bounded cache shows the collector each key, then its result.
            after = (b for a, b in itertools.pairwise(parts) if type(a) is tuple and not a)
            held["__call__()"] = next(after, table.get(()))
    return held


def is_plain(value: object) -> bool:
    return id(type(value)) in PLAIN_IDS


def _key(key: object) -> object:
    return key if is_plain(key) else Same(key)


def watched_parts(item: object, reader: Reader) -> tuple[Any, ...] | None:
    """Objects whose referents change if the contents do, or None if only reading can tell."""
    if reader is read_class:
        return tuple(gc.get_referents(of_class(item, "__dict__")))  # type: ignore[arg-type]
    if reader is _function:
        assert isinstance(item, FunctionType)  # noqa: S101
        return (vars(item), *(item.__closure__ or ()))  # Its defaults are read apart.
    if reader is _method:
        return ()  # It cannot change.
    if reader in (read_items, read_namespace):
        return (item, _FENCE)
    if reader in (read_all, _public):
        return (own_dict(item), item, _FENCE)
    if reader is _model:
        return (own_dict(item), item, *_model_tables(item), _FENCE)
    return None


# Without it, a value that moves from one list to the next would leave the referents as they were.
_FENCE = (object(),)
# By id, since hashing a class can run its metaclass's code.
PLAIN_IDS = frozenset(map(id, PLAIN))
OF_DATA = (read_items, read_all, _public, _model)
_PYDANTIC = frozenset(("pydantic", "pydantic_settings"))
_RUNNERS = frozenset(("_pytest", "hypothesis", "pluggy"))
_READERS: tuple[tuple[Any, Reader | None], ...] = (
    (ModuleType, None),
    (type, read_class),
    (FunctionType, _function),
    (MethodType, _method),
    (_lru_cache_wrapper, _memo),
    (staticmethod | classmethod, lambda method: {"__func__": method.__func__}),
    (partial, lambda fn: {"args": fn.args, "keywords": fn.keywords}),
    (MappingProxyType, lambda view: {"mapping": gc.get_referents(view)[0]}),
    (ContextVar, lambda var: {"get()": _current(var)}),
    (RawConfigParser, lambda ini: {n: vars(ini).get(n) for n in ("_defaults", "_sections")}),
    (queue.Queue, lambda line: {"queue": vars(line).get("queue")}),
    (asyncio.Queue, lambda line: {"_queue": vars(line).get("_queue")}),
    (asyncio.Event, lambda event: {"is_set()": vars(event).get("_value")}),
    (bytearray, lambda data: {"bytes": bytes(data)}),
    (io.StringIO | io.BytesIO, lambda file: {"getvalue()": not file.closed and file.getvalue()}),
    (itertools.count, lambda counter: {"next": repr(counter)}),
    (threading.local, lambda local: dict(vars(local))),
)


def _current(var: ContextVar[Any]) -> Any:
    try:
        return var.get()
    except LookupError:
        return None
