"""A clock for tests of short timeouts and leases, which a busy machine would otherwise fail."""

import asyncio
import sys
import threading
import time
from contextlib import suppress
from contextvars import Context
from time import monotonic

import pytest

TICK, LONGEST_GAP = 0.01, 0.03
steady = pytest.mark.usefixtures("steady_clock")


class SteadyClock:
    """It runs as time does, but stands still while the process or the test's loop is stalled."""

    def __init__(self):
        self._thread, self._loop = threading.get_ident(), None
        self._lock = threading.RLock()
        self._shown = self._ticked = monotonic()
        self.stop = threading.Event()

    def now(self):
        if self.stop.is_set():  # A module that was first imported meanwhile has kept this method.
            return monotonic()
        if threading.get_ident() == self._thread:
            self._loop = asyncio._get_running_loop() or self._loop
        with self._lock:
            return self._shown + min(monotonic() - self._ticked, LONGEST_GAP)

    def _tick(self):
        with self._lock:
            self._shown, self._ticked = self.now(), monotonic()

    def run(self):
        while not self.stop.wait(TICK):
            if (loop := self._loop) and loop.is_running():
                with suppress(RuntimeError):  # It has just closed.
                    loop.call_soon_threadsafe(self._tick, context=Context())
            else:
                self._tick()


@pytest.fixture
def steady_clock(monkeypatch):
    """Stands in for `time.monotonic`, and so for event loops' clocks. A forked child's stops."""
    clock = SteadyClock()
    monkeypatch.setattr(time, "monotonic", clock.now)
    for name, module in list(sys.modules.items()):
        if name.startswith("ringfence.") and "monotonic" in vars(module):
            monkeypatch.setattr(module, "monotonic", clock.now)
    (ticker := threading.Thread(target=clock.run)).start()
    yield
    clock.stop.set()
    ticker.join()
