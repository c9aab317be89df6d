"""A multi-user chat, whose agent edits the document beside it.

Run: python examples/chat/app.py [--model ollama:qwen3]
"""

import argparse
import asyncio
import json
import unicodedata
from contextlib import asynccontextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from threading import Lock
from typing import Annotated
from urllib.parse import quote, unquote

import uvicorn
from fastapi import Body, Depends, FastAPI, Header, HTTPException, Response
from fastapi.requests import HTTPConnection
from fastapi.responses import JSONResponse, StreamingResponse
from fastapi.staticfiles import StaticFiles

from ringfence import (
    Agent,
    Budget,
    Conversation,
    RequestContext,
    RequestVar,
    ToolCall,
    current_context,
    errors,
    tool,
)
from ringfence.documents import Documents
from ringfence.durable import DurableRuns
from ringfence.integrations import ASGIMiddleware, server_sent_events
from ringfence.limits import Quota
from ringfence.models import Message, Model, ModelRequest, Price, ScriptedModel
from ringfence.store import Write, open_store

STATUSES = (
    (errors.UsageError, 400),
    (errors.NotFoundError, 404),
    (errors.ConflictError, 409),
    (errors.LimitError, 429),
)
HEADING = "## Notes\n"
LISTED = 1000
Text = Annotated[str, Body(embed=True)]
on_screen = RequestVar("on_screen", default="", portable=True)


async def signed_in(user: str | None = None) -> RequestContext:
    """All tabs share the cookie, so each also says whom it shows, as `?user=`."""
    ctx = current_context()
    if user is not None and user != ctx.owner:
        raise HTTPException(401, f"{user} is no longer signed in, so this tab is out of date.")
    if ctx.owner is None:
        raise HTTPException(401, "Sign in first.")
    return ctx


Ctx = Annotated[RequestContext, Depends(signed_in)]


def create_app(
    database: str,
    model: Model | str,
    *,
    max_cost: float | None = None,
    max_tokens: int = 1_000_000,
    timeout: float = 300,
) -> FastAPI:
    store = open_store(database)
    documents, first_document = Documents(store), Lock()
    quota = Quota(store, per="day", max_cost=max_cost, max_tokens=max_tokens)
    budget = Budget(max_turns=20, timeout=timeout)

    def request_for(scope) -> RequestContext:
        # The cookie is taken on trust. Put your own authentication here before you deploy this.
        owner = unquote(HTTPConnection(scope).cookies.get("user", "")) or None
        return RequestContext(owner=owner, budget=budget, quota=quota if owner else None)

    def request_of_run(snapshot) -> RequestContext:
        ctx = RequestContext.restore(snapshot, quota=quota)
        # A run starts on the document that the user sees, not on one that the last run opened.
        ctx.document = on_screen.get(ctx=ctx) or ctx.document
        on_screen.set("", ctx=ctx)
        return ctx

    @tool(needs_approval=True)
    def delete_document(ctx: RequestContext, title: str) -> str:
        """Delete the document with this title, for good."""
        found = [info.id for info in documents.list(ctx, limit=LISTED) if info.title == title]
        if len(found) != 1:
            raise errors.ToolError(f"{len(found)} documents have that title, so none was deleted.")
        documents.delete(ctx, found[0], version=documents.get(ctx, found[0]).version)
        return "Deleted."

    instructions = "Help with the user's document. Edit it when asked."
    agent = Agent(instructions, tools=[documents, delete_document], model=model, name="chat")
    runs = DurableRuns(store, [agent], lease=5, context=request_of_run)

    @asynccontextmanager
    async def lifespan(app):
        with store:
            async with agent, runs:
                yield

    app = FastAPI(lifespan=lifespan)
    app.add_middleware(ASGIMiddleware, context=request_for)
    for kind, status in STATUSES:
        app.add_exception_handler(kind, lambda _, e, s=status: JSONResponse({"detail": str(e)}, s))

    def desk(ctx: RequestContext, chat: str = "", document: str = "") -> dict:
        """The user's chats and documents, with one of each opened."""
        titles = {r.id: r.data["title"] for r in store.list(ctx.owner, "title", limit=LISTED)}
        chats = {c.id: c for c in Conversation.list(ctx, store, limit=LISTED)}
        chat = chat or max(chats, default="chat")
        opened = chats.get(chat) or Conversation()
        with first_document:
            if not (listed := documents.list(ctx, limit=LISTED)):
                notes = f"# {ctx.owner}'s notebook\n\n{HEADING}"
                listed = [documents.create(ctx, "Notebook", notes)]
        ids = [info.id for info in listed]
        document = next(id for id in (document, opened.document, ids[0]) if id in ids)
        return {
            "user": ctx.owner,
            "chat": chat,
            "chats": [{"id": id, "title": titles.get(id, "Chat")} for id in reversed(chats)],
            "messages": opened.messages,
            "document": asdict(documents.get(ctx, document)),
            "documents": [{"id": info.id, "title": info.title} for info in listed],
        }

    @app.post("/api/sign-in")
    async def sign_in(name: Text, response: Response):
        name = unicodedata.normalize("NFC", " ".join(name.split()))
        if not (0 < len(name) <= 40 and name.isprintable()):
            raise HTTPException(422, "Give a name of 1 to 40 visible characters.")
        response.set_cookie("user", quote(name, safe=""), httponly=True, samesite="strict")

    @app.post("/api/sign-out")
    async def sign_out(ctx: Ctx, response: Response):
        response.delete_cookie("user")

    @app.get("/api/state")
    async def state(ctx: Ctx, chat: str = "", document: str = ""):
        state = await store.call(desk, ctx, chat, document)
        latest = {}  # The newest run of each chat that has a recent one, or one under way.
        for status in (None, "queued", "running", "waiting"):
            for run in await runs.list(ctx, status=status, limit=100 if status else 10):
                latest.setdefault(run.conversation, run)
        for listed in state["chats"]:
            listed["status"] = latest[listed["id"]].status if listed["id"] in latest else "ended"
        state["run"] = state["ended"] = state["failed"] = None
        if run := latest.get(state["chat"]):
            about = {"id": run.id, "prompt": run.prompt}
            if run.result is None:
                state["run"] = about | {"pending": [asdict(call) for call in run.pending]}
            else:  # It may have ended since the chat was read.
                state["messages"] = run.result.messages
                state["ended"] = {"id": run.id, "document": run.result.document}
                state["failed"] = run.result.problem and about | asdict(run.result.problem)
        state["messages"] = for_the_page(state["messages"])
        spent = await quota.spent(ctx)
        state["spent"] = {"cost": spent.cost, "tokens": spent.input_tokens + spent.output_tokens}
        state["limit"] = {"cost": max_cost, "tokens": max_tokens}
        # As ASCII, since a model may write half of a character, which UTF-8 cannot hold.
        return Response(json.dumps(state), 200, {"Cache-Control": "no-store"}, "application/json")

    @app.post("/api/documents")
    def create(ctx: Ctx, title: Text, content: Text = ""):
        return asdict(documents.create(ctx, title, content or f"# {title}\n\n{HEADING}"))

    @app.put("/api/documents/{id}")
    def save(ctx: Ctx, id: str, content: Text, version: Annotated[int, Body()]):
        return asdict(documents.update(ctx, id, content, version=version))

    @app.post("/api/runs")
    async def start(
        ctx: Ctx, prompt: Text, chat: Text = "chat", document: Text = "", id: Text = ""
    ):
        """Sending the same `id` again, after a lost reply, starts nothing more."""
        if not 0 < len(prompt.strip()) <= len(prompt) <= 10_000:
            raise HTTPException(422, "Write a message of 1 to 10,000 characters.")
        on_screen.set((await store.call(desk, ctx, chat, document))["document"]["id"])
        run = await runs.start(
            ctx, agent, prompt, conversation=chat, id=id or None, if_busy="refuse"
        )
        with suppress(errors.ConflictError):  # The first message names the chat.
            await store.call(
                store.write, ctx.owner, Write("title", chat, {"title": prompt[:80]}, 0)
            )
        return {"id": run.id, "prompt": prompt}

    @app.get("/api/runs/{id}/events")
    def follow(ctx: Ctx, id: str, last_event_id: Annotated[str | None, Header()] = None):
        return StreamingResponse(
            server_sent_events(ctx, runs, id, last_event_id=last_event_id),
            media_type="text/event-stream",
            headers={"Cache-Control": "no-store", "X-Accel-Buffering": "no"},
        )

    @app.post("/api/runs/{id}/decisions")
    async def decide(ctx: Ctx, id: str, call: Text, approve: Annotated[bool, Body()]):
        await runs.decide(ctx, id, call, approve=approve)

    @app.delete("/api/runs/{id}")
    async def stop(ctx: Ctx, id: str):
        await runs.cancel(ctx, id)

    app.mount("/", StaticFiles(directory=Path(__file__).with_name("static"), html=True))
    return app


def for_the_page(messages: tuple[Message, ...]) -> list[dict]:
    """Each message, with the tools that it called and the error of each, if it had one."""
    shown = []
    for m in messages:
        if m.role == "tool":
            shown[-1]["errors"].append(m.content if m.is_error else None)
        else:
            calls = {"tools": [call.name for call in m.tool_calls], "errors": []}
            shown.append({"role": m.role, "text": m.content, "cut": m.is_error, **calls})
    return shown


def note_taker(pause=lambda: asyncio.sleep(0.15)) -> ScriptedModel:
    """Stands in for a model: it adds each message to the notes, or obeys "Delete TITLE"."""

    def act(request: ModelRequest) -> ToolCall:
        note = request.messages[-1].content
        if note.lower().startswith("delete "):
            return ToolCall("delete_document", {"title": note[7:].strip()})
        return ToolCall("edit_document", {"find": HEADING, "replace": f"{HEADING}- {note}\n"})

    async def answer(request: ModelRequest) -> str:
        *_, asked, result = request.messages
        text = "I added that to your notes. Reload the page while I write, and I carry on."
        if asked.tool_calls[0].name == "delete_document":
            text = "I deleted nothing." if result.is_error else "I deleted it."
        elif result.is_error:
            text = f"I am only a script, and need exactly one line that says {HEADING.strip()}"
        for word in text.split():
            await request.emit("text", f"{word} ")
            await pause()
        return text

    return ScriptedModel([act, answer], price=Price(input=2, output=8))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="A multi-user chat beside a document.")
    parser.add_argument("--model", help="such as ollama:qwen3 (default: a script)")
    parser.add_argument("--database", default="sqlite:///chat.db")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--max-cost", type=float, help="US dollars a day for each user")
    parser.add_argument("--max-tokens", type=int, default=1_000_000, help="a day for each user")
    parser.add_argument("--timeout", type=float, default=300, help="seconds for one answer")
    options = vars(parser.parse_args())
    port, options["model"] = options.pop("port"), options["model"] or note_taker()
    try:
        app = create_app(**options)
    except errors.RingfenceError as error:
        parser.error(str(error))
    uvicorn.run(app, port=port, timeout_graceful_shutdown=3, access_log=False)
