"""What a request may spend, and what it has spent."""

from __future__ import annotations

from _thread import RLock
from collections.abc import Hashable
from dataclasses import dataclass
from math import inf
from time import monotonic
from typing import Any, Literal, TypeAlias

from ringfence._runtime.checks import check_limit
from ringfence._runtime.frozen import quick_init
from ringfence.errors import LimitError, UsageError

CallStatus: TypeAlias = Literal["ok", "error", "skipped", "denied", "cancelled"]
MAX_CALL_RECORDS = 1000
MAX_DEPTH = 64
TURNS, CALLS, TOKENS, _OUTPUT, _CACHED = range(5)


@dataclass(frozen=True, slots=True, kw_only=True)
class Budget:
    """Limits for a context and all that runs under it. `None` is no limit.

    Attributes:
        max_turns: Model calls.
        max_tool_calls: Tool calls that start.
        max_tokens: Input and output tokens. Soft: tokens are known only after a reply.
        timeout: Seconds from the making of the context.
    """

    max_turns: int | None = None
    max_tool_calls: int | None = None
    max_tokens: int | None = None
    timeout: float | None = None

    def __post_init__(self) -> None:
        check_limit("max_turns", self.max_turns)
        check_limit("max_tool_calls", self.max_tool_calls)
        check_limit("max_tokens", self.max_tokens)
        check_limit("timeout", self.timeout, whole=False)


@quick_init
@dataclass(frozen=True, slots=True)
class Usage:
    """What a context and its children have spent. `cached_tokens` is part of `input_tokens`."""

    turns: int = 0
    tool_calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0

    @property
    def tokens(self) -> int:
        """Input and output tokens together."""
        return self.input_tokens + self.output_tokens


@dataclass(frozen=True, slots=True)
class CallRecord:
    """How one tool call ended."""

    name: str
    status: CallStatus


class Meter:
    """One context's account. A charge is checked against every ancestor's, and added to each."""

    __slots__ = (
        *("_caps", "_records", "_tallies", "counts", "deadline", "lock", "queues", "run_counts"),
    )

    def __init__(self, parent: Meter | None, budget: Budget | None) -> None:
        tally = [0, 0, 0, 0, 0]
        if parent is None:
            # The first four are shared by the whole request.
            self.lock = RLock()  # The garbage collector may end a call while this is held.
            self._records: list[tuple[str, CallStatus]] = []
            self.counts: dict[Hashable, int] = {}
            self.queues: dict[Hashable, Any] = {}
            self.run_counts: dict[Hashable, int] = {}  # A run gives its context a new one.
            self._tallies: tuple[list[int], ...] = (tally,)
            self._caps: tuple[tuple[tuple[int | None, ...], list[int]], ...] = ()
            self.deadline: float | None = None
        else:
            if len(parent._tallies) >= MAX_DEPTH:
                raise LimitError(
                    f"Contexts are nested more than {MAX_DEPTH} deep. Look for an agent that calls "
                    "itself, or make each child from the same parent."
                )
            self.lock = parent.lock
            self._records = parent._records
            self.counts = parent.counts
            self.queues = parent.queues
            self.run_counts = parent.run_counts
            self._tallies = (tally, *parent._tallies)
            self._caps = parent._caps
            self.deadline = parent.deadline
        if budget is not None:
            if not isinstance(budget, Budget):
                raise UsageError(f"budget is {budget!r:.40}. Use ringfence.Budget(...).")
            self._caps += (((budget.max_turns, budget.max_tool_calls, budget.max_tokens), tally),)
            if budget.timeout is not None:
                self.deadline = min(monotonic() + budget.timeout, self.deadline or inf)

    def left(self, what: int) -> int | None:
        """How many `TURNS`, `CALLS` or `TOKENS` the tightest budget still allows."""
        left = None
        for caps, tally in self._caps:
            if (cap := caps[what]) is not None and (left is None or cap - tally[what] < left):
                left = max(cap - tally[what], 0)
        return left

    def take_turn(self) -> Literal["timeout", "budget"] | None:
        """Reserve a model call, or say what forbids it."""
        if self.deadline is not None and monotonic() >= self.deadline:
            return "timeout"
        with self.lock:
            if self._caps and (self.left(TURNS) == 0 or self.left(TOKENS) == 0):
                return "budget"
            for tally in self._tallies:
                tally[TURNS] += 1
        return None

    def refusal(self, name: str, max_calls: int | None, per: str = "request") -> str | None:
        """Why a call to this tool cannot start now, if it cannot."""
        counts = self.run_counts if per == "run" else self.counts
        if max_calls is not None and counts.get(name, 0) >= max_calls:
            return f"its limit of {max_calls} call(s) for this {per} is used up"
        if self._caps:
            if self.left(CALLS) == 0:
                return "this request's budget of tool calls is used up"
            if self.deadline is not None and monotonic() >= self.deadline:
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
            for tally in self._tallies:
                tally[CALLS] += 1
        return None

    def take_slot(self, key: Hashable, limit: int | None) -> bool:
        """Reserve one of a service's own slots for this request. It spends no budget."""
        with self.lock:
            taken = self.counts.get(key, 0)
            if limit is not None and taken >= limit:
                return False
            self.counts[key] = taken + 1
        return True

    def add_tokens(self, input_tokens: int, output_tokens: int, cached_tokens: int) -> None:
        with self.lock:
            for tally in self._tallies:
                tally[TOKENS] += input_tokens + output_tokens
                tally[_OUTPUT] += output_tokens
                tally[_CACHED] += cached_tokens

    def record(self, name: str, status: CallStatus) -> None:
        with self.lock:
            self._records.append((name, status))
            if len(self._records) > MAX_CALL_RECORDS:
                del self._records[0]

    def calls(self) -> tuple[CallRecord, ...]:
        with self.lock:
            records = self._records.copy()
        return tuple(CallRecord(*record) for record in records)

    def usage(self) -> Usage:
        with self.lock:
            turns, calls, tokens, output, cached = self._tallies[0]
        return Usage(turns, calls, tokens - output, output, cached)
