"""Documents as the application uses them."""

from __future__ import annotations

import builtins
from collections.abc import Awaitable, Callable

from ringfence._runtime.checks import check_limit
from ringfence.agent import Hook
from ringfence.context import RequestContext, RequestVar
from ringfence.context.inner import owner_of
from ringfence.documents.draft import Draft, active_draft, in_plan
from ringfence.documents.shelf import Document, DocumentInfo, Shelf, new_id
from ringfence.documents.tools import DocumentTools
from ringfence.errors import BusinessRuleViolation, ConflictError, LimitError, UsageError
from ringfence.models import ModelReply, ModelRequest
from ringfence.store import Store
from ringfence.tools import Tool

MAX_CHARS = 16 << 20
MAX_TITLE_CHARS = 4096
MAX_PAGE_CHARS = 90_000  # under the size at which the loop cuts a tool's result


class Documents(Hook):
    """Versioned texts, kept by owner. In `Agent(tools=[documents])` it is also a toolset.

    Every method is thread-safe, and sees only the documents of the context's owner. Another
    owner's id raises the same `NotFoundError` as one that does not exist.

    Args:
        store: Where they are kept.
        page_size: How many characters the model reads at a time.
        max_versions: How many earlier versions each document keeps.
        max_history_bytes: How much text, in UTF-8, those versions may hold in all.
    """

    def __init__(
        self,
        store: Store,
        *,
        page_size: int = 12_000,
        max_versions: int = 20,
        max_history_bytes: int = 32 << 20,
    ) -> None:
        if not isinstance(store, Store):
            raise UsageError("Documents takes a Store. Pass open_store(url), not the URL.")
        _check_number("page_size", page_size, 1)
        _check_number("max_versions", max_versions, 0)
        _check_number("max_history_bytes", max_history_bytes, 0)
        if page_size > MAX_PAGE_CHARS:
            raise UsageError(f"A page would be cut short. Use page_size={MAX_PAGE_CHARS} or less.")
        self._shelf = Shelf(store, max_versions, max_history_bytes)
        self._page_size = page_size
        # The latest long text that a context read, or each of its pages would load it whole.
        self._last = RequestVar[dict[Shelf | Draft, Document]]("ringfence.last_read", factory=dict)
        self._tools = DocumentTools(self, store, page_size)

    def create(self, ctx: RequestContext, title: str, content: str = "") -> Document:
        """Make a document of up to 16,777,216 characters. It does not become the active one."""
        owner, shelf = self._writable(ctx)
        _check_text("title", title, MAX_TITLE_CHARS)
        _check_text("content", content, MAX_CHARS)
        document = Document(new_id("doc"), title, content, 1)
        with ctx.bind():  # The store refuses a request from before its owner's erase.
            shelf.save(owner, document.id, content, 0, title)
        return document

    def get(self, ctx: RequestContext, id: str, *, version: int | None = None) -> Document:
        """Read the present version, or an earlier one that is still kept."""
        owner, shelf = self._readable(ctx)
        if version is not None:
            _check_number("version", version, 1)
        last = self._last.get(ctx=ctx)
        document = shelf.load(owner, id, version, last.get(shelf))
        if len(document.content) > self._page_size:
            last[shelf] = document
        return document

    def update(self, ctx: RequestContext, id: str, content: str, *, version: int) -> Document:
        """Replace the whole text of the version that you read.

        Raises:
            ConflictError: The document is no longer at `version`.
        """
        owner, shelf = self._writable(ctx)
        _check_text("content", content, MAX_CHARS)
        _check_number("version", version, 1)
        with ctx.bind():
            return Document(id, shelf.save(owner, id, content, version), content, version + 1)

    def edit(self, ctx: RequestContext, id: str, find: str, replace: str) -> Document:
        """Replace the one place where `find` occurs. Edits that race each other all land.

        Raises:
            BusinessRuleViolation: `find` is absent, or occurs more than once.
        """
        _check_text("find", find, MAX_CHARS)
        _check_text("replace", replace, MAX_CHARS)
        while True:
            document = self.get(ctx, id)
            content = _replaced(document.content, find, replace)
            try:
                return self.update(ctx, id, content, version=document.version)
            except ConflictError:
                continue  # Someone else's write landed, so this loop is never a standstill.

    def delete(self, ctx: RequestContext, id: str, *, version: int) -> None:
        """Remove a document and its history, if it is still at `version`."""
        owner, shelf = self._writable(ctx)
        _check_number("version", version, 1)
        shelf.save(owner, id, None, version)

    def list(
        self, ctx: RequestContext, *, after: str = "", limit: int = 100
    ) -> builtins.list[DocumentInfo]:
        """One page of documents, oldest first. Pass the last id as `after` for the next page."""
        owner, shelf = self._readable(ctx)
        return shelf.list(owner, after, limit)

    async def get_tools(self, ctx: RequestContext) -> tuple[Tool, ...]:
        """The six tools, which act on the active document of the context that calls them."""
        ctx.require_owner()
        return self._tools.all

    async def on_model(
        self,
        ctx: RequestContext,
        request: ModelRequest,
        proceed: Callable[[ModelRequest], Awaitable[ModelReply]],
    ) -> ModelReply:
        """Show the model the active document's first page, as marked data before the prompt."""
        return await self._tools.ask(ctx, request, proceed)

    def _readable(self, ctx: RequestContext) -> tuple[str, Shelf | Draft]:
        owner, draft = owner_of(ctx), active_draft.get(ctx=ctx)
        return owner, draft if draft and draft.store is self._shelf.store else self._shelf

    def _writable(self, ctx: RequestContext) -> tuple[str, Shelf | Draft]:
        owner, shelf = self._readable(ctx)
        if shelf is self._shelf and in_plan.get(ctx=ctx):
            raise BusinessRuleViolation(
                "This write comes from a plan's run, but cannot reach its draft. Write to the "
                "plan's own store, from the run's context or a child, not a fork or a snapshot."
            )
        return owner, shelf


def _replaced(content: str, find: str, replace: str) -> str:
    start = content.find(find)
    if start < 0:
        raise BusinessRuleViolation(
            "`find` is not in the document, so nothing was changed. Copy the text exactly."
        )
    if content.find(find, start + 1) >= 0:  # From the next character, since matches can overlap.
        raise BusinessRuleViolation(
            "`find` is ambiguous: it occurs more than once, so nothing was changed. "
            "Include more of the text around it."
        )
    return content[:start] + replace + content[start + len(find) :]


def _check_text(name: str, value: object, most: int) -> None:
    if not isinstance(value, str):
        raise UsageError(f"{name} is of type {type(value).__name__}. Give it as text.")
    if len(value) > most:
        raise LimitError(f"{name} has {len(value):,} characters. Keep it within {most:,}.")


def _check_number(name: str, value: object, least: int) -> None:
    check_limit(name, "missing" if value is None else value, least=least)
