"""Finding markers in what an object, a module, a class or a default argument holds."""

from __future__ import annotations

import asyncio
import gc
import io
import logging
import os
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from functools import _lru_cache_wrapper
from inspect import getattr_static
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from ringfence.testing.leaks import libraries
from ringfence.testing.leaks.markers import markers_in
from ringfence.testing.leaks.trails import Found, Trail
from ringfence.testing.objects import attributes, module_of, own_dict

# These record what tests do, or cache by key. They hand nothing from one request to another.
_BYSTANDERS = sys.stdlib_module_names - {"__main__"} | {
    *("_pytest", "behave", "coverage", "execnet", "hypothesis", "pluggy", "pytest", "xdist"),
}
_RUNNERS = _BYSTANDERS - sys.stdlib_module_names
_DEAD_ENDS = (
    *(int, float, CodeType, FrameType, ModuleType),
    *(asyncio.AbstractEventLoop, logging.Filterer, logging.Manager),
)
_PYTHONS = ("__builtins__", "__warningregistry__")
_CONTAINERS = (list, tuple, dict, set)


class Search:
    """One pass over the object graph. It runs none of the objects' code, and sees each once.

    Args:
        needle: A text that every marker of interest contains, or "" for all markers.
        allow: The names of holders to pass over.
    """

    def __init__(self, needle: str, allow: tuple[str, ...]) -> None:
        self._needle = needle
        self._prefixes = tuple(name + after for name in allow for after in ".([")
        self._modules = {
            name: ModuleType.__getattribute__(module, "__dict__")
            for name, module in sys.modules.copy().items()
            if issubclass(type(module), ModuleType)
        }
        self._allowed = [found for name in allow for found in self._named(name)]
        # By id, with the object as the value so that its id cannot be reused.
        self._seen: dict[int, object] = {}
        self._kinds: dict[int, str] = {}
        self._holders: list[tuple[str, object]] | None = None

    def in_result(self, result: object) -> list[Found]:
        """The markers in a value. It may refer to an allowed store, but not be its content."""
        stores = (found for found in self._allowed if type(found) not in _CONTAINERS)
        self._seen = {id(found): found for found in (*stores, *self._modules.values())}
        self._seen.pop(id(result), None)
        return self._reach(result)

    def in_holders(self, work: object) -> Iterator[tuple[str, list[Found]]]:
        """Each module global, class attribute and default argument that leads to a marker."""
        passed = (os.environ, *self._allowed, *self._modules.values())
        self._seen = {id(found): found for found in passed}
        holders = self._holders = [(f"os.environ[{k!r}]", v) for k, v in os.environ.items()]
        for name, namespace in self._modules.items():
            if name.partition(".")[0] not in _BYSTANDERS:
                self._add(name, namespace.copy().items())
        # Last, and unnamed: its closure is the test's own, but leads to classes made in the test.
        holders.append(("", work))
        for name, value in holders:  # The list grows as classes and functions are met.
            allowed = f"{name}.".startswith(self._prefixes)
            if not allowed and (found := self._reach(value)) and name:
                yield name, found

    def _reach(self, root: object) -> list[Found]:
        """Breadth first, so that each trail is the shortest."""
        found: list[Found] = []
        queue: deque[tuple[Trail | None, Iterable[Any]]] = deque([(None, (root,))])
        seen, kinds, needle = self._seen, self._kinds, self._needle
        while queue:
            trail, items = queue.popleft()
            for item in items:
                # Not isinstance(), which would wake a lazy proxy by asking for its __class__.
                kind = kinds.get(id(type(item))) or self._kind(type(item))
                if kind == "text":
                    if str.__contains__(item, needle) and (markers := markers_in(item)):
                        found.append(Found(markers, (item, trail)))
                elif kind != "end" and id(item) not in seen:
                    seen[id(item)] = item
                    held = gc.get_referents(item) if kind == "object" else self._inside(item, kind)
                    queue.append(((item, trail), held))
        return found

    def _kind(self, cls: type) -> str:
        kinds = (
            *(("text", str), ("bytes", bytes | bytearray), ("dict", dict), ("class", type)),
            *(("function", FunctionType), ("cache", _lru_cache_wrapper), ("end", _DEAD_ENDS)),
        )
        kind = next((name for name, base in kinds if issubclass(cls, base)), "object")
        if cls is io.StringIO or cls is io.BytesIO:
            kind = "buffer"
        elif _package(cls) in _RUNNERS or libraries.keeps_records(cls):
            kind = "end"
        elif kind == "object" and _package(cls) in libraries.PACKAGES:
            kind = "library"
        self._kinds[id(cls)] = kind
        return kind

    def _inside(self, item: Any, kind: str) -> Iterable[object]:
        if kind == "dict":  # The collector passes over keys that are text.
            return (*gc.get_referents(item), *dict.keys(item))
        if kind == "library":
            if libraries.is_row(type(item)):
                return [held for held in gc.get_referents(item) if type(held) is tuple]
            named = tuple(attributes(item))
            skipped = {id(own_dict(item)), *(id(value) for _, value in named)}
            rest = (held for held in gc.get_referents(item) if id(held) not in skipped)
            return (*(value for name, value in named if not libraries.is_record(name)), *rest)
        if kind == "bytes":
            return (str(item, "latin-1"),)
        if kind == "buffer":
            return () if item.closed or item in (sys.stdout, sys.stderr) else (item.getvalue(),)
        if self._holders is None or _package(item) in _BYSTANDERS:
            return ()
        if kind == "cache":  # A library's memo, such as one of parsed URLs, is not the user's.
            code = getattr(vars(item).get("__wrapped__"), "__code__", None)
            return () if code and "site-packages" in code.co_filename else gc.get_referents(item)
        if kind == "class":
            name = f"{module_of(item)}.{type.__getattribute__(item, '__qualname__')}"
            self._add(name, type.__getattribute__(item, "__dict__").copy().items())
            return type.__getattribute__(item, "__bases__")  # type: ignore[no-any-return]
        return self._function(item)

    def _function(self, fn: FunctionType) -> Iterable[object]:
        if id(fn.__globals__) not in self._seen:  # A file run by exec(), as Behave's steps are.
            self._seen[id(fn.__globals__)] = fn.__globals__
            self._add(module_of(fn), fn.__globals__.copy().items())
        if fn.__defaults__ or fn.__kwdefaults__:
            names = reversed(fn.__code__.co_varnames[: fn.__code__.co_argcount])
            defaults = dict(zip(names, reversed(fn.__defaults__ or ()), strict=False))
            defaults |= fn.__kwdefaults__ or {}
            self._add(f"{module_of(fn)}.{fn.__qualname__}", defaults.items(), "{}({}=)")
        return (*(fn.__closure__ or ()), vars(fn))

    def _add(self, owner: str, items: Iterable[tuple[str, object]], form: str = "{}.{}") -> None:
        assert self._holders is not None  # noqa: S101
        if owner.partition(".")[0] in libraries.PACKAGES:
            items = [(name, value) for name, value in items if not libraries.is_record(name)]
        self._holders += ((form.format(owner, k), v) for k, v in items if k not in _PYTHONS)

    def _named(self, name: str) -> Iterator[object]:
        """The object of a dotted name, which is then allowed under its other names too."""
        parts = name.split(".")
        for split in range(1, len(parts)):
            found = self._modules.get(".".join(parts[:split]), {}).get(parts[split])
            for part in parts[split + 1 :]:
                found = getattr_static(found, part, None)
            if found is not None:
                yield found


def _package(item: object) -> str:
    return module_of(item).partition(".")[0]
