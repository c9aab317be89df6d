"""The request context: everything that one request owns."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager
from os import urandom
from typing import Any, Protocol, Self, TypeAlias

from ringfence._messages import Model
from ringfence.context import snapshots
from ringfence.context.amounts import Budget, CallRecord, Usage
from ringfence.context.budget import Meter
from ringfence.context.cache import PromptCache
from ringfence.context.current import Binding, closed_error, current, leave
from ringfence.context.state import ContextState
from ringfence.context.variables import UNSET, RequestVar, active_document, active_model, assign
from ringfence.errors import UsageError

Values: TypeAlias = Mapping[RequestVar[Any], Any]


class QuotaLike(Protocol):
    """A `ringfence.limits.Quota`, which is built on this package."""

    async def spent(self, ctx: RequestContext, /) -> Usage: ...


class RequestContext(ContextState):
    """One request's state. It inherits nothing, even when it is opened inside another.

    It is open from now until its `with` (or `async with`) ends, or until `close()`.

    Args:
        owner: Whose request this is. Stored records are kept by owner.
        document: The first value of `active_document`.
        model: The first value of `active_model`.
        prompt_cache: A cache to share with other requests. By default it has its own.
        budget: Limits for everything that runs in it.
        values: First values for your own variables.
        quota: What its owner may spend over all requests and workers.
    """

    __slots__ = ()

    def __init__(
        self,
        *,
        owner: str | None = None,
        document: str | None = None,
        model: Model | str | None = None,
        prompt_cache: PromptCache | None = None,
        budget: Budget | None = None,
        values: Values | None = None,
        quota: QuotaLike | None = None,
    ) -> None:
        if owner is not None and not (isinstance(owner, str) and owner):
            raise UsageError(f"owner is {owner!r:.40}. Use text, such as str(user.id), or None.")
        if quota is not None and not hasattr(quota, "spent"):
            raise UsageError(f"quota is {quota!r:.40}. Use ringfence.limits.Quota(...).")
        ContextState.__init__(self, None, budget)
        self._owner, self._quota, self._cache = owner, quota, prompt_cache
        self._values = {active_document: document, active_model: model}
        if values:
            assign(self, values)

    def __repr__(self) -> str:
        closed = " closed" if self._closed else ""
        return f"<RequestContext {self.id} owner={self._owner!r}{closed}>"

    def __reduce__(self) -> str:
        raise UsageError(
            "A RequestContext cannot be copied or pickled. Use ctx.child(), or send ctx.snapshot()."
        )

    @property
    def id(self) -> str:
        """A random id of this context."""
        with self._lock:
            self._id = self._id or urandom(12).hex()
            return self._id

    @property
    def owner(self) -> str | None:
        """Whose request this is."""
        return self._owner

    @property
    def document(self) -> str | None:
        """The active document's id. It can be set."""
        return active_document.get(ctx=self)

    @document.setter
    def document(self, value: str | None) -> None:
        active_document.set(value, ctx=self)

    @property
    def model(self) -> Model | str | None:
        """The active model, or its name. It can be set."""
        return active_model.get(ctx=self)

    @model.setter
    def model(self, value: Model | str | None) -> None:
        active_model.set(value, ctx=self)

    @property
    def prompt_cache(self) -> PromptCache:
        """The request's prompt cache."""
        if self._closed:
            raise closed_error()
        root = self._root or self
        if root._cache is None:
            with self._lock:
                root._cache = root._cache or PromptCache()
        return root._cache

    @property
    def usage(self) -> Usage:
        """What this context and its children have spent so far."""
        return self._meter.usage()

    @property
    def calls(self) -> tuple[CallRecord, ...]:
        """The request's latest 1,000 tool calls, in the order in which they ended."""
        return self._meter.calls()

    @property
    def remaining(self) -> Budget:
        """What the tightest budgets over this context still allow. `None` is no limit."""
        return self._meter.remaining()

    def require_owner(self) -> str:
        """The owner, for a service that keeps records by owner. It refuses a closed context."""
        self.require_open()
        if self._owner is None:
            raise UsageError(
                "Records are kept by owner, and this request has none. "
                "Open it with RequestContext(owner=...)."
            )
        return self._owner

    def child(
        self,
        *,
        document: str | None = UNSET,
        model: Model | str | None = UNSET,
        budget: Budget | None = None,
        values: Values | None = None,
    ) -> RequestContext:
        """A context for one loop of this request, which starts from a copy of its values.

        `None` clears a value. Later writes go neither up nor down. The child shares the owner,
        prompt cache, limits and `calls`; a budget of its own can only tighten.
        """
        child = self._offspring(budget)
        child._values = child._values.copy()
        if document is not UNSET:
            child._values[active_document] = document
        if model is not UNSET:
            child._values[active_model] = model
        if values:
            assign(child, values)
        self._adopt(child)
        return child

    def fork(self, *, values: Values | None = None) -> RequestContext:
        """A new request, for work that outlives this one.

        It has this one's owner, document, model, prompt cache, quota and portable variables, and it
        spends this one's limits, under its deadline. Closing either leaves the other open.
        """
        fork = RequestContext(
            owner=self._owner,
            document=self.document,
            model=self.model,
            prompt_cache=self.prompt_cache,
            quota=self._quota,
        )
        snapshots.load_values(fork, snapshots.portable_values(self))
        fork._meter, fork._began = Meter(self._meter, None), self._began
        assign(fork, values or {})
        return fork

    def snapshot(self) -> dict[str, Any]:
        """A versioned, JSON-ready dict from which `restore` makes a request in another process.

        It holds the owner, the document, the model's name, what is left of the budget, the call
        counts and the portable variables. It refuses a `Model` object: its endpoint would be lost.
        """
        self.require_open()
        return snapshots.dump(self)

    @classmethod
    def restore(
        cls,
        snapshot: Mapping[str, Any],
        *,
        prompt_cache: PromptCache | None = None,
        budget: Budget | None = None,
        values: Values | None = None,
        quota: QuotaLike | None = None,
    ) -> Self:
        """A new request from a snapshot, with its own copy of the limits, or with `budget`.

        Its usage starts at 0. A quota cannot travel, so if the request had one, pass it again.
        """
        saved = snapshots.parse(snapshot)
        if saved.get("quota") and quota is None:
            raise UsageError(
                "The snapshot's request had a quota, which cannot travel. Pass it again with "
                "restore(snapshot, quota=...); for a job or a task, do so in its context= function."
            )
        ctx = cls(
            owner=saved["owner"],
            document=saved["document"],
            model=saved["model"],
            prompt_cache=prompt_cache,
            budget=budget or saved["budget"],
            quota=quota,
        )
        ctx._meter.counts.update(saved["calls"])
        snapshots.load_values(ctx, saved)
        assign(ctx, values or {})
        return ctx

    def bind(self) -> AbstractContextManager[RequestContext]:
        """Make this context current for a `with` block, without closing it at the end."""
        return Binding(self)

    def __enter__(self) -> Self:
        with self._lock:
            if self._closing:
                raise closed_error()
            if self._token is not None:
                raise UsageError(
                    "A context can be entered once. To make it current elsewhere, use ctx.bind()."
                )
            self._token = current.set(self)
        return self

    def __exit__(self, *exc_info: object) -> None:
        try:
            self.close()
        finally:
            self._leave()

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, *exc_info: object) -> None:
        try:
            await self.aclose()
        finally:
            self._leave()

    def _leave(self) -> None:
        # Dropped because it refers to the Context, which may refer back to this object.
        token, self._token = self._token, None
        if token is not None:
            leave(token, self)

    def _offspring(self, budget: Budget | None) -> RequestContext:
        """A child not yet adopted: a run copies its values when called, and starts later."""
        self.require_open()
        child = RequestContext.__new__(RequestContext)
        ContextState.__init__(child, self, budget)
        return child
