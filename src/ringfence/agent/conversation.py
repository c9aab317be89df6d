"""A history that goes from run to run, in memory or in a store."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Sequence
from os import urandom
from threading import Lock
from time import time
from typing import Any, Self

from ringfence._messages.saved import check_history, damaged, dump_message, field, load_message
from ringfence._runtime.checks import check_limit
from ringfence.context import RequestContext, active_document, active_model
from ringfence.errors import ConflictError, LimitError, NotFoundError, UsageError
from ringfence.models import Message, Model
from ringfence.store import Record, Store, Write

FORMAT = 1
MAX_MESSAGES = 20_000
MAX_JSON_CHARS = 256 << 20
# In a store, the head holds the state and the lease; each save adds a part with the new messages.
_HEAD, _PART = "conversation", "conversation-part"
_STATE = ("document", "model", "caller_document", "caller_model")


class Conversation:
    """Carries messages, document and model from one run to the next.

    It belongs to the owner who first uses it, and takes one run at a time.

    Args:
        store: Where it is saved after each turn. With none, it lives in this object.
        id: Its name among its owner's conversations. By default a random one.
        messages: A history to start from. One that is already in the store wins.
        lease: Seconds after a save for which a stored conversation refuses another worker's run.
            It is how long a worker that died keeps it locked.
    """

    def __init__(
        self,
        store: Store | None = None,
        id: str | None = None,
        *,
        messages: Iterable[Message] = (),
        lease: float = 300.0,
    ) -> None:
        if id is not None and not (isinstance(id, str) and 0 < len(id) <= 200):
            raise UsageError(f"The conversation id is {id!r:.40}. Use 1 to 200 characters of text.")
        if store is not None and not isinstance(store, Store):
            raise UsageError("The first argument is a store. To name one, write Conversation(id=).")
        check_limit("lease", -1 if lease is None else lease, whole=False)
        self._store = store
        self._id = id or urandom(12).hex()
        self._lease = lease
        self._messages = check_history(messages)
        self._state: dict[str, Any] = dict.fromkeys(_STATE)
        self._lock = Lock()
        self._owners: tuple[str | None, ...] = ()  # Empty until first use, since None is an owner.
        self._running = self._resumed = self._leased = False
        self._epoch = ""  # Tells this conversation from a deleted one of the same id.
        self._version = self._parts = self._saved = 0

    @property
    def id(self) -> str:
        """Its name among its owner's conversations."""
        return self._id

    @property
    def messages(self) -> tuple[Message, ...]:
        """The history, as of the last turn that this object ran or loaded."""
        return self._messages

    @property
    def document(self) -> str | None:
        """The document that the last run ended on."""
        return self._state["document"]  # type: ignore[no-any-return]

    @property
    def model(self) -> Model | str | None:
        """The active model that the last run ended on. Only a name is saved, never an object."""
        return self._state["model"]  # type: ignore[no-any-return]

    @classmethod
    def load(cls, ctx: RequestContext, store: Store, id: str) -> Self:
        """Read a stored conversation, to show it. A run needs only `Conversation(store, id)`."""
        conversation = cls(store, id)
        conversation._owners = (owner := ctx.require_owner(),)
        if conversation._read(store, owner) is None:
            raise NotFoundError(f"There is no conversation {id!r}. Check the id and the owner.")
        return conversation

    def delete(self, ctx: RequestContext) -> None:
        """Forget everything, here and in the store. It is refused while a run is going on."""
        self._take(ctx)
        try:
            if (store := self._store) is not None:
                owner = ctx.require_owner()
                self._claim(store, owner)
                parts = (Write(_PART, self._part_id(n), None) for n in range(self._parts))
                store.write(owner, Write(_HEAD, self._id, None, self._version), *parts)
            self._forget()
        finally:
            self._running = self._leased = False

    def to_json(self) -> str:
        """The conversation as versioned JSON. It holds no key."""
        owner = {"owner": self._owners[0]} if self._owners else {}
        messages = [dump_message(message) for message in self._messages]
        return json.dumps({**self._header(), "id": self._id, **owner, "messages": messages})

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        """The conversation that `to_json` wrote, with the same owner."""
        try:
            if len(text) > MAX_JSON_CHARS:
                raise LimitError("The saved conversation is over 256 MiB. Start a new one.")
            data = json.loads(text)
        except (ValueError, TypeError, RecursionError):
            raise damaged("version") from None
        state = _state_of(data)
        messages = map(load_message, field(data, "messages", list))
        conversation = cls(id=field(data, "id", str), messages=messages)
        conversation._state = state
        if "owner" in data:
            conversation._owners = (field(data, "owner", str | None),)
        return conversation

    def _take(self, ctx: RequestContext) -> None:
        """Reserve this object for one run."""
        ctx.require_open()
        owner = ctx.owner if self._store is None else ctx.require_owner()
        with self._lock:
            self._owners = self._owners or (owner,)
            if self._owners != (owner,):
                raise NotFoundError("There is no such conversation. Check the id and the owner.")
            if self._running:
                raise _busy()
            self._running = True

    async def _resume(self, ctx: RequestContext) -> tuple[Message, ...]:
        """Point a run's context at where the conversation left off, and return the history."""
        await self._in_store(self._claim, ctx)
        if len(self._messages) >= MAX_MESSAGES:
            raise LimitError(f"The conversation has {MAX_MESSAGES:,} messages. Start a new one.")
        state = self._state.copy()
        for name, var in (("document", active_document), ("model", active_model)):
            callers = var.get(ctx=ctx)
            # A caller who names none has no opinion; one who names another has moved on.
            if callers is not None and callers != state[f"caller_{name}"]:
                state[f"caller_{name}"] = callers
            elif state[name] is not None or name == "document":
                var.set(state[name], ctx=ctx)
        self._state, self._resumed = state, True
        return self._messages

    async def _save(self, ctx: RequestContext, history: Sequence[Message]) -> None:
        self._note(ctx, history)
        await self._in_store(self._write, ctx, self._lease)

    async def _release(self, ctx: RequestContext, history: Sequence[Message]) -> None:
        try:
            if self._resumed:
                self._note(ctx, history)
            if self._leased:
                await self._in_store(self._write, ctx, 0)
        finally:
            self._leased = self._resumed = False
            self._running = False

    def _note(self, ctx: RequestContext, history: Sequence[Message]) -> None:
        self._messages = tuple(history)
        document, model = ctx._values.get(active_document), ctx._values.get(active_model)
        self._state = self._state | {"document": document, "model": model}

    async def _in_store(self, fn: Callable[..., None], ctx: RequestContext, *args: float) -> None:
        if self._store is not None:
            await self._store.call(fn, self._store, ctx.owner, *args)

    def _claim(self, store: Store, owner: str) -> None:
        """Catch up with the store, and take the lease."""
        head = self._read(store, owner)
        if head is not None and head.data["lease"] > time():
            raise _busy()
        self._write(store, owner, self._lease)

    def _read(self, store: Store, owner: str) -> Record | None:
        head = store.get(owner, _HEAD, self._id)
        if (head.data.get("epoch") if head else "") != self._epoch:
            self._forget()
        if head is None:
            return None
        state = _state_of(head.data)
        if head.version != self._version:
            messages, parts = list(self._messages[: self._saved]), self._parts
            while parts < head.data["parts"]:
                after = self._part_id(parts - 1) if parts else ""
                limit = min(head.data["parts"] - parts, 100)
                page = store.list(owner, _PART, prefix=self._prefix(), after=after, limit=limit)
                if not page:
                    raise ConflictError("The conversation was deleted as it was read. Try again.")
                for part in page:
                    messages += map(load_message, json.loads(part.data["messages"]))
                parts += len(page)
            self._messages, self._saved, self._parts = tuple(messages), len(messages), parts
            self._state, self._version, self._epoch = state, head.version, head.data["epoch"]
        return head

    def _write(self, store: Store, owner: str, lease: float) -> None:
        new = [dump_message(message) for message in self._messages[self._saved :]]
        parts, epoch = self._parts + bool(new), self._epoch or urandom(8).hex()
        head = self._header() | {"epoch": epoch, "parts": parts, "lease": lease and time() + lease}
        writes = [Write(_HEAD, self._id, head, self._version)]
        if new:
            # As text: a model's arguments may nest deeper, or hold larger numbers, than a record.
            part = {"messages": json.dumps(new, ensure_ascii=False, default=str)}
            writes.append(Write(_PART, self._part_id(self._parts), part))
        try:
            store.write(owner, *writes)
        except ConflictError:
            self._leased = False
            raise _busy() from None
        self._version += 1
        self._parts, self._saved, self._epoch = parts, len(self._messages), epoch
        self._leased = True

    def _forget(self) -> None:
        self._messages, self._state, self._epoch = (), dict.fromkeys(_STATE), ""
        self._version = self._parts = self._saved = 0

    def _header(self) -> dict[str, Any]:
        names = {k: v if isinstance(v, str) else None for k, v in self._state.items()}
        return {"version": FORMAT, **names}

    def _prefix(self) -> str:
        return f"{len(self._id)}:{self._id}:"  # The length keeps "a" apart from "a:b".

    def _part_id(self, number: int) -> str:
        return f"{self._prefix()}{number:08}"


def _state_of(data: object) -> dict[str, Any]:
    if (version := field(data, "version", int)) != FORMAT:
        raise UsageError(
            f"The conversation has format {version}, and this release reads format {FORMAT}. "
            "Upgrade ringfence."
        )
    return {name: field(data, name, str | None) for name in _STATE}


def _busy() -> ConflictError:
    return ConflictError(
        "Another run is using this conversation, which takes one at a time. Wait for it to end, "
        "cancel it, or start a new conversation."
    )
