"""An agent app as it was before ringfence, with five globals and a streaming loop of its own."""

import asyncio
from contextlib import contextmanager

_active_document = None
_active_model = None
_mcp_manager = None
_base_prompt = None
_runs = {}
TOKENS = {"token-a": "ada", "token-b": "bob"}


def authenticate(token):
    return TOKENS[token]


def set_active_document(id):
    global _active_document
    _active_document = id


def get_active_document():
    return _active_document


@contextmanager
def swap_global(name):
    global _active_model
    before, _active_model = _active_model, name
    try:
        yield
    finally:
        _active_model = before


def using_model(name):
    return swap_global(name)


def get_active_model():
    return _active_model


def get_mcp_manager():
    global _mcp_manager
    _mcp_manager = _mcp_manager or object()
    return _mcp_manager


def build_prompt(language):
    return f"Answer in {language}."


def base_prompt(language):
    global _base_prompt
    _base_prompt = _base_prompt or build_prompt(language)
    return _base_prompt


async def think():
    """Where the model would take its time."""
    await asyncio.sleep(0)


async def my_loop(prompt):
    document, model, language = prompt.split()
    yield base_prompt(language)
    await asyncio.to_thread(set_active_document, document)
    with using_model(model):
        await think()
        said = f"{get_active_model()} edited {get_active_document()}"
    assert get_mcp_manager() is get_mcp_manager()
    yield said


def spawn(work):
    return asyncio.create_task(work)


def start_run(id, prompt):
    pieces = []

    async def pump():
        async for piece in my_loop(prompt):
            pieces.append(piece)

    _runs[id] = pieces, spawn(pump())


async def follow_run(id):
    (pieces, task), shown = _runs[id], 0
    while shown < len(pieces) or not task.done():
        if shown < len(pieces):
            yield pieces[shown]
            shown += 1
        await asyncio.sleep(0)
    task.result()


async def chat(token, id, prompt):
    authenticate(token)
    start_run(id, prompt)
    async for piece in follow_run(id):
        yield piece


def nightly(prompt):
    """An entry that nobody has got round to converting."""

    async def run():
        return [piece async for piece in my_loop(prompt)]

    return asyncio.run(run())
