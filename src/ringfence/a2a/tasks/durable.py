"""Tasks in a store. Each is a durable run, and one more for each follow-up, in one conversation.

A run's notes hold the task's messages. The task has the first run's id.
"""

from __future__ import annotations

from collections.abc import AsyncGenerator, Sequence
from contextlib import suppress
from os import urandom
from typing import Any

from a2a.types import Message, Role, Task, TaskState
from a2a.utils.errors import UnsupportedOperationError
from google.protobuf.json_format import MessageToDict, ParseDict

from ringfence.a2a import convert
from ringfence.a2a.tasks import approval
from ringfence.a2a.tasks.keeper import Refusal, no_task
from ringfence.agent import Event
from ringfence.context import RequestContext
from ringfence.durable.inner import Label, Served, Story, label
from ringfence.errors import ConflictError, LimitError, NotFoundError, StoreError

FORMAT = 1
MAX_MESSAGES = 100
MAX_LISTED = 10_000


class DurableKeeper:
    def __init__(self, served: Served) -> None:
        self._served = served

    async def start(self, ctx: RequestContext, message: Message) -> DurableTask:
        prompt, chat = convert.prompt_of(message), convert.PREFIX + message.context_id
        message.task_id = id = urandom(16).hex()
        try:
            await self._served.start(ctx, id, prompt, chat, _note(message))
        except ConflictError:  # Not queued: the task ahead may wait days for this very client.
            await self._served.reject(ctx, id, chat, _note(message))
        except LimitError as error:
            raise Refusal(error) from error
        return await self.find(ctx, id)

    async def find(self, ctx: RequestContext, id: str) -> DurableTask:
        if "." in id:
            raise no_task()
        await (task := DurableTask(self._served, ctx, id)).read()
        return task

    async def outlines(self, ctx: RequestContext) -> list[Task]:
        parts: dict[str, list[Label]] = {}
        for each in reversed(await self._served.labels(ctx, MAX_LISTED)):
            parts.setdefault(each.id.partition(".")[0], []).append(each)
        return [_outline(labels) for id, labels in parts.items() if labels[0].id == id]


class DurableTask:
    def __init__(self, served: Served, ctx: RequestContext, id: str) -> None:
        self._served, self._ctx, self._id = served, ctx, id
        self._stories: list[Story] = []

    async def read(self, *, afresh: bool = False) -> None:
        """A follow-up is stored only while the run before it goes on, so none is ever missed."""
        stories = self._stories = [] if afresh else self._stories
        try:
            for story in stories:
                if story.closed is None:
                    await self._served.catch_up(story)
        except NotFoundError:
            raise no_task() from None
        with suppress(NotFoundError):
            while True:
                stories.append(await self._served.find(self._ctx, self._next_id()))
        if not stories:
            raise no_task()

    async def now(self) -> Task:
        task, story = _outline([*map(label, self._stories)]), self._current()
        task.history.extend(self._history())
        if story.status == "waiting":
            approval.ask(task, story.pending())
        elif task.status.state == TaskState.TASK_STATE_REJECTED:
            convert.say(task, convert.BUSY)
        elif story.closed is not None:
            results = [*map(self._served.result, self._stories)]
            convert.add_result(task, results[-1])
            if task.artifacts:
                task.artifacts.extend(convert.files_of(results))
        return task

    async def settled(self) -> Task:
        while (story := self._current()).status not in ("ended", "waiting"):
            try:
                await self._served.runs.wait(self._ctx, story.key.id)
            except NotFoundError:
                raise no_task() from None
            await self.read()
        return await self.now()

    async def events(self) -> AsyncGenerator[Event[Any]]:
        # One who joins at a wait stays for what follows it.
        joined_at = self._current().pending() if self._current().status == "waiting" else None
        for story in self._stories:  # It grows as follow-ups come.
            yield Event(0, "reset")
            with self._served.watch(story) as watch:
                while True:
                    lively = bool(story.narrator.events)
                    while story.narrator.events:
                        yield story.narrator.events.popleft()
                    if story.closed is not None:
                        break
                    if story.status == "waiting" and story.pending() != joined_at:
                        return
                    waited = story.status == "waiting"
                    await watch.next(lively)
                    await self.read()
                    if waited and story.status != "waiting":
                        yield Event(0, "reset")  # So that the reader hears of it at once.

    async def cancel(self) -> None:
        while self._current().closed is None:
            # The last first, or each would start as the one before it ends.
            for story in reversed(self._stories):
                await self._served.runs.cancel(self._ctx, story.key.id)
            await self.read()

    async def take(self, message: Message) -> None:
        prompt, first = convert.prompt_of(message), self._current()
        asked = {call.id for call in first.pending() if first.status == "waiting"}
        while self._stories[-1].closed is None:
            task, story = await self.now(), self._current()
            if message in task.history:
                return None  # It was sent again. A second "yes" must not approve the next call.
            waiting = story.status == "waiting"
            given = approval.decisions(message, story.pending()) if waiting else []
            # One that another answer overtook must not decide the next call, nor become a prompt.
            answered = not waiting and any(said.role == Role.ROLE_AGENT for said in task.history)
            if any(d.key not in asked for d in given) or (answered and approval.is_answer(message)):
                raise UnsupportedOperationError(
                    "That question has been answered already. Read the task with GetTask."
                )
            if len(task.history) >= MAX_MESSAGES and not given:
                limit = f"A task holds {MAX_MESSAGES} messages. Let it end, or cancel it."
                raise Refusal(LimitError(limit))
            try:
                if waiting:
                    await self._served.answer(story, _note(task.status.message, message), given)
                else:
                    chat, last = convert.PREFIX + message.context_id, self._stories[-1]
                    id, note = self._next_id(), _note(message)
                    await self._served.start(self._ctx, id, prompt, chat, note, last)
            except ConflictError:  # It moved on as it was read.
                await self.read(afresh=True)
            else:
                return await self.read(afresh=True)
        raise UnsupportedOperationError("The task has ended. Send its contextId with no taskId.")

    def _next_id(self) -> str:
        return f"{self._id}.{len(self._stories)}" if self._stories else self._id

    def _current(self) -> Story:
        return next((story for story in self._stories if story.closed is None), self._stories[-1])

    def _history(self) -> list[Message]:
        notes = [note for story in self._stories for note in story.notes]
        if any(note.get("a2a") != FORMAT for note in notes):
            raise StoreError("The task is from a newer release. Upgrade ringfence.")
        return [ParseDict(said, Message()) for note in notes for said in note["messages"]]


def _note(*messages: Message) -> dict[str, Any]:
    return {"a2a": FORMAT, "messages": [*map(MessageToDict, messages)]}


def _outline(labels: Sequence[Label]) -> Task:
    current = next((each for each in labels if each.status != "ended"), labels[-1])
    state = TaskState.TASK_STATE_WORKING
    if current.status == "waiting":
        state = TaskState.TASK_STATE_INPUT_REQUIRED
    elif current.status == "ended":
        rejected = current.how == "rejected"
        state = TaskState.TASK_STATE_REJECTED if rejected else convert.end_state(current.how)
    context = current.conversation.removeprefix(convert.PREFIX)
    return convert.task_of(labels[0].id, context, state, max(each.since for each in labels))
