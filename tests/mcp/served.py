"""What the tests serve with `ringfence serve mcp`."""

import asyncio
import os
import subprocess
import sys
from pathlib import Path

from ringfence import RequestContext, tool

print("noise while importing")
os.write(1, b"noise from a native library, while importing\n")


async def echo(text: str) -> str:
    """Say it back."""
    return text


async def swap(ctx: RequestContext, document: str) -> dict:
    """Open a document, and say which was open before."""
    before, ctx.document = ctx.document, document
    return {"owner": ctx.owner, "before": before}


@tool(max_calls=1)
async def once(number: int) -> int:
    return number


def noisy() -> str:
    print("noise from print")
    print("noise from the original stream", file=sys.__stdout__)
    os.write(1, b"noise from the descriptor\n")
    subprocess.run(["echo", "noise from a child"], check=True)
    return f"read {sys.stdin.read()!r}"


async def forever(ctx: RequestContext, folder: str) -> None:
    ctx.on_close(Path(folder, "closed").touch)
    Path(folder, "started").touch()
    await asyncio.Event().wait()


def by_token(headers):
    token = headers.get("Authorization", "")
    return token.removeprefix("Bearer key-") if token.startswith("Bearer key-") else None


tools = [echo, swap, once, noisy, forever]
