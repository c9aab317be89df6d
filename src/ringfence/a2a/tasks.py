"""A2A's own methods. A task is a run in a registry, which bounds it and checks its owner."""

from __future__ import annotations

from collections.abc import AsyncGenerator
from contextlib import suppress
from os import urandom
from threading import Lock
from time import time
from typing import Any, NoReturn
from weakref import WeakKeyDictionary

from a2a import types as wire
from a2a.server.context import ServerCallContext
from a2a.server.events import Event
from a2a.server.request_handlers.request_handler import RequestHandler, validate_request_params
from a2a.utils import errors
from a2a.utils.task import apply_history_length, validate_history_length, validate_page_size
from cachetools import LRUCache
from starlette.exceptions import HTTPException

from ringfence.a2a import convert, rpc
from ringfence.agent import Agent, Conversation, RunHandle, RunRegistry
from ringfence.context import RequestContext, active_document
from ringfence.errors import LimitError, NotFoundError, RingfenceError
from ringfence.store import Store

CONTEXT = "ringfence.context"
MAX_CONTEXT_ID = 128
PAGE_SIZE = 50


class Refusal(HTTPException):
    """Takes one of our errors past the SDK, which makes anything else an internal error."""

    def __init__(self, error: RingfenceError) -> None:
        super().__init__(503)
        self.error = error


class Tasks(RequestHandler):
    def __init__(
        self, agent: Agent[Any], runs: RunRegistry, store: Store | None, max_conversations: int
    ) -> None:
        self._agent, self._runs, self._store = agent, runs, store
        self._lock = Lock()
        # Weak, so that a task goes when the registry lets go of its run.
        self._openings: WeakKeyDictionary[RunHandle[Any], convert.Opening] = WeakKeyDictionary()
        self._conversations: LRUCache[tuple[str, str], Conversation] = LRUCache(max_conversations)

    @validate_request_params
    async def on_message_send(
        self, params: wire.SendMessageRequest, context: ServerCallContext
    ) -> wire.Task:
        run, opening = self._start(params, context.state[CONTEXT])
        if params.configuration.return_immediately:
            task = convert.working(run, opening)
        else:
            task = await convert.ended(run, opening)
        return apply_history_length(task, params.configuration)

    @validate_request_params
    async def on_message_send_stream(
        self, params: wire.SendMessageRequest, context: ServerCallContext
    ) -> AsyncGenerator[Event]:
        run, opening = self._start(params, ctx := context.state[CONTEXT])
        yield apply_history_length(convert.working(run, opening), params.configuration)
        async for event in self._updates(ctx, run, opening):
            yield event

    @validate_request_params
    async def on_subscribe_to_task(
        self, params: wire.SubscribeToTaskRequest, context: ServerCallContext
    ) -> AsyncGenerator[Event]:
        run, opening = self._find(ctx := context.state[CONTEXT], params.id)
        if run.done:
            raise errors.UnsupportedOperationError("The task has ended. Read it with GetTask.")
        yield convert.working(run, opening)
        async for event in self._updates(ctx, run, opening):
            yield event

    @validate_request_params
    async def on_get_task(
        self, params: wire.GetTaskRequest, context: ServerCallContext
    ) -> wire.Task:
        validate_history_length(params)
        task = await _now(*self._find(context.state[CONTEXT], params.id))
        return apply_history_length(task, params)

    @validate_request_params
    async def on_cancel_task(
        self, params: wire.CancelTaskRequest, context: ServerCallContext
    ) -> wire.Task:
        run, opening = self._find(ctx := context.state[CONTEXT], params.id)
        if run.done:
            raise errors.TaskNotCancelableError("The task has ended. Read it with GetTask.")
        return await convert.ended(self._runs.cancel(ctx, run.id), opening)

    @validate_request_params
    async def on_list_tasks(
        self, params: wire.ListTasksRequest, context: ServerCallContext
    ) -> wire.ListTasksResponse:
        validate_history_length(params)
        validate_page_size(size := params.page_size if params.HasField("page_size") else PAGE_SIZE)
        if (token := params.page_token) and not token.partition("-")[0].isdigit():
            raise errors.InvalidParamsError("pageToken must be the last page's nextPageToken.")
        with self._lock:
            ids = [run.id for run in self._openings]
        tasks, since = [], params.status_timestamp_after.ToNanoseconds()
        for task_id in ids:
            with suppress(errors.TaskNotFoundError):
                task = await _now(*self._find(context.state[CONTEXT], task_id))
                if (
                    params.context_id in ("", task.context_id)
                    and params.status in (0, task.status.state)
                    and task.status.timestamp.ToNanoseconds() >= since
                ):
                    tasks.append(apply_history_length(task, params))
        rest = sorted((t for t in tasks if not token or _place(t) < token), key=_place)[::-1]
        return wire.ListTasksResponse(
            tasks=rest[:size],
            next_page_token=_place(rest[size - 1]) if len(rest) > size else "",
            page_size=size,
            total_size=len(tasks),
        )

    async def on_get_extended_agent_card(self, params: Any, context: Any) -> NoReturn:
        raise errors.UnsupportedOperationError("There is no extended card. Read the public one.")

    async def _no_push(self, params: Any, context: Any) -> NoReturn:
        raise _no_push()

    on_create_task_push_notification_config = on_get_task_push_notification_config = _no_push
    on_list_task_push_notification_configs = on_delete_task_push_notification_config = _no_push

    def _start(
        self, params: wire.SendMessageRequest, ctx: RequestContext
    ) -> tuple[RunHandle[Any], convert.Opening]:
        message = params.message
        validate_history_length(params.configuration)
        if params.configuration.HasField("task_push_notification_config"):
            raise _no_push()
        if message.task_id:
            self._find(ctx, message.task_id)
            raise errors.UnsupportedOperationError(
                "A task takes one message. To go on, send its contextId with no taskId."
            )
        if len(message.context_id) > MAX_CONTEXT_ID:
            raise errors.InvalidParamsError(
                f"Use a contextId of up to {MAX_CONTEXT_ID} characters."
            )
        named = message.metadata.fields.get("document")
        if named is not None and not named.string_value:
            raise errors.InvalidParamsError("metadata.document must be a document's id, as text.")
        prompt = convert.prompt_of(message)
        values = {active_document: ctx.document if named is None else named.string_value}
        message.context_id = message.context_id or urandom(16).hex()
        key = ctx.require_owner(), message.context_id
        with self._lock:
            # The prefix keeps callers out of the application's other conversations.
            chat = self._conversations.get(key) or Conversation(self._store, f"a2a:{key[1]}")
            try:
                run = self._runs.start(
                    self._agent, prompt, ctx=ctx, conversation=chat, values=values
                )
            except LimitError as error:
                raise Refusal(LimitError("Too many tasks are working. Try again later.")) from error
            # Only now, so that a refused message pushes out nobody's conversation.
            self._conversations[key] = chat
            message.task_id = run.id
            opening = self._openings[run] = convert.Opening(message, time())
        return run, opening

    def _find(self, ctx: RequestContext, id: str) -> tuple[RunHandle[Any], convert.Opening]:
        try:
            run = self._runs.get(ctx, id)
        except NotFoundError:
            raise errors.TaskNotFoundError("There is no such task. It may have expired.") from None
        with self._lock:
            return run, self._openings[run]

    async def _updates(
        self, ctx: RequestContext, run: RunHandle[Any], opening: convert.Opening
    ) -> AsyncGenerator[Event]:
        ids: dict[str, Any] = {"task_id": run.id, "context_id": opening.message.context_id}
        update, shown, new_turn = wire.TaskArtifactUpdateEvent, list[str](), True
        try:
            # A reader who has missed some events still gets the whole answer, at the end.
            with suppress(LimitError, NotFoundError):
                async for event in self._runs.events(ctx, run.id):
                    if event.type == "text":
                        shown = [] if new_turn else shown
                        shown.append(event.text)
                        yield update(
                            **ids, artifact=convert.artifact(event.text), append=not new_turn
                        )
                        new_turn = False
                    elif event.type == "tool_call":
                        new_turn = True  # What the model said before it is not the answer.
            task = await convert.ended(run, opening)
            for answer in task.artifacts:
                whole = bool(shown) and answer == convert.artifact("".join(shown))
                last = convert.artifact("") if whole else answer
                yield update(**ids, artifact=last, append=whole, last_chunk=True)
            yield wire.TaskStatusUpdateEvent(**ids, status=task.status)
        except Exception as error:  # The SDK would send its text.
            raise errors.InternalError(rpc.failure(None, error)["error"]["message"]) from None


async def _now(run: RunHandle[Any], opening: convert.Opening) -> wire.Task:
    return await convert.ended(run, opening) if run.done else convert.working(run, opening)


def _place(task: wire.Task) -> str:
    return f"{task.status.timestamp.ToNanoseconds():020}-{task.id}"


def _no_push() -> Exception:
    return errors.PushNotificationNotSupportedError("Nothing is pushed. Use SubscribeToTask.")
