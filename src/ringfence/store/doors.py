"""A limit on how much one owner has at the store at once, from one event loop.

An event loop has no turns. If a flood's work could all end before the loop next looks, it would
resume all of it in one long pass, and each step of another owner would wait for such a pass.
"""

from __future__ import annotations

from asyncio import Semaphore, get_running_loop
from weakref import WeakValueDictionary


class Doors:
    def __init__(self, width: int) -> None:
        self._width = width
        self._open = WeakValueDictionary[object, Semaphore]()

    def of(self, owner: str | None) -> Semaphore:
        name = get_running_loop(), owner  # So each has one thread, and needs no lock.
        if (door := self._open.get(name)) is None:
            door = self._open[name] = Semaphore(self._width)
        return door
