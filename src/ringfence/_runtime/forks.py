"""What a forked child must not share with its parent."""

from __future__ import annotations

from collections.abc import Callable
from os import getpid
from typing import Generic, TypeVar

T = TypeVar("T")


class PerProcess(Generic[T]):
    """One object for each process, made on first use.

    A child inherits its parent's locks and counts, but not the threads that would release them.
    The parent's object is kept, since collecting it might close what the parent still uses.
    """

    __slots__ = ("_made", "_make")

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        self._made: dict[int, T] = {}

    def get(self) -> T:
        pid = getpid()
        return self._made[pid] if pid in self._made else self._made.setdefault(pid, self._make())
