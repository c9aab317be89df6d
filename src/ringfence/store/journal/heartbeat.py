"""The one thread that keeps a store's leases alive."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable
from contextvars import Context
from math import inf
from time import monotonic

from ringfence.store.heads import Key, Lease
from ringfence.store.journal.backend import Backend
from ringfence.store.waits import impatient

log = logging.getLogger("ringfence")
TICK_SECONDS = 0.25


class Heartbeat:
    """It renews each lease three times in its length. Its thread ends when none is held."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._wake = threading.Condition(threading.Lock())
        self._held: dict[Key, Lease] = {}
        self._running = self.closing = False
        self._next = inf  # when the thread wakes

    def note(self, key: Key, token: int, lease: Lease | None, sent: float) -> None:
        """A commit that was sent at `sent` has left the key with this token."""
        with self._wake:
            present = self._held.get(key)
            if present and present.token != token:
                del self._held[key]
            if lease and lease.token == token:
                self._hold(lease, sent, taken=present is not lease)
        if present and present.token != token:
            self._lose(present)

    def _hold(self, lease: Lease, sent: float, *, taken: bool) -> None:
        if lease.dropped or lease.lost:
            return
        lease.until = sent + lease.seconds
        if taken:
            lease.renew_at = sent + lease.seconds / 3
            if not self._running:
                thread = threading.Thread(target=self._run, name="ringfence-leases", daemon=True)
                Context().run(thread.start)
                self._running = True
            elif lease.renew_at < self._next:
                self._wake.notify()
            self._held[lease.key] = lease

    def look_at(self, owner: str) -> None:
        """Find out at once which of this owner's leases are gone."""
        with self._wake:
            leases = [lease for key, lease in self._held.items() if key.owner == owner]
        self._beat(leases, extend=False)

    def _run(self) -> None:
        while self._turn():
            pass

    def _turn(self) -> bool:
        with self._wake:
            now = monotonic()
            # After a renewal that failed, a short pause.
            ripe = (max(x.renew_at, now + x.seconds / 20) for x in self._held.values())
            self._next = min([*ripe, now + TICK_SECONDS])
            self._wake.wait(self._next - now)
            self._held = {key: lease for key, lease in self._held.items() if not lease.dropped}
            if not (leases := [*self._held.values()]):
                self._running = False
                return False
        now, alive = monotonic(), [lease for lease in leases if not lease.lost]
        # A wait for the database ends in time to tell the first holder whose lease lapses.
        patience = impatient.set(lambda _: self.closing or any(lease.lost for lease in alive))
        if any(lease.renew_at <= now for lease in alive):
            # Those that are half way there go along, so that leases fall into step.
            self._beat([x for x in alive if x.renew_at - x.seconds / 6 <= now], extend=True)
        self._beat([lease for lease in alive if lease.watched], extend=False)
        impatient.reset(patience)
        for lease in alive:
            _tell(None if lease.dropped else lease.on_tick)
        self._give_up([lease for lease in leases if lease.lost])
        return True

    def _beat(self, leases: list[Lease], *, extend: bool) -> None:
        if not leases:
            return
        sent = monotonic()
        try:
            left = self._backend.renew(leases, extend=extend)
        except Exception as error:
            log.debug("Could not renew %d leases: %s", len(leases), error)
            return
        self._give_up([lease for lease in leases if lease.token not in left])
        for lease in leases if extend else ():
            with self._wake:
                if lease.dropped or lease.lost or lease.token not in left:
                    continue
                lease.until = max(lease.until, sent + left[lease.token])
                lease.renew_at = lease.until - lease.seconds * 2 / 3
            _tell(lease.on_renewed)

    def _give_up(self, leases: list[Lease]) -> None:
        for lease in leases:
            with self._wake:
                # A release that is on its way removes the token too, and is no loss.
                if self._held.get(lease.key) is not lease or (lease.leaving and not lease.lost):
                    continue
                del self._held[lease.key]
            if lease.lost and not (lease.dropped or self.closing):
                log.warning("Could not renew the lease of the %s %r in time", *lease.key[1:])
            self._lose(lease)

    def _lose(self, lease: Lease) -> None:
        with self._wake:  # Or a renewal that has just come back could revive it.
            if lease.dropped:
                return
            lease.until, lease.dropped = -inf, True
        _tell(lease.on_lost)


def _tell(callback: Callable[[], object] | None) -> None:
    try:
        if callback:
            Context().run(callback)  # not in the request of whoever found out
    except Exception:
        log.exception("A lease's callback failed")
