"""An agent as another's tool."""

from __future__ import annotations

from typing import Any

from ringfence._messages import Message
from ringfence.agent.journal import Resumable, nested
from ringfence.agent.loop import Loop
from ringfence.agent.spec import Spec
from ringfence.context import RequestContext
from ringfence.errors import ToolError


class SubAgent(Resumable):
    def __init__(self, agent: Any, spec: Spec) -> None:
        self._agent, self._spec = agent, spec

    async def __call__(self, ctx: RequestContext, prompt: str) -> Any:
        spec, journal = self._spec, nested.get()
        nested.set(None)  # A run that one of its tools starts is no part of the journal.
        async with ctx.child(model=spec.model or ctx.model) as child:
            if journal is None:
                result = await self._agent.run(prompt, ctx=child)
            else:
                result = await Loop(self._agent, spec, child, journal).play(Message("user", prompt))
        if result.stop_reason != "done":
            raise ToolError(f"{spec.name} stopped short ({result.stop_reason}). {result.text}")
        return result.output
