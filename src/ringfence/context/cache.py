"""A prompt cache that cannot be given a wrong key."""

from __future__ import annotations

import asyncio
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass
from inspect import iscoroutine, ismethod
from os import getpid
from threading import RLock
from typing import Any
from weakref import ref

from ringfence._runtime.checks import check_limit
from ringfence._runtime.frozen import Shared
from ringfence._runtime.steps import await_in
from ringfence.context.builds import Build, Outcome, received
from ringfence.context.current import get_building
from ringfence.context.keys import FREE_BYTES, Key, key_of, loose_key
from ringfence.errors import UsageError


@dataclass(frozen=True, slots=True)
class CacheStats:
    """A prompt cache's counters. A miss is a build; a caller who waits for one counts as a hit."""

    hits: int
    misses: int
    evictions: int
    entries: int
    bytes: int


class PromptCache(Shared):
    """A locked LRU of prompt texts, keyed by the builder function and its arguments.

    Concurrent misses build once. A builder cannot read the current request, so one cache is safe to
    share between requests. Failures are not cached.

    Args:
        maxsize: The most entries.
        max_bytes: The most bytes of text, as UTF-8, and of arguments past each entry's first KiB.
            A larger prompt is returned, but not stored.
    """

    def __init__(self, maxsize: int = 128, max_bytes: int = 8 << 20) -> None:
        check_limit("maxsize", maxsize, least=1)
        check_limit("max_bytes", max_bytes, least=1)
        self._maxsize, self._max_bytes = maxsize, max_bytes
        self._lock = RLock()  # The garbage collector may end a build while this is held.
        self._entries: OrderedDict[tuple[Any, ...], Build] = OrderedDict()  # The oldest use first.
        self._pending: dict[tuple[Any, ...], Build] = {}
        self._pid = getpid()
        self._hits = self._misses = self._evictions = self._bytes = 0

    @property
    def stats(self) -> CacheStats:
        """The counters now."""
        with self._locked():
            entries = len(self._entries)
            return CacheStats(self._hits, self._misses, self._evictions, entries, self._bytes)

    def get_or_build(self, build: Callable[..., str], /, *args: Hashable) -> str:
        """The text of `build(*args)`, from the cache if it is there."""
        return self._known(build, args) or self._build(build, args)

    def _known(self, build: Callable[..., str], args: tuple[Hashable, ...]) -> str | None:
        """The usual hit, which needs no `key_of`. With `None`, `_build` decides."""
        for arg in args:
            if type(arg) is tuple:
                for part in arg:
                    if type(part) is not str:
                        return None
            elif type(arg) is not str:
                return None
        # It never waits: after a fork, only `_locked` can tell that nobody will release the lock.
        if get_building() is not None or not self._lock.acquire(False):
            return None
        try:
            entry = self._entries.get(key := (ref(build), args))
            if entry is None or not entry.text:
                return None
            self._entries.move_to_end(key)
            self._hits += 1
            return entry.text
        except TypeError:  # Nothing can refer to this builder weakly.
            return None
        finally:
            self._lock.release()

    def _build(self, build: Callable[..., str], args: tuple[Hashable, ...]) -> str:
        while True:
            found = self._claim(build, args, True)
            if isinstance(found, str):
                return found
            if isinstance(found, Build):
                try:
                    return self._finish(found, found.apart().run(build, *args))
                except BaseException as error:
                    self._fail(found, error)
                    raise
            if (text := received(found.result())) is not None:
                return text

    async def aget_or_build(self, build: Callable[..., Awaitable[str]], /, *args: Hashable) -> str:
        """The text of `await build(*args)`, from the cache if it is there."""
        while True:
            found = self._claim(build, args, False)
            if isinstance(found, str):
                return found
            if isinstance(found, Build):
                try:
                    context = found.apart()
                    made = context.run(build, *args)
                    return self._finish(found, await await_in(context, made))
                except BaseException as error:
                    self._fail(found, error)
                    raise
            if (text := received(await asyncio.wrap_future(found))) is not None:
                return text

    def invalidate(self, build: Callable[..., object], /, *args: Hashable) -> None:
        """Forget `build(*args)`, and every prompt made from it, even one being built now."""
        if builder := getattr(build, "_cached_builder", None):  # From @cached_prompt.
            bound = (build.__self__,) if ismethod(build) else ()
            build, args = builder, builder.arguments((*bound, *args), {})
        loose = loose_key(build, args)
        with self._locked():
            for key, pending in self._pending.copy().items():
                if pending.made_from(loose):
                    self._pending.pop(key, None)
            for key in [key for key, entry in self._entries.items() if loose in entry.sources]:
                self._bytes -= self._entries.pop(key).size

    def clear(self) -> None:
        """Forget every prompt, even those being built now."""
        with self._locked():
            self._entries.clear()
            self._pending.clear()
            self._bytes = 0

    def _locked(self) -> RLock:
        if self._pid != getpid():
            # The threads that were building, or held the lock, did not come through the fork.
            if self._lock.acquire(blocking=False):
                self._lock.release()
            else:
                self._entries, self._bytes = OrderedDict(), 0
                self._lock = RLock()
            self._pending, self._pid = {}, getpid()
        return self._lock

    def _claim(
        self, build: Callable[..., object], args: tuple[Hashable, ...], blocking: bool
    ) -> str | Build | Outcome:
        """The text, or a build that the caller must run, or another caller's build to wait for."""
        key = key_of(build, args, self._max_bytes)
        outer: Build | None = get_building()
        with self._locked():
            if (entry := self._entries.get(key.exact)) is None:
                return self._miss(key, outer, blocking)
            self._entries.move_to_end(key.exact)
            self._hits += 1
            if outer is not None:
                outer.uses += (entry,)
            return entry.text

    def _miss(self, key: Key, outer: Build | None, blocking: bool) -> Build | Outcome:
        callers, caller = set(), outer
        while caller is not None:
            if caller.key.exact == key.exact:
                raise UsageError("A cached prompt calls itself with the same arguments. Stop it.")
            callers.add(caller)
            caller = caller.outer
        build = self._pending.get(key.exact)
        found: Build | Outcome
        if build is None or build.would_deadlock(callers, blocking):
            self._misses += 1
            found = build = Build(self, key, outer)
            self._pending.setdefault(key.exact, build)
        else:
            self._hits += 1
            found = build.wait()
        if outer is not None:
            outer.uses += (build,)
        return found

    def _finish(self, build: Build, text: object) -> str:
        if not isinstance(text, str):
            if iscoroutine(text):
                text.close()
            raise UsageError(
                f"A prompt builder returned a {type(text).__name__}. It must return text; for an "
                "async one, use aget_or_build."
            )
        build.text = text
        build.size = len(text) if text.isascii() else len(text.encode(errors="replace"))
        build.size += max(build.key.size - FREE_BYTES, 0)
        with self._locked():
            if self._retire(build) and build.size <= self._max_bytes:
                entries = self._entries
                self._bytes += build.size
                while self._bytes > self._max_bytes or len(entries) == self._maxsize:
                    self._bytes -= entries.popitem(last=False)[1].size
                    self._evictions += 1
                entries[build.key.exact] = build
        build.tell(text)
        return text

    def _fail(self, build: Build, error: BaseException) -> None:
        with self._locked():
            self._retire(build)
        build.tell(error)

    def _retire(self, build: Build) -> bool:
        """End a build. False if `invalidate` or `clear` overtook it."""
        build.end()
        key = build.key.exact
        return self._pending.get(key) is build and bool(self._pending.pop(key))
