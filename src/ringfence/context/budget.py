"""The account in which a request's limits are checked and taken."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from threading import RLock
from typing import Any, Literal, TypeVar

from ringfence.context.amounts import Budget, CallRecord, CallStatus, Usage, dollars
from ringfence.context.deadline import Deadline
from ringfence.errors import LimitError, UsageError

# Pickles find the values under this module's name.
__all__ = ["Budget", "CallRecord", "CallStatus", "Meter", "Usage"]
MAX_CALL_RECORDS = 1000
MAX_DEPTH = 64
N = TypeVar("N", int, float)
T = TypeVar("T")


class Meter:
    """One context's account. A charge is checked against every ancestor's, and added to each.

    Attributes:
        lock: One for the request and its forks, as `counts` is.
        counts: Calls by the tool's name, and services' slots by any other key.
        is_run: Whether the limits that are per run count from here.
    """

    __slots__ = (
        *("_budget", "_capped", "_deadline", "_kept", "_parent", "_records"),
        *("_cached", "_calls", "_cost", "_input", "_output", "_priced", "_turns"),
        *("counts", "is_run", "lock"),
    )

    def __init__(self, parent: Meter | None, budget: Budget | None) -> None:
        self._parent, self._budget = parent, budget
        self._turns = self._calls = self._input = self._output = self._cached = 0
        self._cost = 0.0  # Of the replies whose price is known.
        self._priced = True
        self._kept: dict[Hashable, Any] | None = None
        self.is_run = parent is None
        if parent is None:
            self.lock = RLock()  # The garbage collector may end a call while this is held.
            self.counts: dict[Hashable, int] = {}
            self._records: list[CallRecord] = []
            self._capped = False  # Whether there is a budget here or above.
            self._deadline: Deadline | None = None
        else:
            if parent._parent is not None and len(parent._line()) >= MAX_DEPTH:
                raise LimitError(
                    f"Contexts are nested more than {MAX_DEPTH} deep. Look for an agent that calls "
                    "itself, or make each child from the same parent."
                )
            self.lock, self.counts, self._records = parent.lock, parent.counts, parent._records
            self._capped, self._deadline = parent._capped, parent._deadline
        if budget is not None:
            check_budget(budget)
            self._capped = True
            timeout, before = budget.timeout, self._deadline
            if timeout is not None and (before is None or timeout < before.left()):
                self._deadline = Deadline(timeout)

    @property
    def deadline(self) -> float | None:
        """When the time is up by `time.monotonic()`, as of the latest check."""
        return None if self._deadline is None else self._deadline.at

    @property
    def run_counts(self) -> dict[Hashable, int]:
        """This run's calls by name, for tools whose limit is per run."""
        return next(meter for meter in self._line() if meter.is_run)._keep("run counts", dict)

    def kept(self, key: Hashable, make: Callable[[], T]) -> T:
        """The request's one object under this key: what goes with the limits, such as a queue."""
        return self._line()[-1]._keep(key, make)

    def limits_cost(self) -> bool:
        """Whether this budget, or one above it, has a `max_cost`."""
        meter: Meter | None = self
        while meter is not None and meter._capped:
            if meter._budget is not None and meter._budget.max_cost is not None:
                return True
            meter = meter._parent
        return False

    def time_left(self) -> float | None:
        """Seconds until the deadline, or 0. Set timers by this: it follows a faked clock."""
        return None if self._deadline is None else self._deadline.left()

    def calls_left(self) -> int | None:
        """How many tool calls the tightest budget still allows."""
        left = None
        meter: Meter | None = self
        while meter is not None and meter._capped:
            if meter._budget is not None:
                left = _tighter(left, meter._budget.max_tool_calls, meter._calls)
            meter = meter._parent
        return left

    def remaining(self) -> Budget:
        turns = tokens = cost = None
        with self.lock:
            for meter in self._line():
                if (budget := meter._budget) is not None:
                    turns = _tighter(turns, budget.max_turns, meter._turns)
                    tokens = _tighter(tokens, budget.max_tokens, meter._input + meter._output)
                    cost = _tighter(cost, budget.max_cost, meter._cost)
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
        meter: Meter | None = self
        with self.lock:
            if self._capped and self._used_up():
                return "budget"
            while meter is not None:
                meter._turns += 1
                meter = meter._parent
        return None

    def return_turn(self) -> None:
        """Undo `take_turn`, for a call that was never made."""
        with self.lock:
            for meter in self._line():
                meter._turns -= 1

    def charge(
        self, input_tokens: int, output_tokens: int, cached_tokens: int, cost: float | None
    ) -> None:
        """Add a reply. Its cost is `None` if the model's price is unknown."""
        meter: Meter | None = self
        with self.lock:
            while meter is not None:
                meter._input += input_tokens
                meter._output += output_tokens
                meter._cached += cached_tokens
                if cost is None:
                    meter._priced = False
                else:
                    meter._cost += cost
                meter = meter._parent

    def carry_in(self, usage: Usage) -> None:
        """Start a run's new meter from what its earlier attempts spent. No ancestor counts that."""
        self._turns, self._calls = usage.turns, usage.tool_calls
        self._input, self._output = usage.input_tokens, usage.output_tokens
        self._cached = usage.cached_tokens
        self._cost, self._priced = usage.cost or 0.0, usage.cost is not None

    def refusal(self, name: str, max_calls: int | None, per: str = "request") -> str | None:
        """Why a call to this tool cannot start now, if it cannot."""
        counts = self.run_counts if per == "run" else self.counts
        if max_calls is not None and counts.get(name, 0) >= max_calls:
            return f"its limit of {max_calls} call(s) for this {per} is used up"
        if self.calls_left() == 0:
            return "this request's budget of tool calls is used up"
        if self._deadline is not None and not self._deadline.left():
            return "this request's time is up"
        return None

    def take_call(self, name: str, max_calls: int | None, per: str = "request") -> str | None:
        """Reserve a tool call, or say what forbids it."""
        meter: Meter | None = self
        limited = self._capped or max_calls is not None
        with self.lock:
            # Taken before any await: a second caller must already see this slot as gone.
            if limited and (why := self.refusal(name, max_calls, per)):
                return why
            self.counts[name] = self.counts.get(name, 0) + 1
            if per == "run":
                self.run_counts[name] = self.run_counts.get(name, 0) + 1
            while meter is not None:
                meter._calls += 1
                meter = meter._parent
        return None

    def take_slot(self, key: Hashable, limit: int | None) -> bool:
        """Reserve one of a service's own slots for this request. It spends no budget."""
        with self.lock:
            taken = self.counts.get(key, 0)
            if limit is not None and taken >= limit:
                return False
            self.counts[key] = taken + 1
        return True

    def record(self, record: CallRecord) -> None:
        self._records.append(record)
        if len(self._records) > MAX_CALL_RECORDS:
            with self.lock:
                del self._records[:-MAX_CALL_RECORDS]

    def calls(self) -> tuple[CallRecord, ...]:
        return tuple(self._records[-MAX_CALL_RECORDS:])

    def usage(self) -> Usage:
        with self.lock:
            cost = dollars(self._cost) if self._priced else None
            return Usage(
                self._turns, self._calls, self._input, self._output, self._cached, cost=cost
            )

    def _line(self) -> list[Meter]:
        """This meter and its ancestors. What runs in each turn walks them without the list."""
        line = [self]
        while (parent := line[-1]._parent) is not None:
            line.append(parent)
        return line

    def _keep(self, key: Hashable, make: Callable[[], T]) -> T:
        with self.lock:
            self._kept = kept = self._kept or {}
            found: T = kept[key] if key in kept else kept.setdefault(key, make())
        return found

    def _used_up(self) -> bool:
        meter: Meter | None = self
        while meter is not None:
            if (cap := meter._budget) is not None and (
                (cap.max_turns is not None and meter._turns >= cap.max_turns)
                or (cap.max_tokens is not None and meter._input + meter._output >= cap.max_tokens)
                or (cap.max_cost is not None and dollars(meter._cost) >= cap.max_cost)
            ):
                return True
            meter = meter._parent
        return False


def check_budget(budget: object) -> None:
    if budget is not None and not isinstance(budget, Budget):
        raise UsageError(f"budget is {budget!r:.40}. Use ringfence.Budget(...).")


def _tighter(left: N | None, cap: N | None, spent: N) -> N | None:
    return (
        left if cap is None or (left is not None and left <= cap - spent) else max(cap - spent, 0)
    )
