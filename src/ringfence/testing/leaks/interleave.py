"""Making requests overtake each other: tasks by a seed, threads by short pauses."""

from __future__ import annotations

import asyncio
import selectors
import sys
import time
from collections.abc import Awaitable, Callable, Generator
from random import Random
from types import coroutine
from typing import Any, TypeVar, cast

T = TypeVar("T")
_TICK = 2.0**-17  # Sums of it are exact, so rounding cannot reorder two timers.
_WATCHED_CALLS = 20_000


async def shuffled(work: Awaitable[T], random: Random) -> T:
    """Await `work`, and hold it back for a few turns of the loop before each of its steps."""
    return cast("T", await _steps(work, random))


@coroutine
def _steps(work: Awaitable[T], random: Random) -> Generator[Any, Any, T]:
    steps = work.__await__()
    resume: Callable[[Any], Any] = steps.send
    value: Any = None
    while True:
        try:
            # A cancellation goes in at once: a second one could otherwise replace it.
            for _ in range(0 if isinstance(value, BaseException) else random.randrange(4)):
                yield
        except BaseException as error:
            resume, value = steps.throw, error
        try:
            signal = resume(value)
        except StopIteration as stop:
            return cast("T", stop.value)
        try:
            resume, value = steps.send, (yield signal)
        except BaseException as error:
            resume, value = steps.throw, error


class _Clock(selectors.DefaultSelector):
    """Time that passes by the loop's own waits alone, so that load cannot reorder two timers."""

    now = 0.0

    def select(self, timeout: float | None = None) -> Any:
        began = time.monotonic()
        events = super().select(timeout)
        if timeout == 0:
            self.now += _TICK  # Or a task that spins on sleep(0) would stop every timer.
        else:
            self.now += _ticks(time.monotonic() - began if events or timeout is None else timeout)
        return events


class ReplayLoop(asyncio.SelectorEventLoop):
    """An event loop on which the seed decides the order of all tasks and timers."""

    def __init__(self, seed: int) -> None:
        self._clock = _Clock()
        self._random = Random(seed)  # noqa: S311
        self._clock.now = _ticks(time.monotonic())
        super().__init__(self._clock)

    def time(self) -> float:
        return self._clock.now

    def call_at(self, when: float, *args: Any, **options: Any) -> asyncio.TimerHandle:  # type: ignore[override]
        return super().call_at(_ticks(when), *args, **options)

    def create_task(self, coro: Any, **options: Any) -> asyncio.Task[Any]:
        task = super().create_task(shuffled(coro, self._random), **options)
        task.add_done_callback(lambda _: coro.close())  # It may be cancelled before its first step.
        return task


def _ticks(seconds: float) -> float:
    return round(seconds / _TICK, 0) * _TICK


def stumble(random: Random) -> None:
    """Make this thread pause between calls, or short work would end before another began."""
    calls = 0

    def pause(*_: object) -> None:  # pragma: no cover (a profile hook cannot be traced)
        nonlocal calls
        calls += 1
        if calls > _WATCHED_CALLS:
            sys.setprofile(None)
        elif random.random() < 50 / (100 + calls):  # Ever more seldom, so long work stays quick.
            time.sleep(1e-5)

    sys.setprofile(pause)
