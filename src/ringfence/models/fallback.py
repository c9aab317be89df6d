"""A model that tries others in turn."""

from __future__ import annotations

from asyncio import CancelledError
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Self

from ringfence._messages import Kind, Model, ModelReply, ModelRequest, keep_partial, partial_reply
from ringfence.errors import ModelError, UsageError
from ringfence.models.names import ModelNames, check_name
from ringfence.models.prices import added, members, priced


class FallbackModel:
    """Asks each model in order until one answers.

    It moves on after a `ModelError`, but only while nothing of the reply has been shown. Each turn
    starts again from the first model, whose `name` and `provider` it bears.

    Args:
        *models: Models, or names such as `"ollama:qwen3"`.
    """

    name: str
    provider: str

    def __init__(self, *models: Model | str) -> None:
        if not models or not all(isinstance(m, str) or hasattr(m, "respond") for m in models):
            raise UsageError("FallbackModel takes models or their names: FallbackModel(a, b).")
        for model in models:
            if isinstance(model, str):
                check_name(model)
        self._models = models
        self._names = ModelNames()
        first = models[0]
        if isinstance(first, str):
            self.provider, _, self.name = first.partition(":")
        else:
            self.provider = getattr(first, "provider", "")
            self.name = getattr(first, "name", type(first).__name__)

    def __repr__(self) -> str:
        return f"FallbackModel({', '.join(map(repr, self._models))})"

    def __deepcopy__(self, memo: object) -> Self:
        return self

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        """Close the connections of every model in it."""
        await self._names.aclose()
        for model in self._models:
            if close := getattr(model, "aclose", None):
                await close()

    async def respond(self, request: ModelRequest) -> ModelReply:
        """Take one turn.

        Raises:
            ModelError: Every model failed, or one did after it had shown some of its reply.
        """
        return await ask_each(self, request, lambda model, asked: model.respond(asked))

    def _members(self) -> tuple[Model, ...]:
        # All of them at once, so that a spare's missing key is not first noticed in an outage.
        return tuple(self._names.get(m) if isinstance(m, str) else m for m in self._models)


async def ask_each(
    model: Model,
    request: ModelRequest,
    attempt: Callable[[Model, ModelRequest], Awaitable[ModelReply]],
) -> ModelReply:
    """Take a turn with any model, through one `attempt` for each member that is tried.

    What is returned or raised also bears the charge for members whose replies were cut off.
    """
    models = members(model)
    if models[0] is model:
        return priced(await attempt(model, request), model)
    shown, watcher = False, request.emit

    async def emit(kind: Kind, text: str) -> None:
        nonlocal shown
        shown = shown or bool(text)
        await watcher(kind, text)  # type: ignore[misc]

    errors: list[ModelError] = []
    wasted: ModelReply | None = None
    for member in models:
        try:
            reply = await attempt(member, replace(request, model=member, emit=watcher and emit))
            return added(priced(reply, member), wasted)
        except (ModelError, CancelledError) as error:
            if partial := partial_reply(error):
                wasted = added(priced(partial, member), wasted)
            if shown or isinstance(error, CancelledError):
                if wasted:
                    keep_partial(error, wasted)
                raise
            errors.append(error)
    causes = " ".join(f"({number}) {error}" for number, error in enumerate(errors, 1))
    # A prompt that one of them might take later must not be given up for another's refusal.
    last = next((e for e in errors[::-1] if e.code not in ("refused", "too_long")), errors[-1])
    failed = ModelError(f"Every model failed. {causes}", status=errors[-1].status, code=last.code)
    keep_partial(failed, wasted)
    raise failed from errors[-1]
