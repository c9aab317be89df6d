"""A multi-user chat, whose agent edits the document beside it.

Run: python examples/chat/app.py [--model ollama:qwen3]
"""

import argparse
import asyncio
from contextlib import asynccontextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated
from urllib.parse import quote, unquote

import uvicorn
from cachetools import LRUCache
from fastapi import Body, Depends, FastAPI, Header, HTTPException, Response
from fastapi.requests import HTTPConnection
from fastapi.responses import FileResponse, JSONResponse, StreamingResponse

from ringfence import (
    Agent,
    Budget,
    Conversation,
    RequestContext,
    RunRegistry,
    ToolCall,
    current_context,
)
from ringfence.agent import RunHandle
from ringfence.documents import Document, Documents
from ringfence.errors import ConflictError, LimitError, NotFoundError, UsageError
from ringfence.integrations import ASGIMiddleware, server_sent_events
from ringfence.models import Message, Model, ModelRequest, ScriptedModel
from ringfence.store import open_store

STATUSES = ((UsageError, 400), (NotFoundError, 404), (ConflictError, 409), (LimitError, 429))
HEADING = "## Notes\n"


def request_for(scope) -> RequestContext:
    # The cookie is taken on trust. Put your own authentication here before you deploy this.
    owner = unquote(HTTPConnection(scope).cookies.get("user", "")) or None
    return RequestContext(owner=owner, budget=Budget(max_turns=20, timeout=300))


async def signed_in() -> RequestContext:
    if (ctx := current_context()).owner is None:
        raise HTTPException(401, "Sign in first.")
    return ctx


Ctx = Annotated[RequestContext, Depends(signed_in)]


@dataclass(frozen=True)
class Turn:
    """A user's latest run, with what a reloaded page needs in order to join it."""

    run: RunHandle
    prompt: str
    earlier: int  # How many messages came before it.


def create_app(database: str, model: Model | str) -> FastAPI:
    store = open_store(database)
    documents, registry = Documents(store), RunRegistry()
    agent = Agent(
        "Help with the user's document. Edit it when asked.", tools=[documents], model=model
    )
    # Used only on the event loop, so it needs no lock.
    turns: LRUCache[str, Turn] = LRUCache(10_000)

    @asynccontextmanager
    async def lifespan(app):
        with store:
            async with agent, registry:
                yield

    app = FastAPI(lifespan=lifespan)
    app.add_middleware(ASGIMiddleware, context=request_for)
    for kind, status in STATUSES:
        app.add_exception_handler(kind, lambda _, e, s=status: JSONResponse({"detail": str(e)}, s))

    def load(ctx: RequestContext) -> tuple[Document, tuple[Message, ...]]:
        """The document that the user's chat is on, and its messages."""
        messages, active = (), None
        with suppress(NotFoundError):
            conversation = Conversation.load(ctx, store, "chat")
            messages, active = conversation.messages, conversation.document
        if active is None and not documents.list(ctx, limit=1):
            documents.create(ctx, "Notebook", f"# {ctx.owner}'s notebook\n\n{HEADING}")
        return documents.get(ctx, active or documents.list(ctx, limit=1)[0].id), messages

    def going_on(ctx: RequestContext) -> Turn | None:
        turn = turns.get(ctx.owner)
        return turn if turn and not turn.run.done else None

    @app.get("/")
    async def page():
        return FileResponse(Path(__file__).with_name("index.html"))

    @app.post("/api/sign-in")
    async def sign_in(
        name: Annotated[str, Body(embed=True, pattern=r"^[\w-]{1,40}$")], response: Response
    ):
        response.set_cookie("user", quote(name), httponly=True, samesite="strict")

    @app.post("/api/sign-out")
    async def sign_out(response: Response):
        response.delete_cookie("user")

    @app.get("/api/state")
    async def state(ctx: Ctx):
        turn = going_on(ctx)  # Asked first: a run that ends meanwhile can still be replayed.
        document, messages = await store.call(load, ctx)
        return {
            "user": ctx.owner,
            "document": asdict(document),
            "messages": [
                {"role": m.role, "text": m.content, "tools": [call.name for call in m.tool_calls]}
                for m in messages[: turn and turn.earlier]
                if m.role != "tool"
            ],
            "run": turn and {"id": turn.run.id, "prompt": turn.prompt},
        }

    @app.put("/api/documents/{id}")
    def save(ctx: Ctx, id: str, content: Annotated[str, Body()], version: Annotated[int, Body()]):
        return asdict(documents.update(ctx, id, content, version=version))

    @app.post("/api/runs")
    async def start(ctx: Ctx, prompt: Annotated[str, Body(embed=True, max_length=10_000)]):
        document, messages = await store.call(load, ctx)
        if going_on(ctx):  # No await from here on, so two tabs cannot both pass.
            raise HTTPException(409, "The agent is still working. Wait for it, or stop it.")
        ctx.document = document.id
        run = registry.start(agent, prompt, conversation=Conversation(store, "chat"))
        turns[ctx.owner] = Turn(run, prompt, len(messages))
        return {"id": run.id, "prompt": prompt}

    @app.get("/api/runs/{id}/events")
    async def follow(ctx: Ctx, id: str, last_event_id: Annotated[str | None, Header()] = None):
        return StreamingResponse(
            server_sent_events(ctx, registry, id, last_event_id=last_event_id),
            media_type="text/event-stream",
            headers={"Cache-Control": "no-store", "X-Accel-Buffering": "no"},
        )

    @app.delete("/api/runs/{id}")
    async def stop(ctx: Ctx, id: str):
        registry.cancel(ctx, id)

    return app


def note_taker(pause=lambda: asyncio.sleep(0.15)) -> ScriptedModel:
    """Stands in for a model: it adds each message to the notes, and answers word by word."""

    def add_note(request: ModelRequest) -> ToolCall:
        note = request.messages[-1].content
        return ToolCall("edit_document", {"find": HEADING, "replace": f"{HEADING}- {note}\n"})

    async def answer(request: ModelRequest) -> str:
        text = "I added that to your notes. Reload the page while I write, and I carry on."
        if request.messages[-1].is_error:
            text = f"I am only a script, and need exactly one line that says {HEADING.strip()}"
        for word in text.split():
            await request.emit("text", f"{word} ")
            await pause()
        return text

    return ScriptedModel([add_note, answer])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="A multi-user chat beside a document.")
    parser.add_argument("--model", help="such as ollama:qwen3 (default: a script)")
    parser.add_argument("--database", default="sqlite:///chat.db")
    parser.add_argument("--port", type=int, default=8000)
    options = parser.parse_args()
    app = create_app(options.database, options.model or note_taker())
    uvicorn.run(app, port=options.port, timeout_graceful_shutdown=3)
