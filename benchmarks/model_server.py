"""A streaming model server on loopback, in four formats, for a reply function such as W's.

`model_server.py` serves W, and `model_server.py ok` answers "ok" to anything.
"""

import asyncio
import json
import random
import socket
import sys
from contextlib import suppress
from itertools import count

import workload
from aiohttp import web

USAGE = {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2}


def event(delta=None, finish=None, **more):
    choices = [] if delta is None else [{"index": 0, "delta": delta, "finish_reason": finish}]
    head = {"id": "chat", "object": "chat.completion.chunk", "created": 1, "model": "w"}
    return f"data: {json.dumps({**head, 'choices': choices, **more})}\n\n".encode()


def pieces(text):
    return (text[start : start + 4] for start in range(0, len(text), 4))  # About a token each.


def named(kind, **fields):
    return f"event: {kind}\ndata: {json.dumps({'type': kind, **fields})}\n\n".encode()


def chat(step):
    yield event({"role": "assistant", "content": ""})
    if isinstance(step, str):
        yield from (event({"content": piece}) for piece in pieces(step))
    else:
        for index, (call_id, name, arguments) in enumerate(step):
            call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": ""}}
            yield event({"tool_calls": [{"index": index, **call}]})
            yield event({"tool_calls": [{"index": index, "function": {"arguments": arguments}}]})
    yield event({}, "stop" if isinstance(step, str) else "tool_calls")
    yield event(usage=USAGE)
    yield b"data: [DONE]\n\n"


def responses(step):
    numbers = count()

    def said(kind, **fields):
        return named(f"response.{kind}", sequence_number=next(numbers), **fields)

    head = {"id": "resp", "object": "response", "created_at": 1, "model": "w", "tools": []}
    head |= {"parallel_tool_calls": True, "tool_choice": "auto"}
    yield said("created", response={**head, "status": "in_progress", "output": []})
    items = []
    if isinstance(step, str):
        item = {"type": "message", "id": "msg", "role": "assistant", "status": "completed"}
        at = {"item_id": "msg", "output_index": 0, "content_index": 0}
        part = {"type": "output_text", "text": step, "annotations": []}
        items.append({**item, "content": [part]})
        yield said("output_item.added", output_index=0, item={**item, "content": []})
        yield said("content_part.added", **at, part={**part, "text": ""})
        yield from (said("output_text.delta", **at, delta=p, logprobs=[]) for p in pieces(step))
        yield said("output_text.done", **at, text=step, logprobs=[])
        yield said("content_part.done", **at, part=part)
        yield said("output_item.done", output_index=0, item=items[0])
    else:
        for index, (call_id, name, arguments) in enumerate(step):
            item = {
                "type": "function_call",
                "id": f"fc_{call_id}",
                "call_id": call_id,
                "name": name,
            }
            at = {"item_id": item["id"], "output_index": index}
            items.append({**item, "arguments": arguments, "status": "completed"})
            yield said("output_item.added", output_index=index, item={**item, "arguments": ""})
            yield said("function_call_arguments.delta", **at, delta=arguments)
            yield said("function_call_arguments.done", **at, name=name, arguments=arguments)
            yield said("output_item.done", output_index=index, item=items[-1])
    usage = {"input_tokens": 1, "output_tokens": 1, "total_tokens": 2}
    usage["input_tokens_details"] = {"cached_tokens": 0, "cache_write_tokens": 0}
    usage["output_tokens_details"] = {"reasoning_tokens": 0}
    yield said(
        "completed", response=head | {"status": "completed", "output": items, "usage": usage}
    )


def messages(step):
    head = {"id": "msg", "type": "message", "role": "assistant", "model": "w", "content": []}
    yield named("message_start", message={**head, "usage": {"input_tokens": 1, "output_tokens": 1}})
    if isinstance(step, str):
        deltas = [{"type": "text_delta", "text": piece} for piece in pieces(step)]
        blocks = [({"type": "text", "text": ""}, deltas)]
    else:
        blocks = [
            (
                {"type": "tool_use", "id": call_id, "name": name, "input": {}},
                [{"type": "input_json_delta", "partial_json": arguments}],
            )
            for call_id, name, arguments in step
        ]
    for index, (block, deltas) in enumerate(blocks):
        yield named("content_block_start", index=index, content_block=block)
        yield from (named("content_block_delta", index=index, delta=delta) for delta in deltas)
        yield named("content_block_stop", index=index)
    stop = {"stop_reason": "end_turn" if isinstance(step, str) else "tool_use"}
    yield named("message_delta", delta=stop, usage={"output_tokens": 1})
    yield named("message_stop")


def ollama(step):
    def line(message, **more):
        message = {"role": "assistant", "content": "", **message}
        return (
            json.dumps({"model": "w", "message": message, "done": False, **more}).encode() + b"\n"
        )

    if isinstance(step, str):
        yield from (line({"content": piece}) for piece in pieces(step))
    else:
        for call_id, name, arguments in step:
            function = {"name": name, "arguments": json.loads(arguments)}
            yield line({"tool_calls": [{"id": call_id, "function": function}]})
    yield line({}, done=True, done_reason="stop", prompt_eval_count=1, eval_count=1)


def text_of(content):
    if isinstance(content, list):
        return "".join(part.get("text", "") for part in content)
    return content


def history(body):
    """Any format's request, as pairs of a role and its text."""
    said = body.get("messages") or body["input"]
    for item in [{"role": "user", "content": said}] if isinstance(said, str) else said:
        content = item.get("content")
        results = [p for p in content if "tool_use_id" in p] if isinstance(content, list) else []
        if item.get("type") == "function_call_output":
            yield "tool", text_of(item["output"])
        elif results:
            yield from (("tool", text_of(result["content"])) for result in results)
        else:
            yield item.get("role"), text_of(content)


FORMATS = {
    "/v1/chat/completions": chat,
    "/v1/responses": responses,
    "/v1/messages": messages,
    "/api/chat": ollama,
}


async def serve(reply, *, port=0, resets=0.0):
    """Print the base URL, and serve until standard input ends. `resets` is a share of replies."""

    async def complete(request):
        events = FORMATS[request.path]
        kind = "application/x-ndjson" if events is ollama else "text/event-stream"
        response = web.StreamResponse(headers={"content-type": kind})
        with suppress(ConnectionError):
            step = await reply(list(history(await request.json())))
            chunks = list(events(step))
            cut = random.randrange(len(chunks)) if random.random() < resets else None
            await response.prepare(request)
            for chunk in chunks[:cut]:
                await response.write(chunk)
            if cut is not None and request.transport:
                request.transport.abort()
        return response

    app = web.Application()
    app.add_routes(web.post(path, complete) for path in FORMATS)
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
