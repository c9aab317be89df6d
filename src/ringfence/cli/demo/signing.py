"""The demo's work: each loop signs its own note, with a context or with a shared variable."""

import asyncio
import re
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from ringfence import Agent, Hook, Message, RequestContext, ToolCall
from ringfence.documents import Documents
from ringfence.models import ModelRequest, ScriptedModel
from ringfence.store import open_store

LATENCY = 0.05
_END = "(end)"


@dataclass(frozen=True, slots=True)
class Outcome:
    """What the notes held afterwards: for each note, the numbers of the loops that signed it."""

    signatures: list[list[int]]
    seconds: float

    @property
    def right(self) -> int:
        """Edits in the note that they were meant for."""
        return sum(found.count(note) for note, found in enumerate(self.signatures, 1))

    @property
    def wrong(self) -> int:
        """Edits in another loop's note."""
        return sum(map(len, self.signatures)) - self.right


class SharedVariable(Hook):
    """The usual mistake: each loop sets one variable as it starts, and the tools go by that."""

    def __init__(self) -> None:
        self.active_document: str | None = None

    async def on_tool(
        self, ctx: RequestContext, call: ToolCall, proceed: Callable[[ToolCall], Awaitable[Message]]
    ) -> Message:
        ctx.document = self.active_document
        return await proceed(call)


def _sign(request: ModelRequest) -> ToolCall:
    number = request.messages[-1].content.split()[-1]
    return ToolCall("edit_document", {"find": _END, "replace": f"Signed by loop {number}\n{_END}"})


async def play(loops: int, *, shared: bool) -> Outcome:
    """Run the loops at once on one agent, and then read every note."""
    documents, variable = Documents(open_store("memory:"), max_versions=0), SharedVariable()
    agent = Agent(
        "Sign the active document.",
        tools=[documents],
        model=ScriptedModel([_sign, "Signed."], latency=LATENCY),
        hooks=[variable] if shared else [],
    )

    async def loop(number: int, id: str) -> None:
        variable.active_document = id
        async with RequestContext(owner="demo", document=id) as own:
            await agent.run(f"Sign as loop {number}", ctx=own)

    with RequestContext(owner="demo") as ctx:
        ids = [documents.create(ctx, f"Note {n}", _END).id for n in range(1, loops + 1)]
        started = time.perf_counter()
        await asyncio.gather(*(loop(number, key) for number, key in enumerate(ids, 1)))
        seconds = time.perf_counter() - started
        texts = [documents.get(ctx, key).content for key in ids]
    return Outcome([list(map(int, re.findall(r"loop (\d+)", text))) for text in texts], seconds)
