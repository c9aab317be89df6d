"""The one queue in which owners take turns."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

T = TypeVar("T", bound=Hashable)


class FairQueue(Generic[T]):
    """First in, first out for each owner, and one item for each owner in turn.

    It has no lock: whoever keeps it also counts what is running, and locks both together.
    """

    __slots__ = ("_lines", "_size")

    def __init__(self) -> None:
        self._lines: OrderedDict[Hashable, OrderedDict[T, None]] = OrderedDict()
        self._size = 0

    def __len__(self) -> int:
        return self._size

    def push(self, owner: Hashable, item: T) -> None:
        line = self._lines.setdefault(owner, OrderedDict())
        self._size += item not in line
        line[item] = None

    def pop(self, may_go: Callable[[Hashable], bool] | None = None) -> tuple[Hashable, T] | None:
        """The next owner that may go, with its oldest item. That owner moves to the back."""
        for owner, line in self._lines.items():
            if may_go is None or may_go(owner):
                item = next(iter(line))
                self._lines.move_to_end(owner)
                self.remove(owner, item)
                return owner, item
        return None

    def remove(self, owner: Hashable, item: T) -> bool:
        """Take a cancelled item out. False if its turn had already come."""
        line = self._lines.get(owner)
        if line is None or item not in line:
            return False
        del line[item]
        self._size -= 1
        if not line:
            del self._lines[owner]
        return True
