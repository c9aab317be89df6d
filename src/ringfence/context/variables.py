"""Variables whose values belong to a request."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, MutableMapping, MutableSequence, MutableSet
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

from ringfence._messages import Model
from ringfence._runtime.data import copier
from ringfence._runtime.frozen import Shared
from ringfence.context.current import Binding, get_current, no_context, warn_of_order, where_set
from ringfence.context.state import ContextState
from ringfence.errors import NotFoundError, UsageError

T = TypeVar("T")
UNSET: Any = ...


@dataclass(slots=True)
class _Override:
    # Tied to one context, so that a new request opened inside the `with` does not see it.
    holder: ContextState
    value: Any
    outer: _Override | None


class RequestVar(Shared, Generic[T]):
    """A variable with one value for each context: what replaces a module global.

    Every method acts on the current context, or on `ctx=` if that is given.

    Args:
        name: Shown in errors. It identifies a portable variable, so keep those names unique.
        default: The value until one is set. Each context gets a copy of data, such as a pydantic
            model, and shares anything else. For a list, dict or set, use `factory`.
        factory: Makes a value on the first read, once for each context.
        shared: One value for the whole request, children included. Its factory runs in the root.
        portable: The value travels in snapshots and forks. It must be made of JSON values.
    """

    __slots__ = (
        *("__orig_class__", "_default", "_factory", "_key", "_made_key", "_override", "_shared"),
        "name",
    )

    def __init__(
        self,
        name: str,
        *,
        default: T = UNSET,
        factory: Callable[[], T] | None = None,
        shared: bool = False,
        portable: bool = False,
    ) -> None:
        if isinstance(default, MutableSequence | MutableMapping | MutableSet):
            raise UsageError(
                f"The default of {name} would be one object for every request. "
                f"Use factory={type(default).__name__} to give each its own."
            )
        if factory is not None and default is not UNSET:
            raise UsageError(f"{name} has both a default and a factory. Keep one.")
        self.name = name
        self._default = default
        self._factory = factory
        self._shared = shared
        # Keyed by name, a restored value finds its variable with no global registry.
        self._key: str | RequestVar[T] = name if portable else self
        self._made_key = self._key
        if copy := copier(default):
            # The copy is kept under a key that does not travel: every process has the default.
            self._default, self._factory, self._made_key = UNSET, copy, self
        self._override: ContextVar[_Override | None] = ContextVar(name, default=None)

    def __repr__(self) -> str:
        return f"RequestVar({self.name!r})"

    def get(self, *, ctx: ContextState | None = None) -> T:
        """The value. With none set, no default and no factory, it raises `NotFoundError`."""
        if ctx is None:
            ctx = get_current()
        if ctx is None or ctx._closed:
            ctx = self._context(ctx, "read")
        if self._override.get() is not None and (override := self._overriding(ctx)):
            return override.value  # type: ignore[no-any-return]
        values = (ctx._root or ctx)._shared if self._shared else ctx._values
        value: T = values.get(self._key, self._default)
        return self._make(ctx) if value is UNSET else value

    def set(self, value: T, *, ctx: ContextState | None = None) -> None:
        """Write to the context, where its other tasks and threads see it.

        Inside an `override` of this variable, it changes only the override.
        """
        ctx = self._context(ctx, "set")
        with ctx._write_lock:
            if override := self._overriding(ctx):
                override.value = value
            elif self._shared:
                root = ctx._root or ctx
                root._shared = {**root._shared, self._key: value}
            else:
                ctx._values = {**ctx._values, self._key: value}

    def update(self, fn: Callable[[T], T], *, ctx: ContextState | None = None) -> T:
        """Set the value to `fn(value)` in one atomic step, and return it. Keep `fn` quick."""
        ctx = self._context(ctx, "updated")
        with ctx._write_lock:
            value = fn(self.get(ctx=ctx))
            self.set(value, ctx=ctx)
        return value

    @contextmanager
    def override(self, value: T, *, ctx: ContextState | None = None) -> Iterator[T]:
        """Use another value in this `with` block, for this task and what it starts."""
        ctx = self._context(ctx, "overridden")
        with ctx._write_lock:
            if self not in ctx._overridden:
                ctx._overridden += (self,)
        ours = _Override(self._holder(ctx), value, self._override.get())
        token = self._override.set(ours)
        try:
            yield value
        finally:
            if where_set(token, partial(self._end, ours)):
                warn_of_order(f"An override of {self.name}")

    def _end(self, ours: _Override) -> bool:
        """Take an override out. True if a later one was hiding it."""
        # Not a reset: a generator that is collected late must not end the overrides after it.
        if (later := self._override.get()) is ours:
            self._override.set(ours.outer)
            return False
        hidden = False
        while later is not None:
            hidden = hidden or later.holder is ours.holder
            if later.outer is ours:
                later.outer = ours.outer
                return hidden
            later = later.outer
        return False

    def _context(self, ctx: ContextState | None, verb: str) -> ContextState:
        ctx = ctx or get_current()
        if ctx is None:
            raise no_context(f"{self.name} was {verb}")
        ctx.require_open()
        return ctx

    def _holder(self, ctx: ContextState) -> ContextState:
        return (ctx._root or ctx) if self._shared else ctx

    def _overriding(self, ctx: ContextState) -> _Override | None:
        override = self._override.get()
        while override is not None and override.holder is not self._holder(ctx):
            override = override.outer
        return override

    def _make(self, ctx: ContextState) -> T:
        if self._factory is None:
            if self._key in ctx._made:  # Its sender declares it with a factory.
                return ctx._made[self._key]  # type: ignore[no-any-return]
            raise NotFoundError(
                f"{self.name} has no value in this request. Set it, pass it in `values=`, or give "
                "the variable a default."
            )
        holder, key = self._holder(ctx), self._made_key
        if key not in self._made_in(holder):
            with ctx._write_lock, Binding(holder):
                if key not in self._made_in(holder):
                    value = self._factory()  # First, since it may make other variables' values.
                    made = {**self._made_in(holder), key: value}
                    if self._shared:
                        holder._shared = made
                    else:
                        holder._made = made
        return self._made_in(holder)[key]  # type: ignore[no-any-return]

    def _made_in(self, holder: ContextState) -> Mapping[Any, Any]:
        return holder._shared if self._shared else holder._made


def assign(ctx: ContextState, values: Mapping[RequestVar[Any], Any]) -> None:
    """Give a new context its first values."""
    for var, value in values.items():
        if not isinstance(var, RequestVar):
            raise UsageError(f"values has the key {var!r:.40}. Use the RequestVar itself.")
        if ctx._root is None and var._shared:
            ctx._shared = {**ctx._shared, var._key: value}
        elif ctx._root is None:
            ctx._values[var._key] = value
        elif var._shared:
            raise UsageError(
                f"{var.name} has one value for the whole request, so a child cannot have its "
                "own. Set it, or declare it without shared=True."
            )
        elif value is None and (var._default is not UNSET or var._factory):
            ctx._values.pop(var._key, None)
        else:
            ctx._values[var._key] = value


active_document: RequestVar[str | None] = RequestVar("active_document", default=None)
"""The id of the document that this context works on: the same as `ctx.document`."""

active_model: RequestVar[Model | str | None] = RequestVar("active_model", default=None)
"""The model, or its name, for this context's next turn: the same as `ctx.model`."""
