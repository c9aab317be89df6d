"""A picture of a project's state, and the differences between two."""

from __future__ import annotations

import asyncio
import gc
import sys
import threading
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from inspect import getattr_static
from itertools import chain
from operator import attrgetter, is_
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple, TypeAlias

from ringfence.testing.objects import attributes, module_of, of_class, own_dict, short
from ringfence.testing.state import reading
from ringfence.testing.state.project import Project
from ringfence.testing.state.reading import CACHE_SIZE, PLAIN_IDS, Contents, Reader, Same, is_plain

Variable: TypeAlias = tuple[int, str]  # The id of a module's namespace, and a name in it.
Changes: TypeAlias = dict[str, str]  # From a path to what happened there.
_ABSENT = object()
_LOCKS = (type(threading.Lock()), type(threading.RLock()), asyncio.Lock)
_OF_LIBRARIES = (reading.read_collections, reading.read_all_collections)


class _Node(NamedTuple):
    item: Any
    reader: Reader
    contents: Contents


class Picture:
    """Each object that the project's modules lead to, with what it held. It copies no object."""

    def __init__(self, project: Project) -> None:
        self._loaded, self._loads = sys.modules.copy(), project.loads.copy()
        self._project = project
        self._skipped: dict[int, set[str]] = {}
        passed = []
        for owner, name in project.allowed_attributes():
            self._skipped.setdefault(id(owner), set()).add(name)
            find: Any = dict.get if type(owner) is dict else getattr_static
            passed.append(find(owner, name, None))
        self._modules: dict[int, str] = {}
        self._nodes: dict[int, _Node] = {}
        namespaces = []
        for name, namespace, allowed in project.modules():
            if allowed:
                passed += (v for v in reading.read_namespace(namespace).values() if _is_data(v))
            elif self._modules.setdefault(id(namespace), name) == name:
                namespaces.append(namespace)
        self._homes = {name: self._loaded.get(name) for name in self._modules.values()}
        self._take(namespaces, {id(item) for item in passed})
        self._flat = self._referents()

    def _take(self, namespaces: list[dict[str, Any]], seen: set[int]) -> None:
        readers = reading.Readers({n.get("__name__") for n in namespaces})  # type: ignore[misc]
        queue: list[tuple[Any, Reader]] = [(n, reading.read_namespace) for n in namespaces]
        seen.update(self._modules)
        self._parts: list[Any] = []
        self._dicts: list[Any] = []
        self._polled: list[_Node] = []
        for item, reader in queue:  # It grows.
            node = self._nodes[id(item)] = _Node(item, reader, self._read(item, reader))
            if (parts := reading.watched_parts(item, reader)) is not None:
                self._parts += parts
                if reader in reading.OF_DATA and issubclass(type(parts[0]), dict):
                    self._dicts.append(parts[0])
            elif node.contents or reader not in _OF_LIBRARIES:
                self._polled.append(node)
            for value in node.contents.values():
                if id(type(value)) not in PLAIN_IDS and id(value) not in seen:
                    seen.add(id(value))
                    if (its := readers.of(value)) is not None:
                        queue.append((value, its))
        self._functions = [item for item, _ in queue if type(item) is FunctionType]

    def _read(self, item: object, reader: Reader) -> Contents:
        contents = reader(item)
        for name in self._skipped.get(id(item), ()):
            contents.pop(name, None)
        return contents

    def _referents(self) -> list[Any]:
        # The collector passes over keys that are text. Copies, since a thread may be writing.
        keys = chain.from_iterable(map(tuple, map(dict.keys, self._dicts)))
        flat = gc.get_referents(*self._parts)
        flat += keys
        for name in ("__defaults__", "__kwdefaults__"):
            flat += map(attrgetter(name), self._functions)
        return flat

    def is_whole(self) -> bool:
        """Whether no module has been loaded, reloaded or replaced since."""
        return self._loaded == sys.modules and self._loads == self._project.loads

    def is_current(self) -> bool:
        """Whether nothing has changed. It runs after every test, so most of it is one C call."""
        if not self._homes.items() <= sys.modules.items():  # A test put an earlier module back.
            return False
        flat = self._referents()
        same = len(flat) == len(self._flat) and all(map(is_, flat, self._flat))
        for item, reader, old in self._polled if same else self._nodes.values():
            new = self._read(item, reader)
            if [*old] != [*new] or not all(map(_same, old.values(), new.values())):
                return False
        self._flat = flat
        return True

    def changes(
        self, later: Picture, only: Iterable[Variable] | None = None
    ) -> dict[Variable, Changes]:
        """What differs in a later picture. A shared object is named once, by its first module."""
        found: dict[Variable, Changes] = {}
        compared: set[tuple[int, int]] = set()
        for key, name in self._variables(later) if only is None else only:
            if key in self._modules and key in later._modules:
                nodes = self._nodes[key], later._nodes[key]
                old, new = (node.contents.get(name, _ABSENT) for node in nodes)
                if (old is _ABSENT or old is None) and _is_imported(key, name, new):
                    continue
                path = f"{self._modules[key]}.{name}"
                reloaded = self._loads[key] != later._loads[key]
                if changes := dict(self._differences(later, path, old, new, compared, reloaded)):
                    found[key, name] = changes
        return found

    def _variables(self, later: Picture) -> Iterator[Variable]:
        for key in filter(later._modules.__contains__, self._modules):
            names = self._nodes[key].contents | later._nodes[key].contents
            yield from ((key, name) for name in names)

    def _differences(
        self,
        later: Picture,
        start: str,
        old: Any,
        new: Any,
        compared: set[tuple[int, int]],
        reloaded: bool,
    ) -> Iterator[tuple[str, str]]:
        """A reload makes every object anew, so then only text, numbers and flags can differ."""
        queue: deque[tuple[Any, Any, Any, bool]] = deque([(start, old, new, False)])
        while queue:
            path, old, new, in_library = queue.popleft()
            if reloaded and old is new:  # It was not made anew: another module answers for it.
                continue
            before, after = self._nodes.get(id(old)), later._nodes.get(id(new))
            if not (before and after and _comparable(before, after, reloaded)):
                counts = not reloaded or is_plain(new if old is _ABSENT else old)
                if counts and not _alike(old, new):
                    yield _written(path), _verb(old, new)
            elif (id(old), id(new)) not in compared and id(old) not in self._modules:
                compared.add((id(old), id(new)))
                was, now = before.contents, _under_old_keys(before.contents, after.contents)
                # A library's cache reorders itself on each hit.
                ordered = issubclass(type(old), OrderedDict) and not in_library
                if ordered and _common_keys(was, now) != _common_keys(now, was):
                    yield _written(path), "was reordered"
                of_library = before.reader in _OF_LIBRARIES
                for place in was | now:
                    a, b = was.get(place, _ABSENT), now.get(place, _ABSENT)
                    if CACHE_SIZE in now and not now[CACHE_SIZE]:
                        lazy = True  # An emptied cache fills again.
                    elif a is not _ABSENT and b is not _ABSENT:
                        lazy = False
                    elif of_library or (reloaded and _is_object_key(place)):
                        lazy = True  # A library's object fills its own attributes in on first use.
                    elif a is _ABSENT:
                        lazy = later._is_implied(new, place, b)
                    else:
                        lazy = self._is_implied(old, place, a)
                    if not lazy and (a is not b or id(a) in self._nodes):
                        queue.append(((path, place), a, b, of_library))

    def _is_implied(self, item: object, place: object, value: object) -> bool:
        """Whether reading the place would give this value even if it were not there."""
        if issubclass(type(item), defaultdict) and type(place) is tuple:
            return (type(value) is int and not value) or self._is_hollow(value)
        if type(value) is tuple and any(type(v) is weakref.ref and v() is None for v in value):
            return True  # A signal drops a dead receiver only at its next use.
        return _is_inherited(item, place, value)

    def _is_hollow(self, item: object, depth: int = 3) -> bool:
        node = self._nodes.get(id(item))
        if node is None or not depth or not issubclass(type(item), reading.COLLECTIONS):
            return False
        return all(self._is_hollow(value, depth - 1) for value in node.contents.values())


def _is_data(value: object) -> bool:
    return not issubclass(type(value), type | FunctionType)


def _is_imported(namespace: int, name: str, value: object) -> bool:
    """Whether it is a module, or another module's class or function under its own name."""
    if _is_data(value):
        return issubclass(type(value), ModuleType)
    home = own_dict(sys.modules.get(module_of(value))) or {}
    return id(home) != namespace and home.get(name) is value


def _is_inherited(item: Any, place: object, value: Any) -> bool:
    """Saving an attribute and setting it back leaves a copy of the class's, or of the base's."""
    is_class = issubclass(type(item), type)
    bases = of_class(item, "__mro__")[1:] if is_class else of_class(type(item), "__mro__")
    tables = (of_class(base, "__dict__") for base in bases)
    inherited = next((table[place] for table in tables if place in table), _ABSENT)
    if type(value) is MethodType and (value.__self__ is item or value.__self__ is type(item)):
        value = value.__func__
    if type(inherited) is classmethod or (type(inherited) is staticmethod and not is_class):
        return inherited.__func__ is value
    return inherited is value


def _is_object_key(place: Any) -> bool:
    return type(place) is tuple and type(place[0]) is Same


def _under_old_keys(was: Contents, now: Contents) -> Contents:
    """A copy of a dict or a set has new objects as keys, which equal those that are gone."""
    with suppress(Exception):  # The keys' own code runs.
        gone = {p[0].item: p for p in was if _is_object_key(p) and p not in now}
        if gone:
            added = (p for p in now if _is_object_key(p) and p not in was)
            old = {p: gone.get(p[0].item, p) for p in added}
            return {old.get(place, place): value for place, value in now.items()}
    return now


def _common_keys(contents: Contents, other: Contents) -> list[object]:
    return [place for place in contents if type(place) is tuple and place in other]


def _comparable(before: _Node, after: _Node, reloaded: bool) -> bool:
    """Whether to compare what they hold. A test may restore state with an equal copy of it."""
    if before.reader is not after.reader:  # As when its class's module has left `sys.modules`.
        return False
    if reloaded or before.item is after.item:
        return True
    alike = type(before.item) is type(after.item) and _is_data(before.item)
    if before.reader is reading.read_all_collections:  # Such as headers, which are seen whole.
        return alike and bool(before.contents)
    return alike and before.reader is not reading.read_collections


def _same(old: object, new: object) -> bool:
    return old is new or (type(old) is type(new) and is_plain(old) and old == new)


def _alike(old: object, new: object, depth: int = 3) -> bool:
    """For objects that are not watched. Their own code runs only once a test has replaced them."""
    if old is new or type(old) is not type(new):
        return old is new
    with suppress(Exception):
        # An object that is made anew has a new lock. An array's or a column's `==` is no bool.
        if issubclass(type(old), _LOCKS) or (old == new) is True:
            return True
    if not depth or not _is_data(old) or of_class(type(old), "__eq__") is not object.__eq__:
        return False
    was, now = dict(attributes(old)), dict(attributes(new))
    same_names = bool(was) and was.keys() == now.keys()
    return same_names and all(_alike(was[name], now[name], depth - 1) for name in was)


def _verb(old: object, new: object) -> str:
    if old is _ABSENT or new is _ABSENT:
        return "was added" if old is _ABSENT else "was removed"
    before, after = short(old), short(new)
    return "was replaced" if before == after else f"went from {before} to {after}"


def _written(path: Any) -> str:
    steps = []
    while type(path) is tuple:
        path, place = path
        if type(place) is tuple:
            steps.append(f"[{short(place[0].item if type(place[0]) is Same else place[0])}]")
        else:
            steps.append(f".{place}" if type(place) is str else f"[{short(place)}]")
    return "".join((path, *reversed(steps)))
