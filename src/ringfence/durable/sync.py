"""The calls of `DurableRuns` for sync code. They have no logic of their own."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Callable, Coroutine, Iterator
from typing import Any, Self

from ringfence._runtime.host import LoopHost
from ringfence._runtime.loops import run_blocking
from ringfence._runtime.substitute import empty_context
from ringfence.agent.events import SomeEvent
from ringfence.durable.status import DurableRun


class SyncRuns:
    """Inside `with`, this process does the work too, on a thread of its own."""

    def __init__(self, runs: Any) -> None:
        self._runs = runs
        self.start: Callable[..., DurableRun] = _blocking(runs.start)
        self.get: Callable[..., DurableRun] = _blocking(runs.get)
        self.list: Callable[..., list[DurableRun]] = _blocking(runs.list)
        self.wait: Callable[..., DurableRun] = _blocking(runs.wait)
        self.decide: Callable[..., DurableRun] = _blocking(runs.decide)
        self.cancel: Callable[..., DurableRun] = _blocking(runs.cancel)
        self.resume: Callable[..., DurableRun] = _blocking(runs.resume)

    def events(self, *args: Any, **kwargs: Any) -> Iterator[SomeEvent[Any]]:
        """The run's events, for a plain `for`."""
        return _each(self._runs.events(*args, **kwargs))

    def __enter__(self) -> Self:
        host = LoopHost("ringfence-durable")
        try:
            empty_context().run(host.submit, self._runs.__aenter__).result()
        except BaseException:
            host.close()
            raise
        self._host = host
        return self

    def __exit__(self, *exc_info: object) -> None:
        try:
            self._host.submit(self._runs.aclose).result()
        finally:
            self._host.close()


def _blocking(call: Callable[..., Coroutine[Any, Any, Any]]) -> Callable[..., Any]:
    return lambda *args, **kwargs: run_blocking(call(*args, **kwargs))


def _each(events: AsyncGenerator[SomeEvent[Any], None]) -> Iterator[SomeEvent[Any]]:
    # One loop for the whole reading, whichever thread asks for the next event.
    host = LoopHost("ringfence-events")

    async def following() -> SomeEvent[Any] | None:
        return await anext(events, None)

    try:
        while event := host.submit(following).result():
            yield event
    finally:
        host.close()
