"""A lock at which owners take turns."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from threading import Event, Lock

from ringfence._runtime.fair import FairQueue
from ringfence.store.waits import STEP_SECONDS


class Turns:
    """It passes straight to the next in line. A plain lock goes to whoever is awake."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._waiting = FairQueue[Event]()
        self._taken = False

    def take(self, owner: Hashable, check: Callable[[], None]) -> Turns:
        """Wait for a turn, which lasts for the `with`. `check` ends the wait by raising."""
        with self._lock:
            if not self._taken:
                self._taken = True
                return self
            self._waiting.push(owner, turn := Event())
        try:
            while not turn.wait(STEP_SECONDS):
                check()
        except BaseException:
            with self._lock:
                withdrawn = self._waiting.remove(owner, turn)
            if not withdrawn:
                self.__exit__()
            raise
        return self

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exc_info: object) -> None:
        with self._lock:
            if turn := self._waiting.pop():
                turn[1].set()
            else:
                self._taken = False
