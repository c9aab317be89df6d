"""What A2A's methods need of the place where tasks are kept."""

from __future__ import annotations

from collections.abc import AsyncGenerator
from typing import Any, Protocol

from a2a.types import Message, Task
from a2a.utils.errors import TaskNotFoundError
from starlette.exceptions import HTTPException

from ringfence.agent import Event
from ringfence.context import RequestContext
from ringfence.errors import RingfenceError


class Found(Protocol):
    """One task, as one call has it."""

    async def now(self) -> Task: ...

    async def settled(self) -> Task:
        """Wait until it has ended, or needs input."""

    def events(self) -> AsyncGenerator[Event[Any]]:
        """Its events, until it ends or next comes to need input. Some may be left out."""

    async def cancel(self) -> None: ...

    async def take(self, message: Message) -> None:
        """Take a further message, unless it has ended."""


class Keeper(Protocol):
    async def start(self, ctx: RequestContext, message: Message) -> Found:
        """Begin a task, and put its id in the message."""

    async def find(self, ctx: RequestContext, id: str) -> Found:
        """One of this owner's tasks, or `TaskNotFoundError`."""

    async def outlines(self, ctx: RequestContext) -> list[Task]:
        """This owner's tasks. Each has at least its ids, its state and its timestamp."""


class Refusal(HTTPException):
    """Takes one of our errors past the SDK, which makes anything else an internal error."""

    def __init__(self, error: RingfenceError) -> None:
        super().__init__(503)
        self.error = error


def no_task() -> Exception:
    return TaskNotFoundError("There is no such task. It may have expired.")
