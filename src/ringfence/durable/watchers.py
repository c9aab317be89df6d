"""Waiting for a run to change: at once if this process changes it, and else by looking again."""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import Lock

from ringfence._runtime.forks import PerProcess
from ringfence._runtime.loops import call_in, running_loop
from ringfence.store.inner import Key

FIRST_PAUSE, LONGEST_PAUSE = 0.02, 0.25
LOOKS = 500  # in a second, by all of one owner's readers in this process together


class Watch:
    """One reader's wait. A change between two waits is not missed."""

    def __init__(self, crowd: Callable[[], int]) -> None:
        self.loop, self._crowd = asyncio.get_running_loop(), crowd
        self.changed = asyncio.Event()
        self._pause = FIRST_PAUSE

    async def next(self, lively: bool = False) -> None:
        """Return when it is worth reading again. It looks less often while nothing happens."""
        self._pause = FIRST_PAUSE * 2 if lively else min(self._pause * 1.5, LONGEST_PAUSE)
        timer = self.loop.call_later(max(self._pause, self._crowd() / LOOKS), self.changed.set)
        try:
            await self.changed.wait()
        finally:
            timer.cancel()
        self.changed.clear()


class Watchers:
    def __init__(self) -> None:
        self._tables = PerProcess(lambda: (Lock(), dict[Key, tuple[Watch, ...]](), Counter[str]()))

    @contextmanager
    def watch(self, key: Key) -> Iterator[Watch]:
        lock, table, crowds = self._tables.get()
        watch = Watch(lambda: crowds[key.owner])
        with lock:
            crowds[key.owner] += 1
            table[key] = (*table.get(key, ()), watch)
        try:
            yield watch
        finally:
            with lock:
                table[key] = tuple(other for other in table[key] if other is not watch)
                if not table[key]:
                    del table[key]
                crowds[key.owner] -= 1
                if not crowds[key.owner]:
                    del crowds[key.owner]

    def tell(self, key: Key) -> None:
        for watch in self._tables.get()[1].get(key, ()):
            if watch.loop is running_loop():
                watch.changed.set()
            else:
                call_in(watch.loop, watch.changed.set)
