"""What one model's tokens cost."""

from __future__ import annotations

import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any
from urllib.parse import SplitResult

from ringfence._runtime.checks import check_limit
from ringfence.models.formats.turn import Tokens

# A vendor's name in genai-prices, and the names by which its models are known behind a gateway.
_LISTS = (
    ("openai", "openai", r"gpt-(?!oss)|o\d(-|$)"),
    ("anthropic", "anthropic", r"claude-"),
    ("gemini", "google", r"gemini-"),
)
# What Anthropic and OpenAI add to the input price for a write to the cache, and for an hour's.
_WRITE, _LONG_WRITE = 0.25, 1.0


@dataclass(frozen=True, slots=True)
class Price:
    """What a model costs, in US dollars for a million tokens.

    Attributes:
        input: For the prompt. What the server says that it wrote to its cache costs 1.25 times
            this, or twice this if it is kept for an hour.
        output: For the reply, reasoning included.
        cached: For the part of the prompt that is read from the cache. By default, as `input`.
    """

    input: float
    output: float
    cached: float | None = None

    def __post_init__(self) -> None:
        for name in ("input", "output", *(() if self.cached is None else ("cached",))):
            value = getattr(self, name)
            check_limit(name, value, whole=False, unit="dollars", required=True)


def at_price(price: Price, used: Tokens) -> float:
    """The dollars for a turn."""
    cached = 0 if price.cached is None else min(used.cached, used.input)
    premium = _WRITE * (used.written - used.written_long) + _LONG_WRITE * used.written_long
    fresh = (used.input - cached + premium) * price.input + used.output * price.output
    return (fresh + cached * (price.cached or 0)) / 1e6


class Tariff:
    """The given price, or else what the server reports, or else the list price in genai-prices.

    Attributes:
        settled: There is nothing left for `look_up` to do.
    """

    def __init__(self, name: str, vendor: str, url: SplitResult, price: Price | None) -> None:
        self._name, self._price = name, price
        self._listed: Any = None
        self._reported = vendor == "openrouter"
        ours = (seller for known, seller, _ in _LISTS if known == vendor)
        by_name = (seller for _, seller, names in _LISTS if re.match(names, name))
        self._seller = next(ours, vendor) if vendor else next(by_name, "")
        self._address = url.geturl() if url.scheme == "https" and not vendor else None
        local = vendor == "ollama" or not (self._seller or self._address)
        self.settled = price is not None or local

    def look_up(self) -> None:
        """Find the list price. The first time in a process, that takes half a second."""
        if self.settled:
            return
        with suppress(ImportError, LookupError):
            from genai_prices.data_snapshot import get_snapshot

            prices = get_snapshot()
            try:
                seller = prices.find_provider(None, None, self._address)
            except LookupError:
                seller = prices.find_provider(None, self._seller, None)
            self._listed = prices.find_provider_model(self._name, seller, None, None)[1]
        self.settled = True

    @property
    def known(self) -> bool:
        self.look_up()
        return self._reported or self._price is not None or self._listed is not None

    def cost(self, used: Tokens) -> float | None:
        if self._price is not None:
            return at_price(self._price, used)
        if used.cost is not None:
            self._reported = True
            return used.cost
        if self._listed is None:
            return None
        return _at_list_price(vars(self._listed.get_prices(datetime.now(UTC), used.service)), used)


def _at_list_price(rates: dict[str, Any], used: Tokens) -> float:
    """As `genai_prices.calc_price` has it, in a twentieth of the time."""

    def rate(name: str, otherwise: float = 0.0) -> float:
        if (found := rates.get(name)) is None:
            return otherwise
        passed = [tier.price for tier in getattr(found, "tiers", ()) if used.input > tier.start]
        return float(passed[-1] if passed else getattr(found, "base", found))

    sent, made = rate("input_mtok"), rate("output_mtok")
    written = rate("cache_write_mtok", sent)
    total = (
        max(used.input - used.cached - used.written, 0) * sent
        + used.cached * rate("cache_read_mtok", sent)
        + max(used.written - used.written_long, 0) * written
        + used.written_long * rate("cache_write_1h_mtok", written)
        + max(used.output - used.reasoning, 0) * made
        + used.reasoning * rate("output_reasoning_mtok", made)
    )
    return total / 1e6 + rate("requests_kcount") / 1000
