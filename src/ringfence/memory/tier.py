"""One tier: a locked LRU of texts."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable

from ringfence._runtime.checks import check_limit
from ringfence.errors import UsageError

# How many entries a callback may put back during one write, before it is taken for a cycle.
_MAX_REFILLS = 1000


class ContextTier:
    """Texts by key, up to a capacity. The least recently used makes room.

    Every method holds the tier's `threading.RLock`, so calls from many threads take turns, and the
    thread that holds it may call the tier again.

    Args:
        name: Shown in errors.
        capacity: The most entries or, with `size`, the most that their sizes add up to.
        size: Measures a text, say in tokens. An entry counts as at least 1.
        on_evict: Gets the key and the text of each entry that leaves. It runs under the lock, so no
            other thread finds the entry gone before it has returned. If it raises, the entry stays.
    """

    def __init__(
        self,
        name: str,
        capacity: int = 500,
        *,
        size: Callable[[str], int] | None = None,
        on_evict: Callable[[str, str], object] | None = None,
    ) -> None:
        check_limit("capacity", capacity or 0, least=1)
        if not all(fn is None or callable(fn) for fn in (size, on_evict)):
            raise UsageError("size and on_evict are functions. Write size=len, not size=len(text).")
        self._name, self._capacity, self._size, self._on_evict = name, capacity, size, on_evict
        self._lock = threading.RLock()
        self._entries: OrderedDict[str, tuple[str, int]] = OrderedDict()
        self._used = self._chars = 0

    def __repr__(self) -> str:
        return f"<ContextTier {self._name!r} {self.used}/{self._capacity}>"

    def __len__(self) -> int:
        with self._lock:
            return len(self._entries)

    def __contains__(self, key: object) -> bool:
        with self._lock:
            return key in self._entries

    @property
    def name(self) -> str:
        """The tier's name."""
        return self._name

    @property
    def used(self) -> int:
        """How much of the capacity is taken."""
        with self._lock:
            return self._used

    def items(self) -> list[tuple[str, str]]:
        """A copy of the keys and texts, the least recently used first."""
        with self._lock:
            return [(key, text) for key, (text, _) in self._entries.items()]

    def read(self, key: str) -> str | None:
        """The text, which is now the most recently used, or `None`."""
        with self._lock:
            if key not in self._entries:
                return None
            self._entries.move_to_end(key)
            return self._entries[key][0]

    def write(self, key: str, text: str) -> None:
        """Add or replace an entry, after evicting as many others as it takes.

        A text that is larger than the whole tier goes straight to `on_evict`. If `on_evict` raises,
        the write is not made.
        """
        if not (isinstance(key, str) and isinstance(text, str)):
            raise UsageError(f"The {self._name} tier holds text. Give the key and the text as str.")
        size = 1 if self._size is None else max(1, self._size(text))
        with self._lock:
            if size > self._capacity:
                return self._hand_on(key, text)
            for _ in range(len(self._entries) + _MAX_REFILLS):
                if self._used - self._entries.get(key, ("", 0))[1] + size <= self._capacity:
                    self._take(key)
                    return self._put(key, text, size)
                self.evict(next(other for other in self._entries if other != key))
            raise UsageError(
                f"on_evict fills the {self._name} tier as fast as it empties. Write to another."
            )

    def evict(self, key: str) -> str | None:
        """Remove an entry and hand it to `on_evict`. Returns its text, or `None`."""
        with self._lock:
            if key not in self._entries:
                return None
            text = self._entries[key][0]
            self._hand_on(key, text)
            return text

    def _hand_on(self, key: str, text: str) -> None:
        # Taken out first, or a callback that writes here would evict the same entry again.
        entry = self._take(key)
        try:
            if self._on_evict is not None:
                self._on_evict(key, text)
        except BaseException:
            if entry is not None and key not in self._entries:
                self._put(key, *entry)
                self._entries.move_to_end(key, last=False)
            raise

    def _put(self, key: str, text: str, size: int) -> None:
        self._entries[key] = (text, size)
        self._used += size
        self._chars += len(key) + len(text)

    def _clear(self) -> None:
        with self._lock:
            self._entries.clear()
            self._used = self._chars = 0

    def _take(self, key: str) -> tuple[str, int] | None:
        with self._lock:
            if (entry := self._entries.pop(key, None)) is not None:
                self._used -= entry[1]
                self._chars -= len(key) + len(entry[0])
            return entry
