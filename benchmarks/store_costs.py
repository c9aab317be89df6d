"""What a journal's commits cost on SQLite, and how a flood slows another owner's store calls.

python benchmarks/store_costs.py [RUNS]
"""

import asyncio
import json
import sqlite3
import statistics
import sys
import tempfile
import time
import uuid
from contextlib import closing

from ringfence import RequestContext
from ringfence.store import Write, open_store
from ringfence.store.inner import Change, Key, journals

# The six commits of a run with two turns of tools, by their numbers of entries.
STEPS = [[json.dumps({"type": "replied", "text": "x" * 60})] * n for n in (1, 3, 2, 2, 1, 2)]


def bare(db):
    async def run():
        name = uuid.uuid4().hex
        for number, entries in enumerate(STEPS):
            db.execute("INSERT INTO journal VALUES (?, ?, ?)", (name, number, "".join(entries)))

    return run


def journaled(store):
    log = journals(store)

    async def run(owner="ada"):
        with RequestContext(owner=owner):
            key, at = Key(owner, "run", uuid.uuid4().hex), 0
            lease = log.lease(key, 10)
            first = {"take": True, "state": "running", "lane": "support", "due_in": 0}
            last = {"release": True, "state": "ended", "due_in": 86400}
            for entries, more in zip(STEPS, [first, {}, {}, {}, {}, last], strict=True):
                await log.commit(Change(key=key, lease=lease, at=at, entries=entries, **more))
                at += len(entries)

    return run


async def cpu_us(run, runs, at_once):
    start = time.process_time()
    for _ in range(max(runs // at_once, 1)):
        await (asyncio.gather(*(run() for _ in range(at_once))) if at_once > 1 else run())
    return (time.process_time() - start) / max(runs, at_once) * 1e6


async def costs(folder, runs):
    with (
        closing(sqlite3.connect(f"{folder}/bare.db", isolation_level=None)) as db,
        open_store(f"sqlite:///{folder}/runs.db") as store,
    ):
        db.execute("PRAGMA journal_mode = WAL")
        db.execute("CREATE TABLE journal (run, n, entry, PRIMARY KEY (run, n)) WITHOUT ROWID")
        cases = [(bare(db), 1), (journaled(store), 1), (journaled(store), 200)]
        rounds = [[await cpu_us(run, runs, at_once) for run, at_once in cases] for _ in range(5)]
        stored = len(await journals(store).list("ada", "run", limit=10**9))
    floor, alone, together = map(statistics.median, zip(*rounds, strict=True))
    with closing(sqlite3.connect(f"{folder}/runs.db")) as db:
        size = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
        each = db.execute(size).fetchone()[0] // stored
    print(f"six bare commits      {floor:7.0f} us of CPU")
    print(f"a journal, one by one {alone:7.0f} us, {alone / floor:.1f} times (target 3)")
    print(f"200 journals at once  {together:7.0f} us, {together / floor:.1f} times (target 1.5)")
    print(f"on disk               {each:7} bytes (target 3,000)")


async def flood(folder, runs):
    with open_store(f"sqlite:///{folder}/flood.db") as store:

        async def write(owner):
            with RequestContext(owner=owner):
                await store.call(store.write, owner, Write("note", uuid.uuid4().hex, {}))

        async def commit(owner):
            key = Key(owner, "run", uuid.uuid4().hex)
            await journals(store).commit(Change(key=key, entries=STEPS[0]))

        async def slowest(step):
            times = []
            for _ in range(runs):
                start = time.perf_counter()
                await step("bob")
                times.append(time.perf_counter() - start)
            return statistics.quantiles(times, n=100, method="inclusive")[98] * 1000

        async def again(step):
            while True:
                await step("ada")

        for step in (write, commit):
            alone = await slowest(step)
            tasks = [asyncio.create_task(again(step)) for _ in range(2000)]
            await asyncio.sleep(0.2)
            beside = await slowest(step)
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
            print(
                f"a quiet owner's {step.__name__:6} p99 {alone:.1f} ms alone, {beside:.1f} ms"
                f" beside 2,000 of another's (target {max(3 * alone, alone + 50):.0f})"
            )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for measure in (costs, flood):
            asyncio.run(measure(folder, int(sys.argv[1]) if sys.argv[1:] else 200))
