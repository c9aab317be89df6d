"""What a context holds. Variables and snapshots work on this; users see `RequestContext`."""

from __future__ import annotations

import time
from _thread import RLock  # threading.RLock is a function around this, at thrice the cost.
from contextvars import Token
from typing import Any, Self

from ringfence.context.amounts import Budget
from ringfence.context.budget import Meter
from ringfence.context.cache import PromptCache
from ringfence.context.lifetime import Lifetime


class ContextState(Lifetime):
    """The fields of a request, or of a child of `parent`. They are set up here alone."""

    __slots__ = (
        *("_began", "_cache", "_claim", "_id", "_made", "_meter", "_overridden", "_owner"),
        *("_quota", "_root", "_shared", "_token", "_values", "_write_lock", "__weakref__"),
    )

    def __init__(self, parent: Self | None, budget: Budget | None) -> None:
        if parent is None:
            Lifetime.__init__(self, RLock())
            self._root: Self | None = None
            self._owner: str | None = None
            self._quota: Any = None
            self._began: float = time.time()
            self._values: dict[Any, Any] = {}
            self._shared: dict[Any, Any] = {}
            # Users' functions run under this lock, so limits and closing never wait for it.
            self._write_lock: RLock = RLock()
            self._meter: Meter = Meter(None, budget)
        else:
            Lifetime.__init__(self, parent._lock)
            self._root = parent._root or parent
            self._owner = parent._owner
            self._quota = parent._quota
            self._began = parent._began
            self._values = parent._seen()
            self._shared = parent._shared
            self._write_lock = parent._write_lock
            self._meter = Meter(parent._meter, budget)
        self._overridden: tuple[Any, ...] = ()  # Each RequestVar that was ever overridden in it.
        self._token: Token[Any] | None = None
        self._claim: dict[str, object] | None = None
        # Made on first use: most requests never ask for all three.
        self._id: str | None = None
        self._cache: PromptCache | None = None
        self._made: dict[Any, Any] | None = None

    def _seen(self) -> dict[Any, Any]:
        """The values that were set, as this task sees them. The dict must not be changed."""
        values = self._values
        for var in self._overridden:
            if not var._shared and (override := var._overriding(self)):
                values = {**values, var._key: override.value}
        return values
