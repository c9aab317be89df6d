"""A durable run of W on SQLite, against the bare commits that would lose nothing."""

import asyncio
import json
import sqlite3
import sys
import tempfile
from os import urandom
from pathlib import Path
from statistics import median
from time import process_time

from subjects import floor
from subjects.ringfence import Scripted, read_doc
from workload import TOOLS, checked, reply

from ringfence import Agent, RequestContext
from ringfence.durable import DurableRuns
from ringfence.store import open_store

ROUNDS, BATCH = 9, 200


def bare(path):
    """The floor's loop with six commits: the prompt, each reply and each turn's results."""
    tools = {fn.__name__: (fn, floor.validator(fn)) for fn in (floor.read_doc, *TOOLS)}
    db = sqlite3.connect(path, isolation_level=None)
    db.execute("PRAGMA journal_mode=WAL")
    db.execute("CREATE TABLE journal(run, n, entry, PRIMARY KEY(run, n)) WITHOUT ROWID")

    async def call(call_id, name, arguments):
        fn, adapter = tools[name]
        return "tool", str(await fn(**adapter.validate_json(arguments))), call_id

    async def run(prompt, document):
        name, history = urandom(16).hex(), []

        def save(*messages):
            history.extend(messages)
            row = name, len(history), json.dumps(messages)
            db.execute("INSERT INTO journal VALUES (?, ?, ?)", row)

        floor.active.set(document)
        save(("user", prompt, ""))
        while not isinstance(step := await reply([each[:2] for each in history]), str):
            save(*(("assistant", tool, call_id) for call_id, tool, _ in step))
            save(*await asyncio.gather(*(call(*each) for each in step)))
        save(("assistant", step, ""))
        return step

    return run


def ours(runs, agent):
    async def run(prompt, document):
        with RequestContext(owner="ada", document=document) as ctx:
            started = await runs.start(ctx, agent, prompt)
            return (await runs.wait(ctx, started.id)).result.output

    return run


async def cpu(run, at_once):
    began = process_time()
    if at_once:
        await asyncio.gather(*(checked(run, number) for number in range(BATCH)))
    else:
        for number in range(BATCH):
            await checked(run, number)
    return (process_time() - began) / BATCH


async def measure(folder):
    agent = Agent(tools=[read_doc, *TOOLS], model=Scripted())
    with open_store(f"sqlite:///{folder}/runs.db") as store:
        async with DurableRuns(store, [agent]) as runs:
            base, durable = bare(folder / "bare.db"), ours(runs, agent)
            turns = ((base, False), (durable, False), (durable, True))
            rounds = [[await cpu(*turn) for turn in turns] for _ in range(ROUNDS)]
    names = ("bare", "one_by_one", "at_once")
    figures = {name: median(each[n] for each in rounds) for n, name in enumerate(names)}
    return figures | {"bytes": (folder / "runs.db").stat().st_size / (2 * ROUNDS * BATCH)}


def main():
    with tempfile.TemporaryDirectory() as folder:
        found = asyncio.run(measure(Path(folder)))
    print(json.dumps(found))
    ratios = found["one_by_one"] / found["bare"], found["at_once"] / found["bare"]
    return 0 if ratios[0] <= 3 and ratios[1] <= 1.5 and found["bytes"] <= 3072 else 1


if __name__ == "__main__":
    sys.exit(main())
