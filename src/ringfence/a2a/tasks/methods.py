"""A2A's own methods, wherever the tasks are kept."""

from __future__ import annotations

from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from os import urandom
from typing import Any, NoReturn

from a2a import types as wire
from a2a.server.context import ServerCallContext
from a2a.server.events import Event
from a2a.server.request_handlers.request_handler import RequestHandler, validate_request_params
from a2a.utils import errors
from a2a.utils.task import apply_history_length, validate_history_length, validate_page_size

from ringfence.a2a import convert, rpc
from ringfence.a2a.tasks.keeper import Found, Keeper
from ringfence.context import RequestContext

CONTEXT = "ringfence.context"
MAX_CONTEXT_ID = 128
PAGE_SIZE = 50
_WORKING, _WAITING = wire.TaskState.TASK_STATE_WORKING, wire.TaskState.TASK_STATE_INPUT_REQUIRED


class Tasks(RequestHandler):
    def __init__(self, keeper: Keeper) -> None:
        self._keeper = keeper

    @validate_request_params
    async def on_message_send(
        self, params: wire.SendMessageRequest, context: ServerCallContext
    ) -> wire.Task:
        found = await self._send(params, context.state[CONTEXT])
        task = await (found.now() if params.configuration.return_immediately else found.settled())
        return apply_history_length(task, params.configuration)

    @validate_request_params
    async def on_message_send_stream(
        self, params: wire.SendMessageRequest, context: ServerCallContext
    ) -> AsyncGenerator[Event]:
        found = await self._send(params, context.state[CONTEXT])
        task = await found.now()
        state = task.status.state
        # However quick it was, its answer comes as updates, which is where clients look for it.
        first = wire.Task(id=task.id, context_id=task.context_id, history=task.history)
        first.status.CopyFrom(wire.TaskStatus(state=_WORKING, timestamp=task.status.timestamp))
        yield apply_history_length(first, params.configuration)
        async for event in _updates(found, first, follow=state != _WAITING):
            yield event

    @validate_request_params
    async def on_subscribe_to_task(
        self, params: wire.SubscribeToTaskRequest, context: ServerCallContext
    ) -> AsyncGenerator[Event]:
        found = await self._keeper.find(context.state[CONTEXT], params.id)
        if (task := await found.now()).status.state not in (_WORKING, _WAITING):
            raise errors.UnsupportedOperationError("The task has ended. Read it with GetTask.")
        yield task
        async for event in _updates(found, task, follow=True):
            yield event

    @validate_request_params
    async def on_get_task(
        self, params: wire.GetTaskRequest, context: ServerCallContext
    ) -> wire.Task:
        validate_history_length(params)
        found = await self._keeper.find(context.state[CONTEXT], params.id)
        return apply_history_length(await found.now(), params)

    @validate_request_params
    async def on_cancel_task(
        self, params: wire.CancelTaskRequest, context: ServerCallContext
    ) -> wire.Task:
        found = await self._keeper.find(context.state[CONTEXT], params.id)
        if (await found.now()).status.state not in (_WORKING, _WAITING):
            raise errors.TaskNotCancelableError("The task has ended. Read it with GetTask.")
        await found.cancel()
        return await found.settled()

    @validate_request_params
    async def on_list_tasks(
        self, params: wire.ListTasksRequest, context: ServerCallContext
    ) -> wire.ListTasksResponse:
        validate_history_length(params)
        validate_page_size(size := params.page_size if params.HasField("page_size") else PAGE_SIZE)
        if (token := params.page_token) and not token.partition("-")[0].isdigit():
            raise errors.InvalidParamsError("pageToken must be the last page's nextPageToken.")
        ctx, since = context.state[CONTEXT], params.status_timestamp_after.ToNanoseconds()
        tasks = [
            task
            for task in await self._keeper.outlines(ctx)
            if params.context_id in ("", task.context_id)
            and params.status in (0, task.status.state)
            and task.status.timestamp.ToNanoseconds() >= since
        ]
        rest = sorted((t for t in tasks if not token or _place(t) < token), key=_place)[::-1]
        page = []
        for outline in rest[:size]:
            with suppress(errors.TaskNotFoundError):
                found = await self._keeper.find(ctx, outline.id)
                page.append(apply_history_length(await found.now(), params))
        return wire.ListTasksResponse(
            tasks=page,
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

    async def _send(self, params: wire.SendMessageRequest, ctx: RequestContext) -> Found:
        message = params.message
        validate_history_length(params.configuration)
        if params.configuration.HasField("task_push_notification_config"):
            raise _no_push()
        if len(message.context_id) > MAX_CONTEXT_ID:
            raise errors.InvalidParamsError(
                f"Use a contextId of up to {MAX_CONTEXT_ID} characters."
            )
        if (named := message.metadata.fields.get("document")) is not None:
            if not named.string_value:
                raise errors.InvalidParamsError("metadata.document must be a document's id.")
            ctx.document = named.string_value
        if not message.task_id:
            message.context_id = message.context_id or urandom(16).hex()
            return await self._keeper.start(ctx, message)
        found = await self._keeper.find(ctx, message.task_id)
        if message.context_id not in ("", own := (await found.now()).context_id):
            raise errors.InvalidParamsError("The task has another contextId. Leave it out.")
        message.context_id = own
        await found.take(message)
        return found


async def _updates(found: Found, first: wire.Task, *, follow: bool) -> AsyncGenerator[Event]:
    ids: dict[str, Any] = {"task_id": first.id, "context_id": first.context_id}
    update, shown, new_turn = wire.TaskArtifactUpdateEvent, list[str](), True
    waiting = first.status.state == _WAITING
    try:
        async with aclosing(found.events()) as events:
            while follow and (event := await anext(events, None)):
                if waiting:
                    if (status := (await found.now()).status).state == _WAITING:
                        continue  # What led to the wait is no news.
                    waiting = False
                    status = wire.TaskStatus(state=_WORKING, timestamp=status.timestamp)
                    yield wire.TaskStatusUpdateEvent(**ids, status=status)
                if event.type == "text":
                    shown = [] if new_turn else shown
                    shown.append(event.text)
                    yield update(**ids, artifact=convert.artifact(event.text), append=not new_turn)
                    new_turn = False
                elif event.type in ("tool_call", "reset"):
                    new_turn = True  # What the model said before it is not the answer.
        task = await found.settled()
        for made in task.artifacts:
            whole = bool(shown) and made == convert.artifact("".join(shown))
            last = convert.artifact("") if whole else made
            yield update(**ids, artifact=last, append=whole, last_chunk=True)
        yield wire.TaskStatusUpdateEvent(**ids, status=task.status)
    except errors.A2AError:
        raise
    except Exception as error:  # The SDK would send its text.
        raise errors.InternalError(rpc.failure(None, error)["error"]["message"]) from None


def _place(task: wire.Task) -> str:
    return f"{task.status.timestamp.ToNanoseconds():020}-{task.id}"


def _no_push() -> Exception:
    return errors.PushNotificationNotSupportedError("Nothing is pushed. Use SubscribeToTask.")
