"""The account in which a request's limits are checked and taken."""

from __future__ import annotations

import time
from _thread import RLock
from collections.abc import Hashable
from typing import Any, Literal, TypeVar

from ringfence.context.amounts import Budget, CallRecord, CallStatus, Usage, dollars
from ringfence.context.deadline import Deadline
from ringfence.errors import LimitError, UsageError

# Pickles find the values under this module's name.
__all__ = ["Budget", "CallRecord", "CallStatus", "Meter", "Usage"]
MAX_CALL_RECORDS = 1000
MAX_DEPTH = 64
N = TypeVar("N", int, float)


class _Spent:
    """What has been spent under one context."""

    __slots__ = ("cached", "calls", "cost", "input", "output", "priced", "turns")

    def __init__(self) -> None:
        self.turns = self.calls = self.input = self.output = self.cached = 0
        self.cost = 0.0  # Of the replies whose price is known.
        self.priced = True


class Meter:
    """One context's account. A charge is checked against every ancestor's, and added to each.

    Attributes:
        lock: One for the request and its forks, as `counts` and `queues` are.
        counts: Calls by the tool's name, and services' slots by any other key.
        run_counts: Calls by name, for tools whose limit is per run. A run replaces it.
        queues: For services to keep what goes with the limits, such as a tool's queue.
        limits_cost: Whether this budget, or one above it, has a `max_cost`.
    """

    __slots__ = (
        *("_caps", "_carried", "_deadline", "_records", "_spent"),
        *("counts", "limits_cost", "lock", "queues", "run_counts"),
    )

    def __init__(self, parent: Meter | None, budget: Budget | None) -> None:
        own = _Spent()
        self._carried: Usage | None = None
        if parent is None:
            self.lock = RLock()  # The garbage collector may end a call while this is held.
            self._records: list[tuple[str, CallStatus]] = []
            self.counts: dict[Hashable, int] = {}
            self.queues: dict[Hashable, Any] = {}
            self.run_counts: dict[Hashable, int] = {}
            self.limits_cost = False
            self._spent: tuple[_Spent, ...] = (own,)
            self._caps: tuple[tuple[Budget, _Spent], ...] = ()
            self._deadline: Deadline | None = None
        else:
            if len(parent._spent) >= MAX_DEPTH:
                raise LimitError(
                    f"Contexts are nested more than {MAX_DEPTH} deep. Look for an agent that calls "
                    "itself, or make each child from the same parent."
                )
            self.lock = parent.lock
            self._records = parent._records
            self.counts = parent.counts
            self.queues = parent.queues
            self.run_counts = parent.run_counts
            self.limits_cost = parent.limits_cost
            self._spent = (own, *parent._spent)
            self._caps = parent._caps
            self._deadline = parent._deadline
        if budget is not None:
            check_budget(budget)
            self._caps += ((budget, own),)
            self.limits_cost |= budget.max_cost is not None
            timeout, before = budget.timeout, self._deadline
            if timeout is not None and (before is None or timeout < before.left()):
                self._deadline = Deadline(timeout)

    @property
    def deadline(self) -> float | None:
        """When the time is up, as `time.monotonic()` counts now."""
        return None if self._deadline is None else time.monotonic() + self._deadline.left()

    def time_left(self) -> float | None:
        """Seconds until the deadline, or 0. Set timers by this: it follows a faked clock."""
        return None if self._deadline is None else self._deadline.left()

    def calls_left(self) -> int | None:
        """How many tool calls the tightest budget still allows."""
        left = None
        for budget, spent in self._caps:
            left = _tighter(left, budget.max_tool_calls, spent.calls)
        return left

    def remaining(self) -> Budget:
        turns = tokens = cost = None
        with self.lock:
            for budget, spent in self._caps:
                turns = _tighter(turns, budget.max_turns, spent.turns)
                tokens = _tighter(tokens, budget.max_tokens, spent.input + spent.output)
                cost = _tighter(cost, budget.max_cost, spent.cost)
            return Budget(
                max_turns=turns,
                max_tool_calls=self.calls_left(),
                max_tokens=tokens,
                timeout=self.time_left(),
                max_cost=cost and dollars(cost),
            )

    def take_turn(self) -> Literal["timeout", "budget"] | None:
        """Reserve a model call, or say what forbids it."""
        if self._deadline is not None and not self._deadline.left():
            return "timeout"
        with self.lock:
            if self._caps and self._used_up():
                return "budget"
            for spent in self._spent:
                spent.turns += 1
        return None

    def _used_up(self) -> bool:
        for cap, spent in self._caps:
            if (
                (cap.max_turns is not None and spent.turns >= cap.max_turns)
                or (cap.max_tokens is not None and spent.input + spent.output >= cap.max_tokens)
                or (cap.max_cost is not None and dollars(spent.cost) >= cap.max_cost)
            ):
                return True
        return False

    def charge(
        self, input_tokens: int, output_tokens: int, cached_tokens: int, cost: float | None
    ) -> None:
        """Add a reply. Its cost is `None` if the model's price is unknown."""
        with self.lock:
            for spent in self._spent:
                spent.input += input_tokens
                spent.output += output_tokens
                spent.cached += cached_tokens
                if cost is None:
                    spent.priced = False
                else:
                    spent.cost += cost

    def carry_in(self, usage: Usage) -> None:
        """Add a run's earlier attempts to this meter's `usage()` alone. No cap counts them."""
        with self.lock:
            self._carried = (self._carried or Usage()) + usage

    def refusal(self, name: str, max_calls: int | None, per: str = "request") -> str | None:
        """Why a call to this tool cannot start now, if it cannot."""
        counts = self.run_counts if per == "run" else self.counts
        if max_calls is not None and counts.get(name, 0) >= max_calls:
            return f"its limit of {max_calls} call(s) for this {per} is used up"
        if self._caps:
            if self.calls_left() == 0:
                return "this request's budget of tool calls is used up"
            if self._deadline is not None and not self._deadline.left():
                return "this request's time is up"
        return None

    def take_call(self, name: str, max_calls: int | None, per: str = "request") -> str | None:
        """Reserve a tool call, or say what forbids it."""
        with self.lock:
            # Taken before any await: a second caller must already see this slot as gone.
            if (self._caps or max_calls is not None) and (
                why := self.refusal(name, max_calls, per)
            ):
                return why
            self.counts[name] = self.counts.get(name, 0) + 1
            if per == "run":
                self.run_counts[name] = self.run_counts.get(name, 0) + 1
            for spent in self._spent:
                spent.calls += 1
        return None

    def take_slot(self, key: Hashable, limit: int | None) -> bool:
        """Reserve one of a service's own slots for this request. It spends no budget."""
        with self.lock:
            taken = self.counts.get(key, 0)
            if limit is not None and taken >= limit:
                return False
            self.counts[key] = taken + 1
        return True

    def record(self, name: str, status: CallStatus) -> None:
        self._records.append((name, status))
        if len(self._records) > MAX_CALL_RECORDS:
            with self.lock:
                del self._records[:-MAX_CALL_RECORDS]

    def calls(self) -> tuple[CallRecord, ...]:
        return tuple(CallRecord(*record) for record in self._records[-MAX_CALL_RECORDS:])

    def usage(self) -> Usage:
        with self.lock:
            own = self._spent[0]
            cost = dollars(own.cost) if own.priced else None
            usage = Usage(own.turns, own.calls, own.input, own.output, own.cached, cost=cost)
            return usage if self._carried is None else usage + self._carried


def check_budget(budget: object) -> None:
    if budget is not None and not isinstance(budget, Budget):
        raise UsageError(f"budget is {budget!r:.40}. Use ringfence.Budget(...).")


def _tighter(left: N | None, cap: N | None, spent: N) -> N | None:
    return (
        left if cap is None or (left is not None and left <= cap - spent) else max(cap - spent, 0)
    )
