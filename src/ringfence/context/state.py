"""What a context holds. Variables and snapshots work on this; users see `RequestContext`."""

from __future__ import annotations

import time
from collections.abc import Mapping
from contextvars import Token
from threading import RLock
from types import MappingProxyType
from typing import Any, Self

from ringfence.context.amounts import Budget
from ringfence.context.budget import Meter
from ringfence.context.cache import PromptCache
from ringfence.context.lifetime import Lifetime

_NONE: Mapping[Any, Any] = MappingProxyType({})


class ContextState(Lifetime):
    """The fields of a request, or of a child of `parent`. They are set up here alone.

    Once a context is in use, its mappings are replaced and never changed in place. So a child can
    hold its parent's, and a read needs no lock.

    Attributes:
        _values: What was set, by each variable's key.
        _made: What factories made. A child makes its own.
        _shared: In the root, both of those for the variables that are `shared`.
    """

    __slots__ = (
        *("_began", "_cache", "_claim", "_id", "_made", "_meter", "_overridden", "_owner"),
        *("_quota", "_root", "_shared", "_token", "_values", "_writers", "__weakref__"),
    )

    def __init__(self, parent: Self | None, budget: Budget | None) -> None:
        if parent is None:
            self._meter: Meter = Meter(None, budget)
            Lifetime.__init__(self, self._meter.lock)
            self._root: Self | None = None
            self._owner: str | None = None
            self._quota: Any = None
            self._began: float = time.time()
            self._values: dict[Any, Any] = {}
        else:
            self._meter = Meter(parent._meter, budget)
            Lifetime.__init__(self, parent._lock)
            self._root = parent._root or parent
            self._owner = parent._owner
            self._quota = parent._quota
            self._began = parent._began
            self._values = parent._seen()
        self._made = self._shared = _NONE
        self._overridden: tuple[Any, ...] = ()  # Each RequestVar that was ever overridden in it.
        self._token: Token[Any] | None = None
        # Made on first use: most requests never ask for them.
        self._claim: dict[str, object] | None = None
        self._id: str | None = None
        self._cache: PromptCache | None = None
        self._writers: RLock | None = None

    @property
    def _write_lock(self) -> RLock:
        """The request's lock for its variables.

        Users' functions run under it, so it is not the one that limits and closing wait for.
        """
        root = self._root or self
        if root._writers is None:
            with self._lock:
                root._writers = root._writers or RLock()
        return root._writers

    def _seen(self) -> dict[Any, Any]:
        """The values that were set, as this task sees them. The dict must not be changed."""
        values = self._values
        for var in self._overridden:
            if not var._shared and (override := var._overriding(self)):
                values = {**values, var._key: override.value}
        return values
