"""From a snapshot to the request in which a job or a task runs."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping
from copy import deepcopy
from dataclasses import asdict, dataclass
from inspect import isawaitable
from typing import Any, TypeAlias

from ringfence._runtime.loops import run_blocking
from ringfence.context import Budget, PromptCache, RequestContext, inner, snapshots
from ringfence.errors import UsageError

MakeContext: TypeAlias = Callable[[dict[str, Any]], RequestContext | Awaitable[RequestContext]]


@dataclass(frozen=True, slots=True)
class Restorer:
    """The options that `@job` and Celery's `install` share."""

    context: MakeContext | None = None
    prompt_cache: PromptCache | None = None
    budget: Budget | None = None

    def __post_init__(self) -> None:
        # A mistake fails now, and not when the work first fires.
        RequestContext(budget=self.budget)
        if self.context is not None and not callable(self.context):
            raise UsageError(
                f"context is {self.context!r:.40}. Give a function that makes the request from a "
                "snapshot, such as RequestContext.restore."
            )

    def restore(self, snapshot: Any) -> RequestContext:
        made = self._make(snapshot)
        return self._checked(run_blocking(_awaited(made)) if isawaitable(made) else made, snapshot)

    async def arestore(self, snapshot: Any) -> RequestContext:
        made = self._make(snapshot)
        return self._checked(await made if isawaitable(made) else made, snapshot)

    def _make(self, snapshot: Any) -> RequestContext | Awaitable[RequestContext]:
        if self.budget is not None and isinstance(snapshot, Mapping):
            snapshot = {**snapshot, "budget": asdict(self.budget), "calls": {}}
        if self.context is None:
            return RequestContext.restore(snapshot, prompt_cache=self.prompt_cache)
        snapshots.parse(snapshot)
        # A copy, since a recurring job has one snapshot for all its firings.
        return self.context(deepcopy(dict(snapshot)))

    def _checked(self, made: RequestContext, snapshot: Mapping[str, Any]) -> RequestContext:
        if self.context is not None:
            inner.claim(made, snapshot["owner"])
            if snapshot.get("quota") and inner.quota(made) is None:
                raise UsageError("The request had a quota. In context=, pass it again as quota=.")
            inner.offer_cache(made, self.prompt_cache)
        return made


async def _awaited(made: Awaitable[RequestContext]) -> RequestContext:
    return await made
