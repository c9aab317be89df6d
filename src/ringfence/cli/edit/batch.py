"""One agent loop for each file, all on one `Agent`."""

import asyncio
import os
import re
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from ringfence import Agent, Hook, Message, RequestContext, RequestVar, RunResult, ToolCall, Usage
from ringfence.cli.files import disk
from ringfence.cli.files.targets import Target
from ringfence.cli.files.text import NotTextError, Text, decode, unified
from ringfence.documents import Documents
from ringfence.errors import ModelError, RingfenceError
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

Status = Literal["written", "changed", "unchanged", "skipped", "failed", "cancelled"]


@dataclass(slots=True)
class Job:
    """One file's progress and outcome. It counts as cancelled until it has ended otherwise."""

    target: Target
    status: Status = "cancelled"
    doing: str | None = None
    error: str | None = None
    model_error: ModelError | None = None
    notes: list[str] = field(default_factory=list)
    encoding: str | None = None
    diff: str = ""
    answer: str = ""
    stop_reason: str | None = None
    usage: Usage = field(default_factory=Usage)
    seconds: float = 0.0


_job = RequestVar[Job]("ringfence.cli.job")


class _Watcher(Hook):
    async def on_model(
        self,
        ctx: RequestContext,
        request: ModelRequest,
        proceed: Callable[[ModelRequest], Awaitable[ModelReply]],
    ) -> ModelReply:
        job, turn = _job.get(ctx=ctx), ctx.usage.turns
        job.doing = f"turn {turn}" if turn == 1 else f"turn {turn}, after {job.doing}"
        return await proceed(request)

    async def on_tool(
        self, ctx: RequestContext, call: ToolCall, proceed: Callable[[ToolCall], Awaitable[Message]]
    ) -> Message:
        _job.get(ctx=ctx).doing = call.name
        return await proceed(call)


class Batch:
    """Carries out one prompt on many files."""

    def __init__(
        self,
        prompt: str,
        model: Model,
        *,
        settings: ModelSettings | None,
        toolsets: Sequence[Toolset],
        write: bool,
        encoding: str | None,
    ) -> None:
        self._prompt, self._write, self._encoding = prompt, write, encoding
        self._documents = Documents(open_store("memory:"), page_size=PAGE_CHARS, max_versions=0)
        self._agent = Agent(
            _INSTRUCTIONS,
            tools=[self._documents, *toolsets],
            tool_filter=lambda ctx, tool: tool.name not in _OTHER_FILES,
            model=model,
            settings=settings,
            max_turns=MAX_TURNS,
            hooks=[_Watcher()],
        )
        self._loops: set[RequestContext] = set()
        self._stopped = False

    async def run(self, jobs: Sequence[Job], at_once: int, on_end: Callable[[Job], None]) -> None:
        """Fill in each job's outcome. A file is in memory only while its job runs."""

        async def work(waiting: Iterator[Job]) -> None:
            for job in waiting:
                if self._stopped:
                    break
                await self._attempt(job)
                on_end(job)

        waiting = iter(jobs)
        await asyncio.gather(*(work(waiting) for _ in jobs[:at_once]))

    def stop(self) -> None:
        """End every loop. No task is cancelled, so a write under way finishes and is reported."""
        self._stopped = True
        for loop in tuple(self._loops):
            loop.close()

    async def _attempt(self, job: Job) -> None:
        if job.target.error:
            job.status, job.error = "failed", job.target.error
            return
        started, job.doing = time.monotonic(), "reading"
        try:
            await self._edit(job)
        except Exception as error:  # Whatever it is, the other files go on.
            passed_over = isinstance(error, NotTextError) and not job.target.named
            job.status, job.error = "skipped" if passed_over else "failed", _explained(error)
            if isinstance(error, ModelError):
                job.model_error, job.stop_reason = error, "error"
        job.doing, job.seconds = None, time.monotonic() - started

    async def _edit(self, job: Job) -> None:
        path = os.path.realpath(job.target.name)  # noqa: ASYNC240
        data, text = await asyncio.to_thread(self._load, path)
        job.encoding = text.encoding
        if text.guessed:
            job.notes.append(f"Read as {text.encoding}. If that is wrong, pass --encoding.")
        edited = None if self._stopped else await self._converse(job, text)
        if edited is not None:
            job.doing = "writing" if self._write else "comparing"
            await asyncio.to_thread(self._save, job, path, data, text, edited)

    def _load(self, path: str) -> tuple[bytes, Text]:
        data = disk.read(path)
        text = decode(data, self._encoding)
        if self._write:
            disk.check_writable(path)  # Now, before the model is paid.
        return data, text

    async def _converse(self, job: Job, text: Text) -> str | None:
        """The text as the loop left it, unless the loop stopped short."""
        documents, content = self._documents, text.plain
        # A request and an owner for each file, so that not even a perRequest MCP server is shared.
        async with RequestContext(owner=f"file-{id(job)}", values={_job: job}) as ctx:
            document = documents.create(ctx, job.target.name, content)
            loop = ctx.child(document=document.id)
            self._loops.add(loop)
            try:
                result = await self._agent.run(self._prompt, ctx=loop)
            finally:
                self._loops.remove(loop)
                job.usage, document = ctx.usage, documents.get(ctx, document.id)
                documents.delete(ctx, document.id, version=document.version)
        job.stop_reason, job.answer = result.stop_reason, result.text.strip()
        if self._stopped:
            return None
        if result.stop_reason != "done":
            why = {
                "max_turns": f"The model was still at work after {MAX_TURNS} turns",
                "length": "The model's reply was cut off by its token limit",
            }.get(result.stop_reason, "The run stopped short")
            job.status, job.error = "failed", f"{why}, so no edit was kept. Ask for less at once."
            return None
        job.notes += _doubts(result, -(-len(content) // PAGE_CHARS))
        rewritten = any(c.name == "update_document" and c.status == "ok" for c in ctx.calls)
        return text.settled(document.content, rewritten=rewritten)

    def _save(self, job: Job, path: str, data: bytes, text: Text, edited: str) -> None:
        job.diff = unified(job.target.name, text.plain, edited)
        if not job.diff:
            job.status = "unchanged"
            return
        new = text.encode(edited)  # Also without --write, which then shows what would fail.
        if self._write:
            disk.replace(path, data, new)
        job.status = "written" if self._write else "changed"


def _doubts(result: RunResult[Any], pages: int) -> Iterator[str]:
    """What a model's own account of its work may leave out."""
    failed = {m.tool_call_id: m.content for m in result.messages if m.is_error}
    if failed:
        last = [*failed.values()][-1]
        yield f"Failed tool calls: {len(failed)}. The last: {last[:200]}"
    seen = {"1"} | {
        str(call.arguments.get("page", 1))
        for message in result.messages
        for call in message.tool_calls
        if call.name == "read_document" and call.id not in failed
        if not isinstance(call.arguments, str)
    }
    if len(seen) < pages:
        yield f"The model read only {len(seen):,} of the file's {pages:,} pages."


def _explained(error: Exception) -> str:
    if isinstance(error, ModelError):  # Without the class's name, and the socket's own account.
        text = re.sub(r"^\w+\(.*? at (\S+)\) ", r"The model at \1 ", str(error))
        return re.sub(r": Cannot connect to host \S+ ssl:.*\]", "", text)
    if isinstance(error, RingfenceError):
        return str(error)
    if isinstance(error, FileNotFoundError | NotADirectoryError):
        return "There is no such file. Check its name."
    if isinstance(error, OSError):
        return f"{error.strerror or error}. Check the file's permissions, and its disk."
    return f"Unexpected {type(error).__name__}: {error}. Please report this."
