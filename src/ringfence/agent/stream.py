"""A run as a series of events, which goes no faster than its reader."""

from __future__ import annotations

import asyncio
import weakref
from contextvars import copy_context
from typing import Any, Generic, Self

from ringfence._messages import Kind, Message
from ringfence._runtime.loops import call_in
from ringfence.agent.events import EventType, Narrator, SomeEvent
from ringfence.agent.loop import Loop
from ringfence.agent.results import T_co
from ringfence.errors import UsageError

# Pieces of text that may wait unread. Handing each over alone costs two trips through the loop.
MAX_UNREAD = 16


class Channel(Narrator):
    """Hands events from a run to its reader."""

    __slots__ = ("_asked", "_ready")

    def __init__(self) -> None:
        super().__init__()
        self._ready = asyncio.Event()
        self._asked = asyncio.Event()

    def send(self, kind: EventType, *fields: Any) -> None:
        super().send(kind, *fields)
        self._asked.clear()
        self._ready.set()

    async def emit(self, kind: Kind, text: str) -> None:
        if text:
            self.show(kind, text)
            if len(self.events) >= MAX_UNREAD:
                await self.drained()

    def ask_again(self) -> None:
        self.take_shown()

    async def drained(self) -> None:
        """Wait until the reader has taken every event, and has come back for more."""
        await self._asked.wait()

    def wake(self, _: object) -> None:
        self._ready.set()

    async def receive(self, sender: asyncio.Task[None]) -> SomeEvent[Any] | None:
        """The next event, or `None` once the sender has ended."""
        while not self.events:
            if sender.done():
                return None
            self._asked.set()
            self._ready.clear()
            await self._ready.wait()
        return self.events.popleft()


class Stream(Generic[T_co]):
    """The events of one run, ending with `done`.

    The run starts at the first read, and waits for its reader. Closing the stream, leaving its
    `async with`, cancelling a read, or dropping the stream stops the run.
    """

    def __init__(self, run: Loop, prompt: Message) -> None:
        self._channel = run.audience = Channel()
        self._start: tuple[Loop, Message] | None = (run, prompt)
        self._context = copy_context()
        self._task: asyncio.Task[None] | None = None
        self._reading = False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> SomeEvent[T_co]:
        if self._reading:
            raise UsageError("A stream has one reader at a time. For more, use a RunRegistry.")
        if self._start is not None:
            # In a task of its own, the run never touches the reader's context.
            work = _produce(*self._start, self._channel)
            self._task, self._start = asyncio.create_task(work, context=self._context), None
            self._task.add_done_callback(self._channel.wake)
            dropped = weakref.finalize(self, _abandon, self._task)
            dropped.atexit = False
            # A failed task's traceback holds this stream, which the finalizer would keep for good.
            self._task.add_done_callback(lambda _: dropped.detach())
        task = self._task
        if task is None:
            raise StopAsyncIteration
        self._reading = True
        try:
            event = await self._channel.receive(task)
        except asyncio.CancelledError:
            await self.aclose()
            raise
        finally:
            self._reading = False
        if event is None:
            closed, self._task = self._task is None, None
            if not closed:
                task.result()
            raise StopAsyncIteration
        return event

    async def aclose(self) -> None:
        """Stop the run, and wait until it has ended."""
        task, self._task, self._start = self._task, None, None
        if task is not None:
            if task.cancel():
                await asyncio.wait([task])
            if not task.cancelled():
                task.result()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()


async def _produce(run: Loop, prompt: Message, channel: Channel) -> None:
    result = await run.play(prompt)
    channel.send("done", result.text, None, False, result)


def _abandon(task: asyncio.Task[None]) -> None:
    if not task.done():  # Most are, and waking the event loop costs system calls.
        call_in(task.get_loop(), task.cancel)
