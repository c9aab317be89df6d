"""What a request may spend, and what it has spent, as values."""

from __future__ import annotations

from dataclasses import astuple, dataclass
from functools import partial
from typing import Any, Literal, SupportsIndex, TypeAlias

from ringfence._runtime.checks import check_limit
from ringfence._runtime.frozen import opens_pickles

CallStatus: TypeAlias = Literal["ok", "error", "skipped", "denied", "cancelled"]


@opens_pickles("max_turns", "max_tool_calls", "max_tokens", "timeout")
@dataclass(frozen=True, slots=True, kw_only=True)
class Budget:
    """Limits for a context and all that runs under it. `None` is no limit.

    Attributes:
        max_turns: Model calls.
        max_tool_calls: Tool calls that start.
        max_tokens: Input and output tokens. Soft: tokens are known only after a reply.
        timeout: Seconds from the making of the context.
        max_cost: US dollars. Soft, as `max_tokens` is. It needs a model whose price is known.
    """

    max_turns: int | None = None
    max_tool_calls: int | None = None
    max_tokens: int | None = None
    timeout: float | None = None
    max_cost: float | None = None

    def __post_init__(self) -> None:
        check_limit("max_turns", self.max_turns)
        check_limit("max_tool_calls", self.max_tool_calls)
        check_limit("max_tokens", self.max_tokens)
        check_limit("timeout", self.timeout, whole=False)
        check_limit("max_cost", self.max_cost, whole=False, unit="US dollars")


class _Priced:
    # Not a dataclass field, so that `==`, `astuple` and `asdict` hold whole numbers only.
    __slots__ = ("_cost",)
    _cost: float | None


@dataclass(frozen=True, slots=True, init=False, repr=False)
class Usage(_Priced):
    """What a context and its children have spent. `cached_tokens` is part of `input_tokens`.

    Usages add up: `sum(usages, Usage())`. Two are equal if their counts are.
    """

    turns: int = 0
    tool_calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0

    def __init__(
        self,
        turns: int = 0,
        tool_calls: int = 0,
        input_tokens: int = 0,
        output_tokens: int = 0,
        cached_tokens: int = 0,
        *,
        cost: float | None = None,
    ) -> None:
        put = object.__setattr__
        put(self, "turns", turns)
        put(self, "tool_calls", tool_calls)
        put(self, "input_tokens", input_tokens)
        put(self, "output_tokens", output_tokens)
        put(self, "cached_tokens", cached_tokens)
        put(self, "_cost", cost)

    @property
    def tokens(self) -> int:
        """Input and output tokens together."""
        return self.input_tokens + self.output_tokens

    @property
    def cost(self) -> float | None:
        """US dollars, or `None` if the price of any model call is unknown."""
        cost: float | None = getattr(self, "_cost", None)  # An older pickle has none.
        return 0.0 if cost is None and not (self.turns or self.tokens) else cost

    def __add__(self, other: Usage) -> Usage:
        if not isinstance(other, Usage):
            return NotImplemented
        return Usage(
            self.turns + other.turns,
            self.tool_calls + other.tool_calls,
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            self.cached_tokens + other.cached_tokens,
            cost=None
            if self.cost is None or other.cost is None
            else dollars(self.cost + other.cost),
        )

    def __radd__(self, other: Literal[0]) -> Usage:
        return self if other == 0 else NotImplemented  # What `sum` starts from.

    def __repr__(self) -> str:
        counts = ", ".join(f"{name}={getattr(self, name)!r}" for name in self.__match_args__)
        return f"Usage({counts}, cost={self.cost!r})" if self.cost else f"Usage({counts})"

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        if type(self) is not Usage:  # A subclass may have other fields, and its own constructor.
            return object.__reduce_ex__(self, protocol)
        return partial(Usage, cost=self.cost), astuple(self)


@dataclass(frozen=True, slots=True)
class CallRecord:
    """How one tool call ended."""

    name: str
    status: CallStatus


def dollars(amount: float) -> float:
    """A sum without its float dust, which would leave a spent budget just short of its cap."""
    return amount and round(amount, 12)
