"""Tasks in this process. Each is a run in a registry, which bounds it and checks its owner."""

from __future__ import annotations

from collections.abc import AsyncGenerator
from contextlib import suppress
from dataclasses import dataclass
from threading import Lock
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakValueDictionary

from a2a.types import Message, Task, TaskState
from a2a.utils.errors import UnsupportedOperationError
from cachetools import LRUCache

from ringfence.a2a import convert
from ringfence.a2a.tasks.keeper import Refusal, no_task
from ringfence.agent import Agent, Conversation, Event, RunHandle, RunRegistry
from ringfence.agent.registry.handle import times
from ringfence.context import RequestContext
from ringfence.errors import ConflictError, LimitError, NotFoundError, StoreError
from ringfence.store import Store


class Opening(NamedTuple):
    owner: str
    message: Message
    conversation: Conversation | None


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
        self._store = store
        self._lock = Lock()
        # Weak, so that a task goes when the registry lets go of its run.
        self._openings = WeakKeyDictionary[RunHandle[Any], Opening]()
        # A conversation also lasts as long as its tasks, which no other owner's flood pushes out.
        self._conversations = WeakValueDictionary[tuple[str, str], Conversation]()
        self._latest = LRUCache[tuple[str, str], Conversation](max_conversations)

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
            if kept := chat if self._store is None else None:
                self._conversations[key] = self._latest[key] = kept
            message.task_id = run.id
            self._openings[run] = Opening(key[0], message, kept)
        return HeldTask(self._runs, ctx, run, message)

    async def find(self, ctx: RequestContext, id: str) -> HeldTask:
        if not (found := await self._still_held(ctx, [id])):
            raise no_task()
        return found[0]

    async def outlines(self, ctx: RequestContext) -> list[Task]:
        with self._lock:
            ids = [run.id for run, opening in self._openings.items() if opening.owner == ctx.owner]
        return [await task.now() for task in await self._still_held(ctx, ids)]

    async def _still_held(self, ctx: RequestContext, ids: list[str]) -> list[HeldTask]:
        def look(ctx: RequestContext) -> list[HeldTask]:
            found = []
            for id in ids:
                with suppress(NotFoundError):
                    run = self._runs.get(ctx, id)
                    with self._lock:
                        found.append(HeldTask(self._runs, ctx, run, self._openings[run].message))
            return found

        if self._store is not None:
            # The registry asks the store about an erase, which must not hold up the event loop.
            with suppress(StoreError):  # It has closed.
                return await self._store.call(look, ctx)
        return look(ctx)
