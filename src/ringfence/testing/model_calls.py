"""The guard against calls to model servers, for pytest and for Behave."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

from ringfence.models.client.transport import HttpModel
from ringfence.models.watch import ModelCheckError, Watch


@contextmanager
def refusing_calls(option: str, watch: Watch, allowed: Callable[[], bool]) -> Iterator[None]:
    """Refuse them on every thread, and tell the watch, since the error may be swallowed."""
    respond: Callable[..., Any] = HttpModel.respond

    @wraps(respond)
    async def refusing(model: HttpModel, request: object) -> Any:
        if allowed():
            return await respond(model, request)
        text = (
            f"The call to {model!r} was refused by {option}. Use ScriptedModel, or mark the test "
            "`allow_model_calls`."
        )
        watch.note(ModelCheckError(text))
        raise ModelCheckError(text)

    HttpModel.respond = refusing  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        HttpModel.respond = respond  # type: ignore[method-assign]
