"""What each owner may spend in a period, over all workers."""

from __future__ import annotations

import logging
import time
from asyncio import CancelledError
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from functools import partial
from inspect import isawaitable
from typing import Any, Literal, Self, TypeAlias

from ringfence._messages import Model, ModelReply, ModelRequest, keep_partial, partial_reply
from ringfence._runtime.checks import check_limit
from ringfence._runtime.frozen import Shared
from ringfence.context import RequestContext, Usage
from ringfence.context.amounts import dollars
from ringfence.errors import QuotaSpent, UsageError
from ringfence.limits.ledger import GRACE_SECONDS, Data, Entry, check_store, enter
from ringfence.models.fallback import ask_each
from ringfence.models.formats.turn import text_tokens
from ringfence.models.prices import estimate, expected, priced, require_price
from ringfence.store import Store
from ringfence.store.inner import Erased, Key

log = logging.getLogger("ringfence")

KIND = "ringfence.quota"
# A period's name is so much of the time in ISO form.
_PERIODS = (("minute", 16), ("hour", 13), ("day", 10), ("month", 7))
_COUNTS = ("turns", "input", "output", "cached", "cost", "unpriced")

Amount: TypeAlias = (
    float | Callable[[RequestContext], Awaitable[float | None] | float | None] | None
)
Counts: TypeAlias = dict[str, Any]


class Quota(Shared):
    """What each owner may spend on model calls. Give it to `RequestContext(quota=)`.

    A call starts only while the owner is under each limit. Its estimate is charged first, and the
    reply's real size then replaces that. Quotas with one store and one `per` share their totals.

    Args:
        store: Holds the totals. Every worker must use the same database.
        per: When the totals start again, in UTC.
        max_cost: US dollars, or a function of the context that gives them. `None` is no limit.
        max_tokens: Input and output tokens, in the same way.
    """

    def __init__(
        self,
        store: Store,
        per: Literal["minute", "hour", "day", "month"] = "day",
        *,
        max_cost: Amount = None,
        max_tokens: Amount = None,
    ) -> None:
        check_store(store)
        if not (width := next((width for name, width in _PERIODS if name == per), 0)):
            raise UsageError(f'per is {per!r:.40}. Use "minute", "hour", "day" or "month".')
        _check(*(None if callable(most) else most for most in (max_cost, max_tokens)))
        self._store, self._per, self._width = store, per, width
        self._limits = max_cost, max_tokens

    def __repr__(self) -> str:
        cost, tokens = self._limits
        return f"Quota(per={self._per!r}, max_cost={cost!r}, max_tokens={tokens!r})"

    def __deepcopy__(self, memo: object) -> Self:
        return self

    async def spent(self, ctx: RequestContext) -> Usage:
        """What the context's owner has spent in this period, with the calls that are under way."""
        period = self._period()
        usage: Usage = await self._enter(ctx, lambda data: _usage(_totals(data, period))).outcome()
        return usage

    def _period(self) -> str:
        return datetime.fromtimestamp(time.time(), UTC).isoformat()[: self._width]

    def _enter(self, ctx: RequestContext, apply: Callable[[Data], object]) -> Entry:
        if not (isinstance(ctx, RequestContext) and ctx.owner):
            raise UsageError("A quota is for an owner. Use RequestContext(owner=..., quota=...).")
        return enter(self._store, Key(ctx.owner, KIND, self._per), apply)

    async def _respond(
        self, ctx: RequestContext, model: Model, request: ModelRequest
    ) -> ModelReply:
        max_cost, max_tokens = [await _value(most, ctx) for most in self._limits]
        _check(max_cost, max_tokens)
        if max_cost is not None:
            require_price(model)
        attempt = partial(self._attempt, ctx, max_cost, max_tokens)
        return await ask_each(model, request, attempt)

    async def _attempt(
        self,
        ctx: RequestContext,
        max_cost: float | None,
        max_tokens: float | None,
        model: Model,
        request: ModelRequest,
    ) -> ModelReply:
        tokens, cost = estimate(model, request)
        sent, period = expected(request, None).input, self._period()
        guess = _counts(sent, tokens - sent, 0, cost or 0.0)
        reserved = self._enter(ctx, partial(_reserve, period, guess, max_cost, max_tokens))

        def settle(reply: object) -> Entry:
            real: Counts = {}
            if isinstance(reply, ModelReply):
                r = priced(reply, model)
                used = r.input_tokens, r.output_tokens
                if not any(used):  # A server that never counts must not be free.
                    used = sent, text_tokens(r.message.content)
                real = _counts(*used, r.cached_tokens, r.cost)
            change = {name: real.get(name, 0) - guess[name] for name in _COUNTS}
            entry = self._enter(ctx, partial(_correct, period, change))
            entry.add_done_callback(_report)
            return entry

        def give_back(_: object) -> None:
            if not (reserved.cancelled() or reserved.exception()) and reserved.result():
                caller.run(settle, None)

        try:
            granted = await reserved.outcome()
        except CancelledError:
            caller = reserved.context.copy()
            reserved.add_done_callback(give_back)
            raise
        if not granted:
            raise QuotaSpent(
                f"This owner's quota for the {self._per} is spent. Wait for the next, or raise it."
            )
        try:
            reply = await model.respond(request)
        except BaseException as error:
            entry = settle(partial_reply(error))
            if isinstance(error, Exception | CancelledError):
                await entry.wait(None if isinstance(error, Exception) else GRACE_SECONDS)
            raise
        if not isinstance(reply, ModelReply):
            raise UsageError("A model must return ModelReply(Message('assistant', ...)). Fix it.")
        reply = priced(reply, model)
        try:
            await settle(reply).wait()
        except CancelledError as error:
            keep_partial(error, reply)
            raise
        if max_cost is not None and reply.cost is None:
            raise UsageError(
                f"The quota limits cost, but {model!r:.60} gave a reply with none. Give the model "
                "price=Price(...), or set ModelReply(cost=)."
            )
        return reply


async def _value(most: Amount, ctx: RequestContext) -> float | None:
    value = most(ctx) if callable(most) else most
    return await value if isawaitable(value) else value


def _check(max_cost: object, max_tokens: object) -> None:
    check_limit("max_cost", max_cost, whole=False, unit="US dollars")
    check_limit("max_tokens", max_tokens)


def _counts(input: int, output: int, cached: int, cost: float | None) -> Counts:
    values = 1, input, output, cached, cost or 0.0, int(cost is None)
    return dict(zip(_COUNTS, values, strict=True))


def _totals(data: Data, period: str) -> Counts:
    totals: Counts = data.get("periods", {}).get(period) or dict.fromkeys(_COUNTS, 0)
    return totals


def _usage(totals: Counts) -> Usage:
    turns, *tokens, cost, unpriced = (totals[name] for name in _COUNTS)
    return Usage(turns, 0, *tokens, cost=None if unpriced else float(cost))


def _reserve(
    period: str, guess: Counts, max_cost: float | None, max_tokens: float | None, data: Data
) -> bool:
    totals, periods = _totals(data, period), data.get("periods", {})
    spent = (totals["cost"], max_cost), (totals["input"] + totals["output"], max_tokens)
    if any(most is not None and amount >= most for amount, most in spent):
        return False
    # The one before stays, as do later ones: workers' clocks differ.
    before = max((name for name in periods if name < period), default=period)
    data["periods"] = {name: periods[name] for name in periods if name >= before} | {period: totals}
    _correct(period, guess, data)
    return True


def _correct(period: str, change: Counts, data: Data) -> None:
    totals = _totals(data, period)
    for name in _COUNTS:
        totals[name] = max(dollars(totals[name] + change[name]), 0)


def _report(entry: Any) -> None:
    if (error := entry.exception()) and not isinstance(error, Erased):
        log.warning("A quota keeps a model call's estimate, since the store failed: %s", error)
