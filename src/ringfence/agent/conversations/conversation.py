"""A conversation as the application uses it."""

from __future__ import annotations

import builtins
import json
from collections.abc import Iterable
from concurrent.futures import wait
from copy import copy
from dataclasses import replace
from os import urandom
from typing import Any, Self

from ringfence._messages import Message, Model, own_copy
from ringfence._messages.saved import check_history, damaged, dump_message, field, load_message
from ringfence._runtime.checks import check_limit
from ringfence._runtime.loops import running_loop
from ringfence.agent.conversations.lock import LATE_SECONDS, LEASE_SECONDS, Kept
from ringfence.agent.conversations.records import HEAD, Stored, busy
from ringfence.agent.conversations.value import Carried, check_size, from_header
from ringfence.context import RequestContext
from ringfence.context.inner import owner_of
from ringfence.errors import ConflictError, NotFoundError, UsageError
from ringfence.store import Store
from ringfence.store.inner import Change, Key, journals


class Conversation:
    """Carries messages, document and model from one run to the next.

    It belongs to the owner who first uses it, and takes one run at a time.

    Args:
        store: Where each step is saved before it is taken. With none, it lives in this object.
        id: Its name among its owner's conversations. By default a random one.
        messages: A history to start from. One that is already in the store wins.
        lease: A worker that died keeps it locked for this many seconds, or 10 if that is less.
            Workers of ringfence's first release wait for the whole time. 0 takes no lock.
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
        check_limit("lease", lease, whole=False, required=True)
        # Copies, since one list of examples may start many owners' conversations.
        value = Carried(tuple(map(own_copy, check_history(messages))))
        self._kept = Kept(store, id or urandom(12).hex(), value, lease)
        self._listed = False

    @property
    def id(self) -> str:
        """Its name among its owner's conversations."""
        return self._kept.stored.id

    @property
    def messages(self) -> tuple[Message, ...]:
        """The history, as of the last step that this object ran or loaded."""
        return self._whole().messages

    @property
    def document(self) -> str | None:
        """The document that the last run ended on."""
        return self._kept.value.document

    @property
    def model(self) -> Model | str | None:
        """The active model that the last run ended on. Only a name is saved, never an object."""
        return self._kept.value.model

    @classmethod
    def load(cls, ctx: RequestContext, store: Store, id: str) -> Self:
        """Read a stored conversation, to show it. A run needs only `Conversation(store, id)`."""
        owner, conversation = owner_of(ctx), cls(store, id)
        kept = conversation._kept
        kept.owners = (owner,)
        kept.know(kept.stored.read(store, owner))
        if not kept.stored.version:
            raise NotFoundError(f"There is no conversation {id!r}. Check the id and the owner.")
        return conversation

    @classmethod
    def list(
        cls, ctx: RequestContext, store: Store, *, after: str = "", limit: int = 100
    ) -> builtins.list[Self]:
        """One page of this owner's conversations, by id. Each reads its messages when asked.

        Pass the last id as `after` for the next page.
        """
        owner, found = owner_of(ctx), []
        if not isinstance(store, Store):
            raise UsageError("Conversation.list takes a Store. Pass open_store(url), not the URL.")
        for head in store.list(owner, HEAD, after=after, limit=limit):
            found.append(conversation := cls(store, head.id))
            conversation._kept.owners, conversation._kept.value = (owner,), from_header(head.data)
            conversation._listed = True
        return found

    def delete(self, ctx: RequestContext) -> None:
        """Forget everything, here and in the store. It is refused while a run is going on."""
        kept = self._kept
        if (late := kept.late_write(ctx)) and running_loop() is None:  # It may need this loop.
            wait([late], LATE_SECONDS)
        owner = kept.take(ctx)
        try:
            if (store := kept.store) is not None:
                stored = kept.stored.with_head(store.get(owner, HEAD, self.id))
                if stored.reserved:
                    raise busy()
                lease = journals(store).lease(key := Key(owner, HEAD, self.id), LEASE_SECONDS)
                change = Change(
                    key=key, lease=lease, take=True, delete=True, writes=stored.deletion()
                )
                try:
                    journals(store).commit_sync(change)
                except ConflictError as error:
                    raise busy() from error
            kept.value, kept.stored = Carried(), Stored(self.id)
        finally:
            kept.running = False

    def to_json(self) -> str:
        """The conversation as versioned JSON. It holds no key."""
        value, owners = self._whole(), self._kept.owners
        data = {**value.header(), "id": self.id, **({"owner": owners[0]} if owners else {})}
        messages = [dump_message(message) for message in value.messages]
        text = json.dumps({**data, "messages": messages}, default=str)
        check_size(len(text))
        return text

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        """The conversation that `to_json` wrote, with the same owner."""
        try:
            check_size(len(text))
            data = json.loads(text)
        except (ValueError, TypeError, RecursionError):
            raise damaged("version") from None
        value = from_header(data)
        messages = check_history(map(load_message, field(data, "messages", list)))
        conversation = cls(id=field(data, "id", str))
        conversation._kept.value = replace(value, messages=messages)
        if "owner" in data:
            conversation._kept.owners = (field(data, "owner", str | None),)
        return conversation

    def __reduce__(self) -> tuple[Any, ...]:
        if self._kept.store is not None:
            raise UsageError(
                "A stored Conversation cannot be pickled, since its store cannot. Send its id, and "
                "open it there with Conversation(store, id)."
            )
        return type(self).from_json, (self.to_json(),)

    def __copy__(self) -> Self:
        kept, value = self._kept, self._whole()
        twin = type(self)(kept.store, self.id, lease=kept.lease)
        twin._kept.owners = kept.owners
        twin._kept.value = replace(value, messages=tuple(map(own_copy, value.messages)))
        if kept.store is not None:
            twin._kept.stored = kept.stored
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return copy(self)

    def _whole(self) -> Carried:
        kept = self._kept
        if self._listed and kept.store is not None and not (kept.stored.version or kept.running):
            kept.know(kept.stored.read(kept.store, kept.owners[0] or ""))
        return kept.value
