"""Each owner's memory, and how an agent uses it."""

from __future__ import annotations

from asyncio import to_thread
from collections.abc import Awaitable, Callable
from dataclasses import replace
from itertools import islice
from math import ceil
from typing import Any, Literal

from ringfence._runtime.checks import check_limit
from ringfence.agent import Agent, Hook, RunResult
from ringfence.agent.inner import spec
from ringfence.context import RequestContext, RequestVar
from ringfence.errors import LimitError, ModelError, ToolError, UsageError
from ringfence.memory.recall import HITS, entry, matches
from ringfence.memory.search import search, words_of
from ringfence.memory.shelf import PAGE, Shelf
from ringfence.memory.shelves import Shelves
from ringfence.memory.window import Bookmark, Cutter, Mark, Window, estimate_tokens
from ringfence.models import Message, ModelReply, ModelRequest
from ringfence.models.thinking import ask_with_prefix
from ringfence.store import Store
from ringfence.store.inner import on_erase
from ringfence.store.memory import MemoryStore
from ringfence.tools import Tool

MAX_KEY_CHARS = 200
MAX_TEXT_CHARS = 1_000_000
NOTE = "Earlier messages were moved to memory. Use the recall tool to find them."


class TieredMemory(Hook):
    """Texts by owner and key, in a hot, a warm and a cold tier.

    A write is in the store, the cold tier, before it returns. The other two keep the most recently
    used entries in this process. With `Agent(memory=...)`, old turns and oversized tool results
    move here from the prompt, and the model gets a `recall` tool.

    Args:
        store: The cold tier.
        hot_tokens: The size of each owner's hot tier, and of an agent's prompt.
        warm_entries: The size of each owner's warm tier.
        cold_entries: The most entries that one owner can have.
        max_chars: The most that this object keeps in the process, for all owners together.
        count_tokens: Measures a text. By default a token is four bytes of UTF-8.
    """

    def __init__(
        self,
        store: Store,
        *,
        hot_tokens: int = 8000,
        warm_entries: int = 500,
        cold_entries: int = 100_000,
        max_chars: int = 64_000_000,
        count_tokens: Callable[[str], float] = estimate_tokens,
    ) -> None:
        if not isinstance(store, Store):
            raise UsageError("TieredMemory takes a store. Make one with open_store('memory:').")
        if not callable(count_tokens):
            raise UsageError("count_tokens must be a function from a text to a number.")
        check_limit("hot_tokens", hot_tokens or 0, least=1)
        check_limit("warm_entries", warm_entries or 0, least=1)
        check_limit("cold_entries", cold_entries or 0, least=1)
        check_limit("max_chars", max_chars or 0, least=1)
        self._store = store
        self._cutter = Cutter(hot_tokens, lambda text: ceil(count_tokens(text)))
        self._tools = (Tool(self._recall, name="recall"),)
        limits, count = (hot_tokens, warm_entries, cold_entries), self._cutter.count
        self._shelves = Shelves(max_chars, lambda owner: Shelf(store, owner, limits, count))
        # A run keeps to the smaller budget that its model was found to need.
        self._narrowed = RequestVar[list[Cutter]]("ringfence.memory_budget", factory=list)
        on_erase(store, self._shelves, Shelves.forget)

    def write(self, ctx: RequestContext, key: str, text: str) -> None:
        """Add or replace an entry, of up to 1,000,000 characters. It starts hot.

        Raises:
            LimitError: The text is too long, or the owner has `cold_entries` entries.
        """
        if not isinstance(text, str):
            raise UsageError(f"Memory holds text, not {type(text).__name__}. Convert it first.")
        if len(text) > MAX_TEXT_CHARS:
            raise LimitError(f"The text is over {MAX_TEXT_CHARS:,} characters. Split it.")
        # Bound, since the store refuses a request from before its owner's erase.
        with self._shelves.of(ctx) as shelf, ctx.bind():
            shelf.write({_checked(key): text})

    def read(self, ctx: RequestContext, key: str) -> str | None:
        """An entry's text, or `None`. It becomes hot."""
        with self._shelves.of(ctx) as shelf:
            shelf.refresh()
            return shelf.read(_checked(key))

    def search(self, ctx: RequestContext, query: str, *, limit: int = 5) -> list[tuple[str, str]]:
        """The keys and texts that best match the query's words, best first. They become hot."""
        check_limit("limit", limit or 0, least=1)
        if not isinstance(query, str):
            raise UsageError(f"The query is {query!r:.40}. Give the words to look for, as text.")
        with self._shelves.of(ctx) as shelf:
            shelf.refresh()
            keys = search(shelf, words, limit) if (words := words_of(query)) else []
            # The best is read last, which leaves it the most recently used.
            found = [(key, shelf.read(key)) for key in reversed(keys)]
            return [(key, text) for key, text in reversed(found) if text is not None]

    def locate(self, ctx: RequestContext, key: str) -> Literal["hot", "warm", "cold"] | None:
        """The highest tier that holds an entry. It does not move."""
        with self._shelves.of(ctx) as shelf:
            shelf.refresh()
            return shelf.locate(_checked(key))

    def delete(self, ctx: RequestContext, key: str) -> None:
        """Remove an entry from every tier."""
        with self._shelves.of(ctx) as shelf, ctx.bind():
            shelf.write({_checked(key): None})

    def clear(self, ctx: RequestContext) -> None:
        """Remove all of this owner's entries from every tier."""
        with self._shelves.of(ctx) as shelf:
            entries = shelf.cold()
            while page := [key for key, *_ in islice(entries, PAGE)]:
                shelf.write(dict.fromkeys(page))
            shelf.flush()

    def flush(self) -> None:
        """Empty every owner's hot and warm tiers, so that the next reads come from the store."""
        self._shelves.forget()

    async def get_tools(self, ctx: RequestContext) -> tuple[Tool, ...]:
        """The `recall` tool."""
        return self._tools

    async def on_run(
        self,
        ctx: RequestContext,
        agent: Agent[Any],
        prompt: Message,
        proceed: Callable[[Message], Awaitable[RunResult[Any]]],
    ) -> RunResult[Any]:
        """Refuse to run inside a toolset, which would take what is cut here for seen."""
        hooks = spec(agent).on_model
        outer = hooks[: hooks.index(self.on_model)]
        if any(getattr(step, "__self__", None) in spec(agent).sources for step in outer):
            raise UsageError("A TieredMemory is among the tools. Pass it as Agent(memory=...).")
        return await proceed(prompt)

    async def on_model(
        self,
        ctx: RequestContext,
        request: ModelRequest,
        proceed: Callable[[ModelRequest], Awaitable[ModelReply]],
    ) -> ModelReply:
        """Archive what does not fit, and pass on the rest. If that is too long, pass on less."""
        narrowed = self._narrowed.get(ctx=ctx)
        window, asked = await self._trimmed(ctx, request, (narrowed or [self._cutter])[-1])
        while True:
            try:
                prefix = window.mark.key + "!" * len(narrowed)
                return await ask_with_prefix("ringfence.memory", prefix, asked, proceed)
            except ModelError as error:
                if error.code != "too_long":
                    raise
                before = window.tokens
                narrowed.append(replace(self._cutter, hot=max(before // 2, 1)))
                window, asked = await self._trimmed(ctx, request, narrowed[-1])
                if window.tokens >= before:
                    raise

    async def _trimmed(
        self, ctx: RequestContext, request: ModelRequest, cutter: Cutter
    ) -> tuple[Window, ModelRequest]:
        history, mark, saved = request.messages, Mark(), frozenset[str]()
        name = ctx.require_owner(), id(history[0] if history else None), cutter.hot
        known = self._shelves.find(name)
        if (
            isinstance(known, Bookmark)
            and known.mark.index < len(history)
            and history[known.anchor_index] is known.anchor
        ):
            mark, saved = known.mark, known.results
        noted = f"{request.instructions}\n\n{NOTE}".lstrip()
        window = cutter.window(history, mark, noted)
        if window.left or not saved.issuperset(window.results):
            await self._store.call(self._archive, ctx, window)
            # Not a reply, since a model may give the same object to many runs.
            at = window.mark.index
            at = next((i for i in range(at, 0, -1) if history[i].role != "assistant"), 0)
            bookmark = Bookmark(window.mark, history[at], at, frozenset(window.results))
            self._shelves.keep(name, bookmark)
        instructions = noted if window.mark.index else request.instructions
        return window, replace(request, instructions=instructions, messages=window.messages)

    def _archive(self, ctx: RequestContext, window: Window) -> None:
        with self._shelves.of(ctx) as shelf:
            # Steps are saved in order, and a key stands for all before it, so one found is enough.
            start = len(window.left)
            while start and not shelf.stored(window.left[start - 1][0]):
                start -= 1
            for at in range(start, len(window.left), PAGE):
                batch = window.left[at : at + PAGE]
                shelf.write({key: text for _, entries in batch for key, text in entries.items()})
            if new := {k: text for k, text in window.results.items() if not shelf.stored(k)}:
                shelf.write(new)

    async def _recall(
        self, ctx: RequestContext, query: str = "", key: str = "", offset: int = 0
    ) -> str:
        """Find earlier messages and tool results that are no longer shown.

        Args:
            query: Words to search for.
            key: Read this entry, in place of a search.
            offset: The character at which to start reading it.
        """
        if key:
            text = await self._store.call(self.read, ctx, key[:MAX_KEY_CHARS])
            if text is None:
                raise ToolError(f"There is no entry {key!r:.80}. Search with a query.")
            return entry(self._cutter, key, text, offset)
        if not (words := words_of(query)):
            raise ToolError("Give a query with some words in it, or a key.")
        with self._shelves.of(ctx) as shelf:
            line = shelf.recalls.get()
            place = await line.enter(None)
            try:
                # The memory store would make the call on the event loop, and a search can be long.
                call: Any = to_thread if isinstance(self._store, MemoryStore) else self._store.call
                hits = await call(self.search, ctx, query, limit=HITS)
            finally:
                line.leave(place)
        return matches(self._cutter, hits, words)


def _checked(key: str) -> str:
    if not (isinstance(key, str) and 0 < len(key) <= MAX_KEY_CHARS):
        raise UsageError(f"The key is {key!r:.40}. Use 1 to {MAX_KEY_CHARS} characters of text.")
    return key
