"""Tasks in this process. Each is a run in a registry, which bounds it and checks its owner."""

from __future__ import annotations

from collections.abc import AsyncGenerator
from contextlib import suppress
from dataclasses import dataclass
from threading import Lock
from typing import Any
from weakref import WeakKeyDictionary

from a2a.types import Message, Task, TaskState
from a2a.utils.errors import TaskNotFoundError, UnsupportedOperationError
from cachetools import LRUCache

from ringfence.a2a import convert
from ringfence.a2a.tasks.keeper import Refusal, no_task
from ringfence.agent import Agent, Conversation, Event, RunHandle, RunRegistry
from ringfence.agent.registry.handle import times
from ringfence.context import RequestContext
from ringfence.errors import ConflictError, LimitError, NotFoundError
from ringfence.store import Store


@dataclass(frozen=True, slots=True)
class HeldTask:
    runs: RunRegistry
    ctx: RequestContext
    run: RunHandle[Any]
    message: Message

    async def now(self) -> Task:
        if self.run.done:
            return await self.settled()
        return self._task(TaskState.TASK_STATE_WORKING, times(self.run)[0])

    async def settled(self) -> Task:
        try:
            result = await self.run.result()
        except ConflictError:
            task = self._task(TaskState.TASK_STATE_REJECTED, times(self.run)[1])
            convert.say(task, convert.BUSY)
        except Exception:  # The registry has logged it. Its text may hold a secret.
            task = self._task(TaskState.TASK_STATE_FAILED, times(self.run)[1])
            convert.say(task, "The agent failed. The server's log has the cause.")
        else:
            task = self._task(convert.end_state(result.stop_reason), times(self.run)[1])
            convert.add_result(task, result)
        return task

    async def events(self) -> AsyncGenerator[Event[Any]]:
        # A reader who has missed some events still gets the whole answer, at the end.
        with suppress(LimitError, NotFoundError):
            async for event in self.runs.events(self.ctx, self.run.id):
                if event.type != "done":
                    yield event

    async def cancel(self) -> None:
        self.runs.cancel(self.ctx, self.run.id)

    async def take(self, message: Message) -> None:
        raise UnsupportedOperationError(
            "A task takes one message. To go on, send its contextId with no taskId."
        )

    def _task(self, state: TaskState, since: float) -> Task:
        task = convert.task_of(self.run.id, self.message.context_id, state, since)
        task.history.append(self.message)
        return task


class HeldKeeper:
    def __init__(
        self, agent: Agent[Any], runs: RunRegistry, store: Store | None, max_conversations: int
    ) -> None:
        self._agent, self._runs = agent, runs
        self._store = store  # ringfence: ignore[shared-instance] it caches only its own journals
        self._lock = Lock()
        # Weak, so that a task goes when the registry lets go of its run.
        self._openings: WeakKeyDictionary[RunHandle[Any], tuple[str, Message]] = WeakKeyDictionary()
        self._conversations: LRUCache[tuple[str, str], Conversation] = LRUCache(max_conversations)

    async def start(self, ctx: RequestContext, message: Message) -> HeldTask:
        prompt, key = convert.prompt_of(message), (ctx.require_owner(), message.context_id)
        with self._lock:
            chat = self._conversations.get(key) or Conversation(
                self._store, convert.PREFIX + key[1]
            )
            try:
                run = self._runs.start(self._agent, prompt, ctx=ctx, conversation=chat)
            except LimitError as error:
                raise Refusal(LimitError("Too many tasks are working. Try again later.")) from error
            # Only now, so that a refused message pushes out nobody's conversation. A stored one
            # is not kept here, where it would outlast an erase.
            if self._store is None:
                self._conversations[key] = chat
            message.task_id = run.id
            self._openings[run] = key[0], message
        return HeldTask(self._runs, ctx, run, message)

    async def find(self, ctx: RequestContext, id: str) -> HeldTask:
        try:
            run = self._runs.get(ctx, id)
        except NotFoundError:
            raise no_task() from None
        with self._lock:
            return HeldTask(self._runs, ctx, run, self._openings[run][1])

    async def outlines(self, ctx: RequestContext) -> list[Task]:
        with self._lock:
            ids = [run.id for run, (owner, _) in self._openings.items() if owner == ctx.owner]
        tasks = []
        for id in ids:
            with suppress(TaskNotFoundError):
                tasks.append(await (await self.find(ctx, id)).now())
        return tasks
