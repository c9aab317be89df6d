"""One file's agent loop: its text goes in, and the edited text comes out."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from ringfence import Agent, Budget, Hook, Message, RequestContext, RequestVar, ToolCall
from ringfence.cli.edit import problems
from ringfence.cli.edit.limits import Allowance
from ringfence.cli.files.text import Text
from ringfence.cli.record.values import Job, Order
from ringfence.documents import Documents
from ringfence.errors import ModelError
from ringfence.models import Model, ModelReply, ModelRequest, ModelSettings
from ringfence.store import open_store
from ringfence.tools import Toolset

MAX_TURNS = 100
PAGE_CHARS = 12_000
_INSTRUCTIONS = (
    "You edit one file, the active document. Make the changes that the user asks for, with the "
    "tools, and change nothing else. Then say in a sentence what you did."
)
_OTHER_FILES = frozenset({"create_document", "open_document", "list_documents"})


@dataclass(slots=True)
class _Watch:
    """What the hook notes of one loop."""

    job: Job
    cost: float = 0.0
    rewritten: bool = False
    cut: bool = False
    chars: int = 0
    tokens: int = 0

    def weigh(self, request: ModelRequest, reply: ModelReply) -> None:
        """Some servers silently cut a long prompt. Their count of tokens then stops growing."""
        calls = (call for message in request.messages for call in message.tool_calls)
        chars = sum(len(m.content) for m in request.messages)
        chars += sum(len(str(call.arguments)) for call in calls)
        added, counted = chars - self.chars, reply.input_tokens - self.tokens
        # Prose has about four characters to a token, and no model's context is under 512 tokens.
        self.cut |= reply.input_tokens >= 512 and added > max(1000, 8 * counted)
        self.chars, self.tokens = chars, reply.input_tokens


_watch = RequestVar[_Watch]("ringfence.cli.watch")


class Editor(Hook):
    """The one agent that every file's loop runs on."""

    def __init__(self, order: Order, model: Model, toolsets: Sequence[Toolset]) -> None:
        self._order, self._allowance = order, Allowance(order.max_cost)
        self._documents = Documents(open_store("memory:"), page_size=PAGE_CHARS, max_versions=0)
        self._agent = Agent(
            _INSTRUCTIONS,
            tools=[self._documents, *toolsets],
            tool_filter=lambda ctx, tool: tool.name not in _OTHER_FILES,
            model=model,
            # Small local models edit better without sampling. Hosted ones may refuse this.
            settings=ModelSettings(temperature=0) if order.model.startswith("ollama:") else None,
            max_turns=MAX_TURNS,
            hooks=[self],
        )
        self._loops: set[RequestContext] = set()
        self.stopped = False

    def stop(self) -> None:
        """End every loop. No task is cancelled, so a write under way finishes and is reported."""
        self.stopped = True
        for loop in tuple(self._loops):
            loop.close()

    async def edit(self, job: Job, text: Text) -> str | None:
        """The text as the loop left it, unless the loop stopped short."""
        job.doing, watch = "waiting", _Watch(job)
        async with self._allowance.share():
            if self.stopped:
                return None
            self._allowance.check()
            try:
                edited = await self._converse(watch, text.plain)
            finally:
                self._allowance.ended(watch.cost, whole=job.stop_reason == "done")
        if edited is None:
            return None
        if watch.cut and watch.rewritten and len(edited) < 0.9 * len(text.plain):
            job.problem, job.advice = "too_long", problems.TOO_LONG
            job.fail("The server read only part of the file, so the shorter text was not kept.")
            return None
        return text.settled(edited, rewritten=watch.rewritten)

    async def _converse(self, watch: _Watch, content: str) -> str | None:
        documents, job, order, error = self._documents, watch.job, self._order, None
        budget = Budget(timeout=order.timeout, max_cost=order.max_cost)
        # A request and an owner for each file, so that not even a perRequest MCP server is shared.
        request = RequestContext(owner=f"file-{job.number}", budget=budget, values={_watch: watch})
        async with request as ctx:
            document = documents.create(ctx, job.target.name, content)
            self._loops.add(loop := ctx.child(document=document.id))
            try:
                result = await self._agent.run(order.prompt, ctx=loop)
            except ModelError as failure:
                result, error = failure.result, failure
            finally:
                self._loops.remove(loop)
                job.usage, document = job.usage + ctx.usage, documents.get(ctx, document.id)
                documents.delete(ctx, document.id, version=document.version)
        job.stop_reason, job.answer = result.stop_reason, result.text.strip()
        if result.stop_reason == "done":
            job.notes += problems.doubts(result, -(-len(content) // PAGE_CHARS))
            return None if self.stopped else document.content
        if result.stop_reason == "budget":
            self._allowance.check()
        if not self.stopped:
            problems.stopped(job, order, result, error)
        return None

    async def on_model(
        self,
        ctx: RequestContext,
        request: ModelRequest,
        proceed: Callable[[ModelRequest], Awaitable[ModelReply]],
    ) -> ModelReply:
        self._allowance.check()
        watch, turn = _watch.get(ctx=ctx), ctx.usage.turns
        watch.job.doing = f"turn {turn}" if turn == 1 else f"turn {turn}, after {watch.job.doing}"
        reply = await proceed(request)
        watch.cost += reply.cost or 0
        watch.weigh(request, reply)
        self._allowance.charge(reply.cost or 0)
        return reply

    async def on_tool(
        self, ctx: RequestContext, call: ToolCall, proceed: Callable[[ToolCall], Awaitable[Message]]
    ) -> Message:
        watch = _watch.get(ctx=ctx)
        watch.job.doing = call.name
        result = await proceed(call)
        watch.rewritten |= call.name == "update_document" and not result.is_error
        return result
