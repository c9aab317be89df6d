"""One subject's process: `worker.py SUBJECT`. It reads a measurement a line, and prints the figure.

It stays alive between measurements, so that the runner can take the subjects in turns.
"""

import asyncio
import gc
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from importlib import import_module, metadata
from time import perf_counter, process_time

from workload import checked, pace

IMPORT_TIMER = """
from time import process_time
async def add(a: int, b: int) -> int:
    "Add two integers."
began = process_time()
{}
print(process_time() - began)
"""
subject = import_module(f"subjects.{sys.argv[1]}")


@cache
def warmed(variant, *arguments):
    async def warm():
        run = getattr(subject, variant)(*arguments)
        run = await run if asyncio.iscoroutine(run) else run
        for number in range(20):
            await checked(run, number)
        return run

    return asyncio.ensure_future(warm())


async def repeat(run, seconds):
    """Run W again and again, and say how often."""
    end, runs = perf_counter() + seconds, 0
    while perf_counter() < end or not runs:
        for number in range(runs, runs + 5):
            await checked(run, number)
        runs += 5
        # As in a server, the loop gets a turn, and does what the runs have left to it.
        await asyncio.sleep(0)
    return runs


async def cpu(seconds, *variant):
    """CPU seconds for each run, over all of this process's threads."""
    run = await warmed(*variant)
    began = process_time()
    runs = await repeat(run, seconds)
    return (process_time() - began) / runs


async def together(runs, *variant):
    """CPU seconds for each of this many runs that start together, on a model that never waits."""
    run, began = await warmed(*variant), process_time()
    await asyncio.gather(*(checked(run, number) for number in range(runs)))
    return (process_time() - began) / runs


async def at_once(runs, clock):
    """Wall or CPU seconds for this many runs at once, at 50 ms a turn."""
    run, now = await warmed("scripted"), {"wall": perf_counter, "cpu": process_time}[clock]
    gc.collect()
    pace.latency, began = 0.05, now()
    await asyncio.gather(*(checked(run, number) for number in range(runs)))
    pace.latency = 0.0
    return now() - began


async def collect_every(allocations):
    gc.set_threshold(allocations)


async def memory(runs):
    """Resident bytes for each run that waits for its last turn. It needs a fresh process."""
    import psutil

    run, arrived, gate = await warmed("scripted"), asyncio.Semaphore(0), asyncio.Event()

    async def hold():
        arrived.release()
        await gate.wait()

    def resident():
        gc.collect()
        return psutil.Process().memory_info().rss

    pace.hold, before = hold, resident()
    async with asyncio.TaskGroup() as tasks:
        for number in range(runs):  # One by one, so that passing garbage does not count.
            tasks.create_task(checked(run, number))
            await arrived.acquire()
        used = resident() - before
        gate.set()
    pace.hold = None
    return used / runs


async def threads(number, seconds):
    """Runs per second of one agent on this many threads, each with its own event loop."""
    run = await warmed("scripted")
    if sys._is_gil_enabled():
        raise RuntimeError("The GIL is on. Use a free-threaded interpreter.")
    with ThreadPoolExecutor(number) as pool:
        began = perf_counter()
        runs = sum(pool.map(asyncio.run, [repeat(run, seconds) for _ in range(number)]))
        return runs / (perf_counter() - began)


async def imports():
    """CPU seconds, in a new interpreter, to import the framework and define one tool."""
    code = IMPORT_TIMER.format(subject.IMPORT)
    return float(subprocess.check_output([sys.executable, "-I", "-c", code]))


async def version(distribution):
    return metadata.version(distribution)


def main():
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Whatever a framework prints must not pass for an answer.
    with asyncio.Runner() as runner:
        for line in sys.stdin:
            name, *arguments = json.loads(line)
            print(json.dumps(runner.run(globals()[name](*arguments))), file=answers, flush=True)


main()
