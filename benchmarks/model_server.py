"""A streaming Chat Completions server on loopback, for a reply function such as W's.

`model_server.py` serves W, and `model_server.py ok` answers "ok" to anything.
"""

import asyncio
import json
import random
import socket
import sys
from contextlib import suppress

import workload
from aiohttp import web

USAGE = {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2}


def event(delta=None, finish=None, **more):
    choices = [] if delta is None else [{"index": 0, "delta": delta, "finish_reason": finish}]
    head = {"id": "chat", "object": "chat.completion.chunk", "created": 1, "model": "w"}
    return f"data: {json.dumps({**head, 'choices': choices, **more})}\n\n".encode()


def events(step):
    yield event({"role": "assistant", "content": ""})
    if isinstance(step, str):
        for start in range(0, len(step), 4):  # About a token.
            yield event({"content": step[start : start + 4]})
    else:
        for index, (call_id, name, arguments) in enumerate(step):
            call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": ""}}
            yield event({"tool_calls": [{"index": index, **call}]})
            yield event({"tool_calls": [{"index": index, "function": {"arguments": arguments}}]})
    yield event({}, "stop" if isinstance(step, str) else "tool_calls")
    yield event(usage=USAGE)
    yield b"data: [DONE]\n\n"


def text_of(content):
    return "".join(part["text"] for part in content) if isinstance(content, list) else content


async def serve(reply, *, port=0, resets=0.0):
    """Print the base URL, and serve until standard input ends. `resets` is a share of replies."""

    async def complete(request):
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        with suppress(ConnectionError):
            messages = (await request.json())["messages"]
            step = await reply([(m["role"], text_of(m.get("content"))) for m in messages])
            chunks = list(events(step))
            cut = random.randrange(len(chunks)) if random.random() < resets else None
            await response.prepare(request)
            for chunk in chunks[:cut]:
                await response.write(chunk)
            if cut is not None and request.transport:
                request.transport.abort()
        return response

    app = web.Application()
    app.router.add_post("/v1/chat/completions", complete)
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
    await runner.setup()
    listener = socket.create_server(("127.0.0.1", port))
    await web.SockSite(runner, listener, backlog=2048).start()
    print(f"http://127.0.0.1:{listener.getsockname()[1]}/v1", flush=True)
    await asyncio.to_thread(sys.stdin.read)
    await runner.cleanup()


async def ok(_):
    return "ok"


if __name__ == "__main__":
    asyncio.run(serve(ok if sys.argv[1:] == ["ok"] else workload.reply))
