"""`override_model`: one model for everything that a test starts."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ringfence._runtime.substitute import substitute
from ringfence.agent import Agent
from ringfence.errors import UsageError
from ringfence.models import Model, ModelReply, ModelRequest, ScriptedModel
from ringfence.models.names import ModelNames
from ringfence.models.scripted import expect
from ringfence.models.steps import Step
from ringfence.models.watch import Watch, watching
from ringfence.testing.threads import Layer


def override_model(
    model: Model | str | list[Step], agent: Agent[Any] | str | None = None
) -> Override:
    """Inside a `with`, this model takes every turn, whichever model the application chooses.

    It holds in all that starts beneath it: tasks, threads, new requests, jobs and registry runs.
    The `with` gives an object whose `requests` lists each `ModelRequest` so far.

    Args:
        model: A model, a name, or the steps of a `ScriptedModel`.
        agent: The one agent to change, or its name. By default, all of them.

    Raises:
        AssertionError: At the end of the `with`, if a strict script or a cassette found fault.
    """
    if isinstance(model, str):
        model = ModelNames().get(model)
    elif isinstance(model, list):
        model = ScriptedModel(model)
    if not hasattr(model, "respond"):
        raise UsageError(f"The model is {model!r:.40}. Pass a Model, a name or a list of steps.")
    if not isinstance(agent, Agent | str | None):
        raise UsageError(f"agent is {agent!r:.40}. Pass an Agent, its name, or None for all.")
    return Override(model, agent)


class Seen:
    """The overriding model, which notes what it is asked."""

    def __init__(self, model: Model, watches: tuple[Watch, ...]) -> None:
        self.requests: list[ModelRequest] = []
        self._model, self._watches = model, watches

    def __repr__(self) -> str:
        return repr(self._model)

    def __getattr__(self, name: str) -> Any:  # Its name, provider and price.
        if name.startswith("__") or name == "_model":
            raise AttributeError(name)
        return getattr(self._model, name)

    async def respond(self, request: ModelRequest) -> ModelReply:
        request = replace(request, model=self._model)
        self.requests.append(request)
        token = watching.set(self._watches)  # The run may have begun in an empty Context.
        try:
            return await self._model.respond(request)
        finally:
            watching.reset(token)


class _Overriding(Layer):
    def __init__(self, seen: Seen, agent: Agent[Any] | str | None) -> None:
        super().__init__()
        self._seen, self._agent = seen, agent

    def __call__(self, agent: Any, chosen: Any) -> Any:
        if self._agent is None or self._agent is agent or self._agent == agent.name:
            return self._seen
        return super().__call__(agent, chosen)


class Override:
    """Not a `contextmanager`: as a decorator, that would end before an async test began."""

    def __init__(self, model: Model, agent: Agent[Any] | str | None) -> None:
        self._model, self._agent = model, agent
        self._open: list[tuple[Layer, Watch]] = []

    def __enter__(self) -> Seen:
        expect(self._model, watch := Watch())
        seen = Seen(self._model, (*watching.get(), watch))
        self._open.append((layer := _Overriding(seen, self._agent), watch))
        substitute.set(layer)
        return seen

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        __tracebackhide__ = True
        layer, watch = self._open.pop()
        layer.ended = True
        substitute.set(layer.under)  # No token: an async fixture may end in another Context.
        if kind is None:
            watch.verify()
