"""What budgets and quotas need to know of any model's cost."""

from __future__ import annotations

from dataclasses import replace

from ringfence._messages import Model, ModelReply, ModelRequest, ModelSettings
from ringfence.errors import UsageError
from ringfence.models.formats.turn import Tokens, prompt_tokens
from ringfence.models.tariff import Price, Tariff, at_price

REPLY_TOKENS = 1000  # What a reply is expected to take, where no `max_tokens` says.


def members(model: Model) -> tuple[Model, ...]:
    """The models that may answer for this one: those of a `FallbackModel`, or else itself."""
    inside = getattr(model, "_members", None) if hasattr(type(model), "_members") else None
    return tuple(found for m in inside() for found in members(m)) if inside else (model,)


def require_price(model: Model) -> None:
    """Raise `UsageError` for a model whose replies are known to come with no cost.

    A class of the user's own passes, since only its `reply.cost` can tell.
    """
    for member in members(model):
        tariff = getattr(member, "_tariff", None)
        if isinstance(tariff, Tariff) and not tariff.known:
            raise UsageError(
                f"There is a limit on cost, but the price of {member!r} is not known. Give the "
                "model price=Price(input=, output=), with zeros if it is free. For the vendors' "
                "list prices, run: pip install -U 'ringfence[prices]'"
            )


def expected(request: ModelRequest, settings: ModelSettings | None) -> Tokens:
    """A guess at what a turn will use. The request's settings win over these."""
    most = (given.max_tokens for given in (request.settings, settings) if given)
    return Tokens(prompt_tokens(request), next(filter(None, most), REPLY_TOKENS))


def estimate(model: Model, request: ModelRequest) -> tuple[int, float | None]:
    """The tokens and dollars to reserve for a turn. Of several members, the dearest counts."""
    tokens, costs = 0, []
    for member in members(model):
        tariff = getattr(member, "_tariff", None)
        if isinstance(tariff, Tariff):
            tariff.look_up()
            used = expected(request, getattr(member, "_settings", None))
            costs.append(tariff.cost(used))
        else:
            used = expected(request, None)
            price = getattr(member, "price", None)
            costs.append(at_price(price, used) if isinstance(price, Price) else None)
        tokens = max(tokens, used.input + used.output)
    return tokens, max((cost for cost in costs if cost is not None), default=None)


def priced(reply: ModelReply, model: Model) -> ModelReply:
    """The reply with its `model`, and with its `cost` if that model has a `price`."""
    model, cost = reply.model or model, reply.cost
    if cost is None and isinstance(price := getattr(model, "price", None), Price):
        cost = at_price(price, Tokens(reply.input_tokens, reply.output_tokens, reply.cached_tokens))
    same = reply.model is model and reply.cost == cost
    return reply if same else replace(reply, model=model, cost=cost)


def added(reply: ModelReply, wasted: ModelReply | None) -> ModelReply:
    """A reply that also bears the charge for earlier attempts at it, which were cut off."""
    if wasted is None:
        return reply
    return replace(
        reply,
        input_tokens=reply.input_tokens + wasted.input_tokens,
        output_tokens=reply.output_tokens + wasted.output_tokens,
        cached_tokens=reply.cached_tokens + wasted.cached_tokens,
        cost=None if reply.cost is None else reply.cost + (wasted.cost or 0.0),
    )
