"""The floor: a bare asyncio loop with pydantic validation, one ContextVar and frozen messages."""

import asyncio
import inspect
import json
import os
import sqlite3
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import NotRequired, TypedDict

from pydantic import TypeAdapter
from workload import TOOLS, reply

IMPORT = """
import asyncio, contextvars, dataclasses, typing
from pydantic import TypeAdapter
TypeAdapter(typing.TypedDict("add", {"a": int, "b": int}))
"""
active = ContextVar("document")


@dataclass(frozen=True, slots=True)
class Message:
    role: str
    text: str
    call_id: str = ""


async def read_doc() -> str:
    return active.get()


def validator(fn):
    fields = {
        name: each.annotation if each.default is each.empty else NotRequired[each.annotation]
        for name, each in inspect.signature(fn).parameters.items()
    }
    return TypeAdapter(TypedDict(fn.__name__, fields))


def scripted(tools=(read_doc, *TOOLS), start=lambda call: call):
    table = {}
    for fn in tools:
        awaitable = fn if inspect.iscoroutinefunction(fn) else partial(asyncio.to_thread, fn)
        table[fn.__name__] = awaitable, validator(fn)

    @start
    async def call(call_id, name, arguments):
        fn, adapter = table[name]
        return Message("tool", str(await fn(**adapter.validate_json(arguments))), call_id)

    async def run(prompt, document):
        token = active.set(document)
        try:
            history = (Message("user", prompt),)
            while not isinstance(step := await reply([(m.role, m.text) for m in history]), str):
                history += tuple(Message("assistant", name, call_id) for call_id, name, _ in step)
                history += tuple(await asyncio.gather(*(call(*each) for each in step)))
            return step
        finally:
            active.reset(token)

    return run


def eager():
    """As in ringfence, a call that never suspends makes no trip through the event loop."""
    task = partial(asyncio.Task, loop=asyncio.get_running_loop(), eager_start=True)
    return scripted(start=lambda call: lambda *each: task(call(*each)))


def sync_tools():
    def read_doc() -> str:
        return active.get()

    def add(a: int, b: int) -> int:
        return a + b

    return scripted([read_doc, add, *TOOLS[1:]])


def durable(path):
    """With the six commits that lose nothing: the prompt, each reply and each turn's results."""
    db = sqlite3.connect(path, isolation_level=None)
    db.execute("PRAGMA journal_mode=WAL")
    db.execute("CREATE TABLE journal(run, n, entry, PRIMARY KEY(run, n)) WITHOUT ROWID")
    table = {fn.__name__: (fn, validator(fn)) for fn in (read_doc, *TOOLS)}

    async def call(call_id, name, arguments):
        fn, adapter = table[name]
        return "tool", str(await fn(**adapter.validate_json(arguments))), call_id

    async def run(prompt, document):
        name, history = os.urandom(16).hex(), []

        def save(*messages):
            history.extend(messages)
            row = name, len(history), json.dumps(messages)
            db.execute("INSERT INTO journal VALUES (?, ?, ?)", row)

        active.set(document)
        save(("user", prompt, ""))
        while not isinstance(step := await reply([each[:2] for each in history]), str):
            save(*(("assistant", tool, call_id) for call_id, tool, _ in step))
            save(*await asyncio.gather(*(call(*each) for each in step)))
        save(("assistant", step, ""))
        return step

    return run
