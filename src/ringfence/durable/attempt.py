"""One worker's go at a durable run: from taking its lease to its end, a wait or a handover."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

from ringfence._messages import copy_nested
from ringfence._runtime.loops import call_in
from ringfence.agent import Agent, RunResult
from ringfence.agent.conversations.lock import PATIENCE_SECONDS
from ringfence.agent.conversations.records import Stored as Chat
from ringfence.agent.inner import spec
from ringfence.agent.journal import Paused, Writer
from ringfence.agent.loop import Loop
from ringfence.agent.problems import problem_of
from ringfence.agent.state import Ended, Started
from ringfence.context import RequestContext, active_document, active_model, inner
from ringfence.durable.books import Books
from ringfence.durable.format import (
    ATTEMPT,
    PAUSED,
    Closed,
    Path,
    Reserved,
    Stored,
    dump,
    dump_usage,
    load_usage,
)
from ringfence.durable.scope import Batches, Scope
from ringfence.durable.story import Story
from ringfence.errors import ConflictError, ModelError, NotFoundError, StoreError, UsageError
from ringfence.store.inner import Change, LeaseLost
from ringfence.store.waits import may_pass

log = logging.getLogger("ringfence")
MakeContext: TypeAlias = Callable[[dict[str, Any]], RequestContext]


class Attempt:
    """Everything that it writes carries its lease, so a worker that lost it changes nothing.

    Attributes:
        leaving: Set it to have the run handed over at its next step.
    """

    def __init__(self, books: Books, story: Story, agent: Agent[Any], context: MakeContext) -> None:
        self.story, self.leaving = story, False
        self._books, self._agent, self._context = books, agent, context
        self._writer = Writer(self._commit, self._interrupt)
        lost = LeaseLost("The run was cancelled, erased or taken over.")
        tell = partial(call_in, asyncio.get_running_loop(), self._writer.fail, lost)
        self._lease = books.journals.lease(story.key, books.lease, tell)
        self._lease.watched = True  # So that a cancel from another process is felt at once.
        self._unsaved: list[str] = []
        self._chat: Chat | None = None
        self._loop: Loop | None = None
        self._playing: asyncio.Task[Any] | None = None
        self._last: Closed | None = None
        self._over = False

    async def take(self, change: Change, reserved: tuple[Chat, Change] | None) -> None:
        """Commit `change` with the lease, and with the conversation if it was just reserved."""
        story, more = self.story, []
        if reserved is not None:
            self._chat, lock = reserved
            more.append(lock)
        elif story.earlier is not None:
            self._chat = await self._books.conversation(story)
            change.writes = self._keep_chat(self._books.running_term(story))
        story.add(ATTEMPT)
        change.entries = [*change.entries, dump(ATTEMPT)]
        if not (story.state.history or spec(self._agent).on_run):
            # With no hook to change the prompt, the start needs no commit of its own.
            story.add(started := Started(story.opened.prompt))
            change.entries = [*change.entries, dump(started, (), started.prompt)]
        change.lease, change.take, change.state, change.due_in = self._lease, True, "running", 0
        change.data = {name: value for name, value in story.data.items() if name != "sent"}
        await self._books.commit(story, change, *more)

    async def work(self) -> bool:
        """Drive the run as far as it goes, and say if its story is now the one in the store."""
        try:
            self._last = await self._outcome()
            self._over = True
            if isinstance(self._writer.error, LeaseLost | StoreError | NotFoundError):
                raise self._writer.error
            if self._writer.error is None:
                self._writer.touch()
                # Whoever stopped it must not wait for a store that is frozen.
                stopped = (task := asyncio.current_task()) and task.cancelling()
                async with asyncio.timeout(PATIENCE_SECONDS if stopped else None):
                    await self._writer.saved()
            else:  # The request could not be stored. The entries still can.
                await self._commit()
            return True
        except (Paused, LeaseLost, StoreError, NotFoundError, TimeoutError) as error:
            cause = self._writer.error or error
            if not isinstance(cause, LeaseLost | NotFoundError):
                log.error(
                    "The run %r was left for a later attempt", self.story.key.id, exc_info=cause
                )
            return False
        finally:
            self._lease.drop()

    def write(self, entry: Stored, path: Path = ()) -> None:
        if not self._over:
            self._unsaved.append(dump(entry, path, self.story.opened.prompt))
            self._writer.touch()

    async def saved(self) -> None:
        await self._writer.saved()
        if self._lease.lost:  # The process was frozen, and another may have the run by now.
            self._writer.fail(LeaseLost("The lease lapsed."))
            raise Paused

    def break_off(self, outage: Exception) -> None:
        """An outage of a store, as a quota may meet, ends the attempt and not the run."""
        self._writer.fail(outage)

    async def _outcome(self) -> Closed | None:
        """How the run ended, or `None` if it can go on later."""
        task, audience = asyncio.current_task(), Batches(self)
        error: Exception | None = None
        self._playing = task
        try:
            return self._closed(await self._play(audience))
        except asyncio.CancelledError as stop:
            if not (isinstance(stop, Paused) or (task and task.cancelling())):
                error = RuntimeError("A model or a hook raised CancelledError of its own.")
        except KeyboardInterrupt:  # A scheduler's time limit is also an Exception.
            raise
        except Exception as failure:
            if isinstance(failure, ModelError) and failure.result is not None:
                log.error("The run %r failed", self.story.key.id, exc_info=failure)
                return self._closed(failure.result)
            if self._loop is not None and may_pass(failure):
                self._playing = None
                self.break_off(failure)
            else:
                error = failure
        finally:
            self._playing, shown = None, audience.take_shown()
        fault = error or self._writer.error
        if fault is None or (error is None and isinstance(fault, LeaseLost | StoreError)):
            return None
        log.error("The run %r failed", self.story.key.id, exc_info=fault)
        cut = self.story.state.ended.cut if self.story.state.ended else shown
        # A conversation does not keep the prompt of a request that `context=` turned down.
        spoiled = self._loop is None and not self.story.state.turns
        return Closed(Ended("error", problem_of(fault), cut, spoiled), None)

    async def _play(self, audience: Batches) -> RunResult[Any]:
        story, agent = self.story, self._agent
        request = inner.claim(self._context(copy_nested(story.data["request"])), story.key.owner)
        async with request:
            if story.data["request"].get("quota") and inner.quota(request) is None:
                raise UsageError("The request had a quota. In context=, pass it again as quota=.")
            if self._chat is not None:
                story.follow(self._chat.value.messages[: story.earlier])
                if request.model is None and spec(agent).choose_model is None:
                    self._chat.value.warn_of_lost_model()
            self._before = copy_nested(story.data.get("scopes", {}))
            self._scope = scope = Scope(self, story.state, story.opened.salt, self._before)
            scope.conversation = story.opened.conversation
            self._loop = loop = Loop(agent, spec(agent), request, scope)
            loop.audience, scope.hooked = audience, bool(loop.spec.on_run)
            loop.meter.carry_in(load_usage(story.data.get("usage")))
            scope.attach(loop.ctx)
            return await loop.play(story.opened.prompt)

    def _closed(self, result: RunResult[Any]) -> Closed:
        state = self.story.state
        ended = replace(state.ended or Ended("error"), reason=result.stop_reason)
        ended.problem, ended.spoiled = result.problem, ended.spoiled and bool(result.problem)
        return Closed(ended, None if result.text == state.text else result.text)

    def _interrupt(self) -> None:
        if (task := self._playing) is not None:
            self._playing = None
            task.cancel()

    async def _commit(self) -> None:
        story, books = self.story, self._books
        while story.status == "running":
            count, chat = len(self._unsaved), self._chat
            if not self._over:
                change = Change(key=story.key, data=self._data())
            else:
                change = self._pausing() if self._last is None else self._closing(self._last)
            change.lease, change.at, change.release = self._lease, story.length, self._over
            change.entries = [*self._unsaved, *change.entries]
            try:
                await books.commit(story, change)
            except LeaseLost:
                raise
            except ConflictError:
                # A decision came in, or an older worker took the conversation after its term.
                data, self._chat = story.data, chat and await books.conversation(story)
                await books.read(story, strict=False)
                story.data = data
                if story.status != "running":
                    raise LeaseLost("The run was cancelled.") from None
            else:
                story.length += len(change.entries)
                del self._unsaved[:count]
                return

    def _data(self) -> dict[str, Any]:
        """The request and the usage as they are now."""
        data, loop = self.story.data, self._loop
        if loop is None:
            return data
        scopes, salt = self._before | self._scope.contexts(), self.story.opened.salt
        request = scopes.pop(salt)
        if not isinstance(inner.last_value(loop.ctx, active_model), str | None):
            request["model"] = data["request"]["model"]  # `context=` gave it, and will again.
        # The run's context inherits the rest from the request.
        made = {name: request["values"][name] for name in request.get("made", ())}
        if (runs := request.pop("runs")) or made:
            scopes[salt] = {"values": made, "made": [*made], "runs": runs}
        return {"request": request, "usage": dump_usage(loop.meter.usage()), "scopes": scopes}

    def _pausing(self) -> Change:
        story, entries, decided = self.story, [], False
        for path, step in story.state.unstarted():
            decided = decided or step.decided is not None
            if step.asked and step.asked.shown.id not in story.asked:
                entries.append(dump(step.asked, path))
        waits = bool(story.pending()) and not (decided or self.leaving)
        keep = story.opened.keep
        return Change(
            key=story.key,
            entries=[*entries, dump(PAUSED)],
            state="waiting" if waits else "queued",
            due_in=keep if waits else 0,
            data=self._data(),
            writes=self._keep_chat(keep) if waits else (),
        )

    def _closing(self, last: Closed) -> Change:
        story, loop = self.story, self._loop
        last.ended.fold(story.state)
        story.closed, request = last, story.data["request"]
        data = {name: request[name] for name in ("document", "model")}
        data["usage"] = dump_usage(loop.meter.usage()) if loop else story.data.get("usage")
        if loop is not None:
            for name, var in (("document", active_document), ("model", active_model)):
                if isinstance(value := inner.last_value(loop.ctx, var), str | None):
                    data[name] = value
        change = self._books.closing(story, self._chat, data)
        change.entries = [dump(last)]
        return change

    def _keep_chat(self, seconds: float) -> Any:
        if (chat := self._chat) is None or chat.holder != self.story.key.id:
            return ()
        self._chat, writes = chat.changed(chat.value, seconds, chat.holder)
        return writes


def reservation(story: Story) -> list[str]:
    """The entry for a conversation that was just reserved."""
    return [] if story.earlier is None else [dump(Reserved(story.earlier))]
