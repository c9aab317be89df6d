"""What every model behind an HTTP endpoint has in common."""

from __future__ import annotations

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, NoReturn, Self
from urllib.parse import SplitResult, parse_qsl

from ringfence._messages import ModelReply, ModelRequest, ModelSettings, keep_partial, own_copy
from ringfence._runtime.checks import check_limit
from ringfence._runtime.forks import PerProcess
from ringfence.errors import ModelError, UsageError
from ringfence.models.client.admission import Gates, Limit
from ringfence.models.client.attempts import Attempts
from ringfence.models.client.exchange import Post
from ringfence.models.endpoint import credentials, overlaid, vendor_at
from ringfence.models.failures import Failure
from ringfence.models.formats.quirks import PASSING, foretold
from ringfence.models.formats.turn import Turn
from ringfence.models.formats.wire import dump
from ringfence.models.tariff import Price, Tariff

if TYPE_CHECKING:
    from ringfence.models.client.pool import Pools

_MOST_LESSONS = 64


class HttpModel(ABC):
    """A model behind an HTTP endpoint. A subclass chooses the wire format."""

    name: str
    """The model's name, as its server knows it."""
    provider: str
    _recover = False

    def __init__(
        self,
        name: str,
        url: SplitResult,
        headers: dict[str, str],
        settings: ModelSettings | None,
        max_retries: int,
        connect_timeout: float,
        idle_timeout: float,
        max_concurrency: int | None,
        price: Price | None,
        limit: Limit | None,
    ) -> None:
        if not isinstance(name, str) or not name.strip():
            raise UsageError("A model needs a name. Pass the one that its server knows it by.")
        if not isinstance(max_retries, int) or max_retries < 0:
            raise UsageError("max_retries must be a whole number. Use 0 for no retries.")
        check_limit("connect_timeout", connect_timeout, whole=False, required=True, zero=False)
        check_limit("idle_timeout", idle_timeout, whole=False, required=True, zero=False)
        check_limit("max_concurrency", max_concurrency, least=1)
        if not isinstance(price, Price | None):
            raise UsageError("price has the wrong type. Pass Price(input=, output=).")
        if limit is not None and not hasattr(limit, "_settle"):
            raise UsageError("limit has the wrong type. Pass a ringfence.limits.RateLimit.")
        _check_type(settings)
        self.name, self._price = name, price
        self._url, self._limit = url, limit
        self._settings = own_copy(settings) or ModelSettings()
        headers = {"content-type": "application/json", "user-agent": "ringfence", **headers}
        self._headers = overlaid(headers, self._settings.extra_headers)
        self._max_retries, self._idle_timeout = max_retries, idle_timeout
        self._gates = PerProcess(partial(Gates, max_concurrency))
        self._pools = PerProcess(partial(_pools, url.geturl(), connect_timeout))
        self._used = False
        # What refusals have taught, by the kind of request. Of two that race, either will do.
        self._lessons: dict[object, frozenset[str]] = {}
        self._set_vendor(vendor_at(url))

    def _set_vendor(self, vendor: str) -> None:
        self._vendor, self._quirks = vendor, foretold(vendor, self.name)
        self._tariff = Tariff(self.name, vendor, self._url, self._price)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r} at {self._url.scheme}://{self._url.netloc})"

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __copy__(self) -> Self:
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            f"{self!r} cannot be pickled, since it holds a key and connections. Send its name, or "
            "build it in the other process."
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        """Close the connections. Requests under way finish first, and a later one reconnects."""
        if self._used:
            await self._pools.get().aclose()

    @abstractmethod
    def _post(self, turn: Turn, headers: dict[str, str]) -> Post: ...

    def _at(self, path: str) -> str:
        url = self._url
        return f"{url.scheme}://{url.netloc}{url.path}{path}{url.query and '?'}{url.query}"

    def _answered(self, turn: Turn) -> None:  # noqa: B027
        """A subclass may note what got through."""

    def _turn(self, request: ModelRequest) -> Turn:
        settings = _settle(self._settings, request)
        quirks = self._lessons.get(_kind(request, settings), self._quirks)
        recover = self._recover and self._vendor not in ("openai", "azure")
        return Turn(self.name, self._url.netloc, self._vendor, request, settings, quirks, recover)

    async def respond(self, request: ModelRequest) -> ModelReply:
        """Take one turn.

        Raises:
            ModelError: The server failed for good, or refused to answer.
        """
        turn = self._turn(request)
        theirs = request.settings.extra_headers if request.settings else None
        headers = overlaid(self._headers, theirs)
        pools, self._used = self._pools.get(), True
        gate = self._gates.get().get(credentials(theirs) if theirs else b"")
        if not self._tariff.settled:  # The list of prices is slow to load.
            await asyncio.to_thread(self._tariff.look_up)
        attempts = Attempts(self, turn, pools, gate, self._tariff, self._limit, self._idle_timeout)
        try:
            reply = await attempts.run(self._post, headers, self._max_retries)
        except Failure as failure:
            text = failure.explain(repr(self), failure.attempts, self._secrets(headers, pools))
            error = ModelError(text, status=failure.status, code=failure.code)
            keep_partial(error, attempts.spent)
        except (asyncio.CancelledError, ModelError) as passing:
            if attempts.spent:
                keep_partial(passing, attempts.spent)
            raise
        else:
            if attempts.turn is not turn and len(self._lessons) < _MOST_LESSONS:
                self._lessons[_kind(request, turn.settings)] = attempts.turn.quirks - PASSING
            self._answered(attempts.turn)
            return reply
        # Raised out here so that it has no __context__: aiohttp's errors hold the headers.
        raise error

    def _secrets(self, headers: dict[str, str], pools: Pools) -> Iterator[str]:
        public = ("content-type", "user-agent", "anthropic-version", "anthropic-beta")
        values = [value for name, value in headers.items() if name not in public]
        values += [value for _, value in parse_qsl(self._url.query)]
        if pools.proxy:
            values += (pools.proxy.password or "", pools.proxy.raw_password or "")
        # The part after "Bearer " too. Hiding a placeholder such as "x" would garble the text.
        return (part for v in values for part in (v, v.partition(" ")[2]) if len(part) > 3)


def address(model: object) -> tuple[str | None, int | None]:
    """The host and port of a model's server, if it has one."""
    if not isinstance(url := getattr(model, "_url", None), SplitResult):
        return None, None
    return url.hostname, url.port or (443 if url.scheme == "https" else 80)


def _pools(url: str, connect_timeout: float) -> Pools:
    from ringfence.models.client.pool import Pools

    return Pools(url, connect_timeout)


def _kind(request: ModelRequest, settings: ModelSettings) -> object:
    """A server may refuse one schema, or one level of reasoning, and take another."""
    schema = request.output_schema
    return settings.reasoning, None if schema is None else hash(dump(schema))


def _check_type(settings: object) -> None:
    if not isinstance(settings, ModelSettings | None):
        raise UsageError("settings has the wrong type. Pass ModelSettings(...).")


def _settle(mine: ModelSettings, request: ModelRequest) -> ModelSettings:
    """This turn's settings: the agent's over the model's, with a tool choice that applies now."""
    if theirs := request.settings:
        _check_type(theirs)
        mine = ModelSettings(
            temperature=mine.temperature if theirs.temperature is None else theirs.temperature,
            max_tokens=mine.max_tokens if theirs.max_tokens is None else theirs.max_tokens,
            tool_choice=theirs.tool_choice or mine.tool_choice,
            reasoning=theirs.reasoning or mine.reasoning,
            extra_body={**(mine.extra_body or {}), **(theirs.extra_body or {})},
        )
    choice = mine.tool_choice
    if choice is None or (request.tools and choice in ("auto", "none")):
        return mine
    if not (request.tools and request.messages and request.messages[-1].is_prompt):
        return replace(mine, tool_choice=None)
    if choice != "required" and all(tool.name != choice for tool in request.tools):
        raise UsageError(
            f"tool_choice is {choice!r}, but this turn has no such tool. Use auto, none, "
            "required, or the name of a tool that is on."
        )
    return mine
