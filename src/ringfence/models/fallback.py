"""A model that tries others in turn."""

from __future__ import annotations

from dataclasses import replace
from typing import Self

from ringfence._messages import Kind, Model, ModelReply, ModelRequest
from ringfence.errors import ModelError, UsageError
from ringfence.models.names import ModelNames, check_name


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
        shown, watcher = False, request.emit

        async def emit(kind: Kind, text: str) -> None:
            nonlocal shown
            shown = shown or bool(text)
            await watcher(kind, text)  # type: ignore[misc]

        # All of them now, so that a spare's missing key is not first noticed during an outage.
        models = [self._names.get(m) if isinstance(m, str) else m for m in self._models]
        errors = []
        for model in models:
            try:
                return await model.respond(replace(request, model=model, emit=watcher and emit))
            except ModelError as error:
                if shown:
                    raise
                errors.append(error)
        causes = " ".join(f"({number}) {error}" for number, error in enumerate(errors, 1))
        raise ModelError(f"Every model failed. {causes}", status=errors[-1].status) from errors[-1]
