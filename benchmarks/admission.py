"""A folder through `ringfence run`, on servers with limits: `admission.py [FILES]`."""

import asyncio
import os
import sys
import tempfile
from pathlib import Path
from time import monotonic

from aiohttp import web
from figures import emit
from model_server import chat, history

TARGET = 1.5
COMMAND = (sys.executable, "-c", "from ringfence.cli import main; main()", "run", "Fix it", ".")
EDIT = [("call", "edit_document", '{"find": "teh", "replace": "the"}')]


class Server:
    """It takes `rate` requests a second with a second's burst, or else `width` at once."""

    def __init__(self, latency, rate=None, width=None):
        self.latency, self.rate, self.width = latency, rate, width
        self.allowance, self.busy, self.answers, self.refusals = rate, 0, 0, 0
        self.first = self.last = self.filled = None

    def admits(self):
        now = monotonic()
        self.first = self.first or now
        if self.width:
            return self.busy < self.width
        self.allowance = min(self.rate, self.allowance + (now - (self.filled or now)) * self.rate)
        self.filled, admitted = now, self.allowance >= 1
        self.allowance -= admitted
        return admitted

    async def complete(self, request):
        *_, (role, _) = history(await request.json())
        if not self.admits():
            self.refusals += 1
            return web.json_response(
                {"error": "Slow down"}, status=429, headers={"retry-after": "1"}
            )
        self.busy += 1
        await asyncio.sleep(self.latency)
        self.busy, self.answers, self.last = self.busy - 1, self.answers + 1, monotonic()
        body = b"".join(chat("Done." if role == "tool" else EDIT))
        return web.Response(body=body, content_type="text/event-stream")


async def measure(title, server, files):
    app = web.Application()
    app.router.add_post("/v1/chat/completions", server.complete)
    await (runner := web.AppRunner(app, access_log=None)).setup()
    await web.TCPSite(runner, "127.0.0.1", 0, backlog=2048).start()
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as home:
        paths = [Path(folder, f"{number}.md") for number in range(files)]
        for path in paths:
            path.write_text("teh cat\n")
        url = f"http://127.0.0.1:{runner.addresses[0][1]}/v1"
        env = {"RINGFENCE_MODEL": "openai:m", "OPENAI_BASE_URL": url, "RINGFENCE_HOME": home}
        quiet = dict.fromkeys(("stdin", "stdout", "stderr"), asyncio.subprocess.DEVNULL)
        command = await asyncio.create_subprocess_exec(
            *COMMAND, "--write", cwd=folder, env=os.environ | env, **quiet
        )
        await command.wait()
        done = sum(path.read_text() == "the cat\n" for path in paths)
    await runner.cleanup()
    ideal = 2 * files / (server.rate or server.width / server.latency)
    seconds = server.last - server.first
    whole = done == files and command.returncode == 0
    emit(
        f"{files} files through `ringfence run`, {title}",
        f"all done within {TARGET}× the limit's time, with fewer refusals than answers",
        f"{done} done in {seconds / ideal:.2f}×; {server.refusals} for {server.answers}",
        whole and seconds <= TARGET * ideal and server.refusals < server.answers,
    )


async def main(files):
    await measure("at 30 requests a second", Server(0.05, rate=30), files)
    await measure("5 at once", Server(0.2, width=5), files)


if __name__ == "__main__":
    sys.exit(asyncio.run(main(int(sys.argv[1]) if sys.argv[1:] else 200)))
