"""A bounded pool of connections, made on demand."""

from __future__ import annotations

import threading
from queue import Empty, LifoQueue
from time import monotonic
from typing import Any

from ringfence.store.waits import STEP_SECONDS, WAIT_SECONDS, check_wait


class Connections:
    """It hands out a connection, or `None`, which is the right to make one."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._pausing = threading.Lock()
        self._idle: LifoQueue[Any] = LifoQueue()
        for _ in range(size):
            self._idle.put(None)

    def take(self) -> Any:
        since = monotonic()
        while True:
            try:
                return self._idle.get(timeout=STEP_SECONDS)
            except Empty:
                pass
            problem = "Every connection was busy for {}. Check the database's load and its locks."
            check_wait(since, 2 * WAIT_SECONDS, problem)

    def has_spare(self) -> bool:
        return not self._idle.empty()

    def give(self, connection: Any) -> None:
        self._idle.put(connection)

    def pause(self) -> None:
        """Wait for the statements under way, and close every connection."""
        self._pausing.acquire()
        for _ in range(self._size):
            if connection := self._idle.get():
                connection.close()

    def resume(self) -> None:
        for _ in range(self._size):
            self._idle.put(None)
        self._pausing.release()
