"""What the loop sees of a durable run: a journal for each agent in it, and an audience."""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Callable
from typing import Any, Protocol

from ringfence._messages import Kind
from ringfence.agent.journal import Journal, Paused
from ringfence.agent.state import ApprovalAsked, Ended, Entry, Replied, State
from ringfence.context import RequestContext, active_model, inner
from ringfence.durable.format import WITHDREW, Path, Shown, Stored
from ringfence.errors import StoreError, UsageError
from ringfence.store.waits import may_pass

# Streamed text is stored this often, so that a long answer is not a commit for each word.
BATCH_SECONDS = 0.1


class Pen(Protocol):
    """The attempt, which writes for all of its scopes."""

    leaving: bool

    def write(self, entry: Stored, path: Path = ()) -> None: ...
    async def saved(self) -> None: ...
    def break_off(self, outage: Exception) -> None: ...


class Scope(Journal):
    """The run itself, or one of its sub-agents.

    Args:
        name: What the keys of its calls begin with.
        before: The contexts of the last attempt's scopes, by name.
    """

    durable = True

    def __init__(
        self, pen: Pen, state: State, name: str, before: dict[str, Any], path: Path = ()
    ) -> None:
        self._pen, self._state, self._name, self._before = pen, state, name, before
        self._path = path
        self._ctx: RequestContext | None = None
        self._subs: dict[int, Scope] = {}
        self.wanted: Callable[[], bool] = lambda: True
        self.hooked = True

    @property
    def leaving(self) -> bool:  # type: ignore[override]
        return self._pen.leaving

    def attach(self, ctx: RequestContext) -> None:
        """Give the run's context what it had in the last attempt."""
        self._ctx, self._given = ctx, ctx.model
        if saved := self._before.pop(self._name, None):
            inner.resume_values(ctx, saved)
            inner.meter(ctx).run_counts.update(saved["runs"])

    def contexts(self) -> dict[str, Any]:
        """A snapshot of this scope and of each sub-agent under way, with its counts `per="run"`."""
        if (ctx := self._ctx) is None:
            return {}
        model = inner.last_value(ctx, active_model)
        if not (isinstance(model, str | None) or model is self._given):
            raise model_refused()
        found = {self._name: inner.snapshot(ctx) | {"runs": dict(inner.meter(ctx).run_counts)}}
        for sub in self._subs.values():
            if sub.wanted():
                found |= sub.contexts()
        return found

    async def open(self, ctx: RequestContext, stop: Callable[[], None]) -> State:
        if self._ctx is None:
            self.attach(ctx)
        return self._state

    def add(self, entry: Entry) -> None:
        # The attempt writes these two itself, once the hooks and the sibling calls are done.
        if not isinstance(entry, Ended | ApprovalAsked) and self.wanted():
            self._pen.write(entry, self._path)

    async def save(self) -> None:
        if not self.wanted():
            raise Paused
        # With no hook to act on it, the last reply can share the commit that ends the run.
        if self.hooked or self._state.ended is None:
            await self._pen.saved()

    async def close(self) -> None:
        # The caller's model would be told that the sub-agent failed, which can in fact go on.
        if self._path and isinstance(error := sys.exception(), StoreError) and may_pass(error):
            self._pen.break_off(error)

    def key(self, index: int) -> str:
        return f"{self._name}-{self._state.number}-{index}"

    def nested(self, index: int) -> Scope:
        steps = self._state.steps
        step = steps[index]
        state = step.sub = step.sub or State()
        sub = Scope(self._pen, state, self.key(index), self._before, (*self._path, index))
        # A sub-agent that outlives its call, having ignored a cancellation, writes nothing more.
        sub.wanted = lambda: (
            self._state.steps is steps and not step.result and step.sub is state and self.wanted()
        )
        self._subs[index] = sub
        return sub


class Batches:
    """The audience of a durable run: it writes streamed text to the journal."""

    def __init__(self, pen: Pen) -> None:
        self._pen = pen
        self._kind: Kind = "text"
        self._pieces: list[str] = []
        self._shown: list[Shown] = []
        self._timer: asyncio.TimerHandle | None = None

    async def emit(self, kind: Kind, text: str) -> None:
        if text:
            if kind != self._kind:
                self.flush()
            self._kind = kind
            self._pieces.append(text)
            if self._timer is None:
                self._timer = asyncio.get_running_loop().call_later(BATCH_SECONDS, self.flush)

    def flush(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._shown.append(shown := Shown(self._kind, "".join(self._pieces)))
            self._timer, self._pieces = None, []
            self._pen.write(shown)

    def take_shown(self) -> str:
        self.flush()
        shown, self._shown = self._shown, []
        return "".join(batch.text for batch in shown if batch.kind == "text")

    def ask_again(self) -> None:
        self.take_shown()
        self._pen.write(WITHDREW)

    def add(self, entry: Entry) -> None:
        if isinstance(entry, Replied):
            if not self._shown and self._timer is not None:
                # A reply that came within one batch is stored once, and shown whole.
                self._timer.cancel()
                self._timer, self._pieces = None, []
            self.take_shown()

    async def drained(self) -> None:
        pass


def model_refused() -> UsageError:
    return UsageError(
        "A durable run cannot keep a Model object in ctx.model: after a restart it would fall to "
        "another key. Set a name, or choose the model with Agent(model=fn)."
    )
