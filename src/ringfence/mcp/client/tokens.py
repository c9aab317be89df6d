"""`TokenStore`: the SDK's OAuth records, kept among each owner's own."""

from __future__ import annotations

import time
from contextlib import suppress

from mcp.client.oauth import StoreKey

from ringfence.context import current_context
from ringfence.errors import ConflictError, StoreError, UsageError
from ringfence.mcp.client.transport import sender
from ringfence.store import Record, Store, Write
from ringfence.store.inner import CREDENTIALS as KIND

FORMAT = 1
MAX_PENDING = 100


class TokenStore:
    """Keeps an `OAuthApp`'s tokens in a ringfence store, unencrypted, each under its owner.

    Nothing is cached, so `store.erase(owner)` signs the owner out on every worker.

    Args:
        store: From `open_store`. Workers that share it share the tokens, and refresh each once.
    """

    def __init__(self, store: Store) -> None:
        if not isinstance(store, Store):
            raise UsageError("TokenStore takes a store. Write TokenStore(open_store(url)).")
        self._store = store

    async def get(self, key: StoreKey, /) -> str | None:
        """The value, unless it has expired."""
        return _value(await self._store.call(self._store.get, _owner(key), KIND, str(key)))

    async def compare_and_set(
        self, key: StoreKey, expected: str | None, value: str | None, ttl: int | None, /
    ) -> bool:
        """Store the value, or delete it if `None`, only if the present one is `expected`."""
        store, owner = self._store, _owner(key)
        expires = None if ttl is None else time.time() + ttl
        data = None if value is None else {"format": FORMAT, "value": value, "expires": expires}

        def swap() -> bool:
            found = store.get(owner, KIND, str(key))
            if _value(found) != expected:
                return False
            if found is None and key.context is None:
                self._prune(owner, key.kind)
            with suppress(ConflictError):
                store.write(owner, Write(KIND, str(key), data, found.version if found else 0))
                return True
            return False

        return await store.call(swap)

    def _prune(self, owner: str, kind: str) -> None:
        """Sign-ins that are never finished would pile up."""
        pending = self._store.list(owner, KIND, prefix=f"{kind}/", limit=2 * MAX_PENDING)
        pending.sort(key=lambda record: record.data["expires"] or 0, reverse=True)
        stale = [r for n, r in enumerate(pending, 1) if n >= MAX_PENDING or _value(r) is None]
        if stale:
            self._store.write(owner, *(Write(KIND, record.id, None) for record in stale))


def _owner(key: StoreKey) -> str:
    # A sign-in under way is known by its `state` alone, so it is looked for among the caller's.
    if key.context is not None:
        return key.context.user_id
    caller = sender.get()
    return (caller and caller.owner) or current_context().owner or ""


def _value(record: Record | None) -> str | None:
    if record is None:
        return None
    if record.data.get("format") != FORMAT:
        raise StoreError("A newer release of ringfence stored this token. Upgrade this worker.")
    expires = record.data["expires"]
    return str(record.data["value"]) if expires is None or time.time() < expires else None
