"""A prompt cache that cannot be given a wrong key."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Hashable
from concurrent.futures import Future
from contextvars import Context
from dataclasses import dataclass
from inspect import iscoroutine, ismethod
from numbers import Number
from threading import RLock, get_ident
from typing import Any, TypeAlias

from cachetools import LRUCache

from ringfence._runtime.checks import check_limit
from ringfence._runtime.loops import blocked_threads
from ringfence._runtime.steps import await_in
from ringfence.context.current import building
from ringfence.context.lifetime import Lifetime
from ringfence.errors import UsageError

_Key: TypeAlias = tuple[Any, ...]


@dataclass(frozen=True, slots=True)
class CacheStats:
    """A prompt cache's counters. A miss is a build; a caller who waits for one counts as a hit."""

    hits: int
    misses: int
    evictions: int
    entries: int
    bytes: int


class _Build:
    """One run of a builder, and afterwards its entry in the cache."""

    __slots__ = ("cache", "done", "key", "outer", "size", "text", "thread", "uses")
    text: str
    size: int

    def __init__(self, cache: PromptCache, key: _Key, outer: _Build | None) -> None:
        self.cache: PromptCache | None = cache
        self.key = key
        self.outer = outer
        self.thread = get_ident()
        self.uses: tuple[_Build, ...] = ()  # The cached prompts that its builder asked for.
        self.done: Future[str | None] | None = None  # Made by the first waiter.

    def reach(self) -> set[_Build]:
        """This build, and all that it is made from or is waiting for."""
        found, queue = {self}, [self]
        for build in queue:
            queue += set(build.uses) - found
            found.update(build.uses)
        return found


class PromptCache:
    """A locked LRU of prompt texts, keyed by the builder function and its arguments.

    Concurrent misses build once. A builder cannot read the current request, so one cache is safe to
    share between requests. Failures are not cached.

    Args:
        maxsize: The most entries.
        max_bytes: The most text, as UTF-8. A larger prompt is returned, but not stored.
    """

    def __init__(self, maxsize: int = 128, max_bytes: int = 8 << 20) -> None:
        check_limit("maxsize", maxsize, least=1)
        check_limit("max_bytes", max_bytes, least=1)
        self._max_bytes = max_bytes
        self._lock = RLock()  # The garbage collector may end a build while this is held.
        self._entries: LRUCache[_Key, _Build] = LRUCache(maxsize)
        self._pending: dict[_Key, _Build] = {}
        self._hits = self._misses = self._evictions = self._bytes = 0

    @property
    def stats(self) -> CacheStats:
        """The counters now."""
        with self._lock:
            entries = len(self._entries)
            return CacheStats(self._hits, self._misses, self._evictions, entries, self._bytes)

    def get_or_build(self, build: Callable[..., str], /, *args: Hashable) -> str:
        """The text of `build(*args)`, from the cache if it is there."""
        return self._get(build, args)

    def _get(self, build: Callable[..., str], args: tuple[Hashable, ...]) -> str:
        if self._misses and building.get() is None:
            with self._lock:
                try:  # The usual hit, without the cost of working out the key's types.
                    known = self._entries[build, args].text
                    self._hits += 1
                    return known
                except (KeyError, TypeError):
                    pass
        while True:
            found = self._claim(build, args, True)
            if isinstance(found, str):
                return found
            if isinstance(found, _Build):
                try:
                    return self._finish(found, _apart(found).run(build, *args))
                except BaseException as error:
                    self._fail(found, error)
                    raise
            if (text := found.result()) is not None:
                return text

    async def aget_or_build(self, build: Callable[..., Awaitable[str]], /, *args: Hashable) -> str:
        """The text of `await build(*args)`, from the cache if it is there."""
        while True:
            found = self._claim(build, args, False)
            if isinstance(found, str):
                return found
            if isinstance(found, _Build):
                try:
                    context = _apart(found)
                    made = context.run(build, *args)
                    return self._finish(found, await await_in(context, made))
                except BaseException as error:
                    self._fail(found, error)
                    raise
            if (text := await asyncio.wrap_future(found)) is not None:
                return text

    def invalidate(self, build: Callable[..., object], /, *args: Hashable) -> None:
        """Forget `build(*args)`, and every prompt made from it, even one being built now."""
        if builder := getattr(build, "_cached_builder", None):  # From @cached_prompt.
            bound = (build.__self__,) if ismethod(build) else ()
            build, args = builder, builder.arguments((*bound, *args), {})
        key = (build, args, *_number_types(args))
        with self._lock:
            # Read through Cache, since LRUCache's own read would reorder the entries.
            peek = super(LRUCache, self._entries).__getitem__
            for entry in [*map(peek, self._entries), *self._pending.values()]:
                stale = any(used.key == key for used in entry.reach())
                if stale and not self._pending.pop(entry.key, None) and entry.key in self._entries:
                    self._bytes -= self._entries.pop(entry.key).size

    def clear(self) -> None:
        """Forget every prompt, even those being built now."""
        with self._lock:
            self._entries.clear()
            self._pending.clear()
            self._bytes = 0

    def _claim(
        self, build: Callable[..., object], args: tuple[Hashable, ...], blocking: bool
    ) -> str | _Build | Future[str | None]:
        """The text, or a build that the caller must run, or another caller's build to wait for."""
        key = (build, args, *_number_types(args))
        outer: _Build | None = building.get()
        with self._lock:
            try:
                entry = self._entries[key]
            except KeyError:
                return self._miss(key, outer, blocking)
            except TypeError as error:
                raise UsageError(
                    f"A prompt's arguments are its key, so they must be hashable ({error}). "
                    "Pass a tuple in place of a list."
                ) from None
            self._hits += 1
            if outer is not None:
                outer.uses += (entry,)
            return entry.text

    def _miss(self, key: _Key, outer: _Build | None, blocking: bool) -> _Build | Future[str | None]:
        callers, caller = set(), outer
        while caller is not None:
            if caller.key == key:
                raise UsageError("A cached prompt calls itself with the same arguments. Stop it.")
            callers.add(caller)
            caller = caller.outer
        if any(isinstance(arg, Lifetime) for arg in key[1]):
            raise UsageError("A cached prompt cannot take a context. Pass the values it needs.")
        build = self._pending.get(key)
        found: _Build | Future[str | None]
        if build is None or _would_deadlock(build, callers, blocking):
            self._misses += 1
            found = build = _Build(self, key, outer)
            self._pending.setdefault(key, build)
        else:
            self._hits += 1
            if build.done is None:
                build.done = Future()
                build.done.set_running_or_notify_cancel()  # So that no waiter can cancel it.
            found = build.done
        if outer is not None:
            outer.uses += (build,)
        return found

    def _finish(self, build: _Build, text: object) -> str:
        if not isinstance(text, str):
            if iscoroutine(text):
                text.close()
            raise UsageError(
                f"A prompt builder returned a {type(text).__name__}. It must return text; for an "
                "async one, use aget_or_build."
            )
        build.text = text
        build.size = len(text) if text.isascii() else len(text.encode(errors="replace"))
        with self._lock:
            if self._retire(build) and build.size <= self._max_bytes:
                entries = self._entries
                self._bytes += build.size
                while self._bytes > self._max_bytes or entries.currsize == entries.maxsize:
                    self._bytes -= entries.popitem()[1].size
                    self._evictions += 1
                entries[build.key] = build
        if build.done is not None:
            build.done.set_result(text)
            build.done = None  # It refers to its waiters, and so to their event loops.
        return text

    def _fail(self, build: _Build, error: BaseException) -> None:
        with self._lock:
            self._retire(build)
        if build.done is not None:
            if isinstance(error, Exception):
                build.done.set_exception(error)
            else:
                build.done.set_result(None)  # Its caller was cancelled, so a waiter takes over.

    def _retire(self, build: _Build) -> bool:
        """End a build. False if `invalidate` or `clear` overtook it."""
        build.cache = build.outer = None
        return self._pending.get(build.key) is build and bool(self._pending.pop(build.key))


def _number_types(args: tuple[object, ...]) -> list[type]:
    """1, 1.0 and True are equal, but make three prompts. So a number's type joins the key."""
    types: list[type] = []
    for arg in args:
        if isinstance(arg, tuple):
            types += _number_types(arg)
        elif type(arg) is not str and isinstance(arg, Number):
            types.append(type(arg))
    return types


def _apart(build: _Build) -> Context:
    """A context for a builder, with no request in it."""
    context = Context()
    context.run(building.set, build)
    if blocked := blocked_threads.get():
        context.run(blocked_threads.set, blocked)
    return context


def _would_deadlock(build: _Build, callers: set[_Build], blocking: bool) -> bool:
    stuck = {*blocked_threads.get(), get_ident() if blocking else None}
    return any(b.cache and (b in callers or b.thread in stuck) for b in build.reach())
