"""Soak ringfence in faults at 1,000 concurrent loops. Run: nox -s soak -- [--minutes N] [--write]

It exits with 1 if any state crossed, any outcome was wrong, or any resource did not stay flat.
"""

import argparse
import asyncio
import gc
import logging
import os
import random
import resource
import sys
import tempfile
import threading
import traceback
from collections import Counter
from contextlib import AsyncExitStack, suppress
from itertools import count
from statistics import median
from time import monotonic
from unittest.mock import AsyncMock
from urllib.parse import urlsplit

import psutil
import report
import soak_cases
from processes import HERE, started
from soak_cases import Cases, Planned

from ringfence import ContextExecutor, RequestContext, RunRegistry
from ringfence.errors import ModelError
from ringfence.mcp import McpManager
from ringfence.models import OpenAIModel
from ringfence.store import open_store

SAMPLES = 40
PATIENCE = 900  # Ticks of 0.1 s after which a case has hung. On a starved loop, ticks are longer.
# Each gauge, and how far it may rise under load. The last four come and go with the mix, so their
# allowance is wide; at rest they must be exactly as they were at the start.
GAUGES = {
    "Resident memory, MiB": (lambda: psutil.Process().memory_info().rss / 2**20, 0.10),
    "Python's memory blocks": (sys.getallocatedblocks, 0.10),
    "Request contexts": (lambda: sum(type(o) is RequestContext for o in gc.get_objects()), 0.25),
    "Tasks": (lambda: len(asyncio.all_tasks()), 0.25),
    "Threads": (threading.active_count, 0.5),  # A tool's own pool fills slowly, to its bound.
    "File descriptors": (lambda: psutil.Process().num_fds(), 0.25),
}
EXACT = tuple(GAUGES)[-4:]
SABOTAGE = {
    "memory": lambda: b"x" * 2_000_000,
    "tasks": lambda: asyncio.ensure_future(asyncio.Event().wait()),
    "threads": lambda: threading.Thread(target=threading.Event().wait, daemon=True).start(),
    "files": lambda: os.open(os.devnull, os.O_RDONLY),
    "model": lambda: setattr(OpenAIModel, "respond", AsyncMock(side_effect=ModelError("Down."))),
    "state": lambda: setattr(soak_cases, "greeting", lambda owner: "for #0#"),
}


class Problems(logging.Handler):
    """Counts what went wrong, errors that were only logged included. Shows the first of a kind."""

    def __init__(self):
        super().__init__(logging.ERROR)
        self.kinds = Counter()

    def add(self, kind, error=None):
        self.kinds[kind] += 1
        if self.kinds[kind] == 1:
            print(f"PROBLEM: {kind}", *(traceback.format_exception(error) if error else ()))

    def emit(self, record):
        error = record.exc_info[1] if record.exc_info else None
        if record.name != "ringfence" or not isinstance(error, Planned | ModelError):
            self.add(f"{record.name} logged: {record.msg!s:.40} ({type(error).__name__})", error)


def read_gauges():
    gc.collect()
    return {name: read() for name, (read, _) in GAUGES.items()}


def kill_mcp_server():
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            if child.cmdline()[-1:] == ["mcp"]:
                child.kill()
                return True
    return False


class ModelServer:
    """It resets some connections by itself. A restart ends all of them at once."""

    def __init__(self):
        self.port, self.running = 0, None
        self.restart()

    def restart(self):
        self.stop()
        self.running = started(sys.executable, "soak_servers.py", "model", str(self.port))
        self.url = self.running.__enter__().stdout.readline().strip()
        self.port = urlsplit(self.url).port

    def stop(self):
        if self.running:
            self.running.__exit__(None, None, None)


async def under_load(options, server, problems):
    """Keep the loops going until the time is up. Return the samples, and what was done."""
    seconds, tokens, samples, leaked = options.minutes * 60, count(1), [], []
    ticks, timers = 0, {}

    async def loop():
        while monotonic() < began + seconds:
            name = random.choice(Cases.NAMES)
            try:
                async with asyncio.timeout(None) as timer:
                    timers[timer] = ticks
                    await cases.play(name, f"#{next(tokens)}#")
            except Exception as error:
                problems.add(f"{name}: {type(error).__name__}", error)
            timers.pop(timer, None)
            await asyncio.sleep(0)

    async def watchdog():
        nonlocal ticks
        while timers or monotonic() < began + seconds:
            await asyncio.sleep(0.1)
            ticks += 1
            for timer in [timer for timer, tick in timers.items() if ticks - tick > PATIENCE]:
                del timers[timer]
                timer.reschedule(0)

    async def restarts():
        while True:
            await asyncio.sleep(random.uniform(5, 15))
            cases.counts["MCP server restarts"] += kill_mcp_server()
            await asyncio.sleep(random.uniform(5, 15))
            await asyncio.shield(asyncio.to_thread(server.restart))
            cases.counts["model server restarts"] += 1

    async with AsyncExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        command = {"command": sys.executable, "args": [HERE / "soak_servers.py", "mcp"]}
        services = (
            OpenAIModel("soak", base_url=server.url, api_key="none"),
            McpManager({"soak": command}, meta=lambda ctx, _: {"owner": ctx.owner}),
            RunRegistry(max_runs=options.loops),
        )
        for service in services:
            await stack.enter_async_context(service)
        store = stack.enter_context(open_store(f"sqlite:///{folder}/soak.db"))
        cases = Cases(*services, store, stack.enter_context(ContextExecutor(128)))
        began = monotonic()
        async with asyncio.TaskGroup() as group:
            for _ in range(options.loops):
                group.create_task(loop())
            group.create_task(watchdog())
            restarting = group.create_task(restarts())
            while True:
                # A whole interval, even after a late sample: the loops must get their time.
                await asyncio.sleep(seconds / SAMPLES)
                if monotonic() >= began + seconds:
                    break
                if options.sabotage:
                    leaked.append(SABOTAGE[options.sabotage]())
                samples.append(read_gauges())
                if len(samples) % 4 == 0:
                    now = "; ".join(f"{name} {value:,.0f}" for name, value in samples[-1].items())
                    print(f"{monotonic() - began:4.0f} s: {now}", flush=True)
            restarting.cancel()
    cases.counts["MCP server processes that answered"] = len(cases.mcp_processes)
    # The time may have been up just after the last restart.
    if set(range(cases.counts["model server restarts"])) - cases.recoveries:
        problems.add("no run over HTTP succeeded after a restart of the model server")
    return samples, cases.counts, leaked


async def at_rest(before):
    """The gauges, once what is closing has had a moment to close."""
    await asyncio.get_running_loop().shutdown_default_executor()
    for _ in range(20):
        after = read_gauges()
        if all(after[name] <= before[name] for name in EXACT):
            break
        await asyncio.sleep(0.25)
    return after


async def soak(options, server, problems):
    before = read_gauges()
    samples, counts, _leaked = await under_load(options, server, problems)
    after, rows, quarter = await at_rest(before), [], len(samples) // 4
    if not quarter:
        sys.exit("The soak took too few samples to judge. Raise --minutes.")
    for name, (_, allowance) in GAUGES.items():
        # The first quarter fills the pools, the caches and the registry.
        values = [sample[name] for sample in samples]
        early, late = median(values[quarter : 2 * quarter]), median(values[-quarter:])
        flat = late <= early * (1 + allowance)
        rest = ""
        if name in EXACT:
            flat, rest = flat and after[name] <= before[name], f"{before[name]}, {after[name]}"
        if not flat:
            problems.add(f"not flat: {name}")
        rows.append([name, f"{early:,.0f}", f"{late:,.0f}", rest, "flat" if flat else "**grew**"])
    for name in (*Cases.NAMES, "runs over HTTP", "model server failures", "model server restarts"):
        if not counts[name]:
            problems.add(f"never happened: {name}")
    if counts["MCP server processes that answered"] < max(counts["MCP server restarts"], 2):
        problems.add("the MCP server did not come back after each restart")
    return rows, counts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=10, help="2 or more (default: 10)")
    parser.add_argument("--loops", type=int, default=1000, help="(default: 1000)")
    parser.add_argument("--write", action="store_true", help="update docs/performance.md")
    parser.add_argument("--sabotage", choices=SABOTAGE, help="plant a fault, to see the soak fail")
    options = parser.parse_args()
    if not (options.minutes > 0 and options.loops > 0):
        parser.error("--minutes and --loops must be above 0.")
    if options.write and options.sabotage:
        parser.error("A sabotaged run is not for publishing. Leave out --write.")
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 4 * options.loops)), hard))
    machine, problems, server = report.machine(), Problems(), ModelServer()
    logging.root.addHandler(problems)
    sys.unraisablehook = lambda lost: problems.add("an unraisable error", lost.exc_value)
    try:
        rows, counts = asyncio.run(soak(options, server, problems))
    finally:
        server.stop()

    found = "; ".join(f"{kind} ({times:,})" for kind, times in problems.kinds.items())
    verdict = (
        f"**Failed:** {found}"
        if found
        else "**Passed:** no crossed state, and every gauge within its allowance"
    )
    cases = sum(counts.pop(name, 0) for name in Cases.NAMES)
    head = ["Gauge", "Second quarter", "Last quarter", "At rest: before, after", "Outcome"]
    outcome = (
        f"{verdict}. {options.loops:,} loops played {cases:,} cases to the end in "
        f"{options.minutes:g} minutes, on: {machine}.\n\n{report.table(head, rows)}\n\n"
        + report.table(["On the way", "Count"], [[k, f"{n:,}"] for k, n in sorted(counts.items())])
    )
    print(f"\n{outcome}")
    if options.write:
        report.rewrite(soak=outcome)
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
