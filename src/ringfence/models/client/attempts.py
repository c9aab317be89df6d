"""One turn's attempts: each is admitted and charged, and a refusal may change the next."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import TYPE_CHECKING

from ringfence._messages import Message, Model, ModelReply
from ringfence.models.client.admission import Gate, Limit
from ringfence.models.client.exchange import Exchange, Post
from ringfence.models.failures import Failure
from ringfence.models.formats.quirks import ROOMIER, taught
from ringfence.models.formats.turn import Tokens, Turn
from ringfence.models.prices import added, expected
from ringfence.models.tariff import Tariff

if TYPE_CHECKING:
    from ringfence.models.client.pool import Pools


class Attempts:
    """The state of one call to `respond`.

    Attributes:
        turn: With the quirks that refusals have taught so far.
        spent: What the attempts have used, with the text of the last that was cut off.
    """

    def __init__(
        self,
        model: Model,
        turn: Turn,
        pools: Pools,
        gate: Gate,
        tariff: Tariff,
        limit: Limit | None,
        idle_timeout: float,
    ) -> None:
        self.turn = turn
        self.spent: ModelReply | None = None
        self._model, self._pools, self._gate, self._tariff = model, pools, gate, tariff
        self._limit, self._idle_timeout = limit, idle_timeout
        self._post: Post
        self._ticket: object = None
        self._shown = self._cramped = False

    async def run(
        self, write: Callable[[Turn, dict[str, str]], Post], headers: dict[str, str], retries: int
    ) -> ModelReply:
        def learn(quirks: Iterable[str]) -> bool:
            """Add the first that changes the request. There are few, so the rounds end."""
            for quirk in quirks:
                turn = self.turn._replace(quirks=self.turn.quirks | {quirk})
                if (post := write(turn, headers)) != self._post:
                    self.turn, self._post = turn, post
                    return True
            return False

        self._post, deadline = write(self.turn, headers), self.turn.request.deadline
        before = None if self._limit is None else self._acquire
        while True:
            try:
                reply = await self._gate.send(self._try, retries, deadline, before)
            except Failure as failure:
                if self._shown or not learn(taught(failure)):
                    raise
            else:
                # What was shown stands, and then the room is for the next turn.
                if not (self._cramped and learn(ROOMIER)) or self._shown:
                    return reply

    async def _acquire(self) -> None:
        assert self._limit is not None  # noqa: S101
        request = self.turn.request
        tokens = expected(request, self.turn.settings)
        size = tokens.input + tokens.output
        self._ticket = await self._limit._acquire(size, request.deadline)  # noqa: SLF001

    async def _try(self) -> ModelReply:
        exchange = Exchange(self.turn, self._post, self._idle_timeout)
        reader = exchange.reader
        try:
            message = await exchange.run(self._pools, self._gate.hold)
        except Failure as failure:
            self._shown = exchange.shown
            failure.retry = failure.retry and not exchange.shown
            used = 0
            if reader.progress or (exchange.begun and failure.code == "refused"):
                withheld = failure.code in ("refused", "too_long")
                message = Message("assistant") if withheld else reader.so_far()
                used = self._cut_off(message, reader.guess())
            await self._settle(used)
            raise
        except BaseException:
            if exchange.begun:  # The limit keeps its estimate, since nothing may be awaited here.
                self._cut_off(reader.so_far(), reader.guess())
            raise
        self._shown, self._cramped = exchange.shown, reader.cramped
        tokens = reader.tokens
        counted = tokens.input or tokens.output or tokens.cost is not None
        reply = self._reply(message, tokens if counted else reader.guess(), reader.cut, reader.id)
        used = reply.input_tokens + reply.output_tokens
        if not (counted or exchange.broken):  # It never counts, which must not make it free.
            reply = replace(reply, input_tokens=0, output_tokens=0)
        self.spent = added(reply, self.spent)
        await self._settle(used)
        return self.spent

    def _reply(self, message: Message, used: Tokens, cut: bool, id: object = None) -> ModelReply:
        cost = self._tariff.cost(used)
        counts = used.input, used.output, used.cached
        return ModelReply(message, *counts, cut, self._model, cost, str(id or ""))

    def _cut_off(self, message: Message, used: Tokens) -> int:
        self.spent = added(self._reply(message, used, cut=True), self.spent)
        return used.input + used.output

    async def _settle(self, tokens: int) -> None:
        if self._limit is not None:
            await self._limit._settle(self._ticket, tokens)  # noqa: SLF001
