"""The sections that run W, each subject in a process and an environment of its own."""

import os
import sqlite3
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from tempfile import TemporaryDirectory

from figures import digits, duration, in_turns
from processes import PEERS, free_threaded, model_server, worker

OURS = ("floor", "ringfence")
DISTRIBUTIONS = {"strands": "strands-agents", "pydantic_ai": "pydantic-ai-slim"}
SLICE = 0.15  # Seconds of one subject's work in one round.


@contextmanager
def workers(subjects, *base):
    with ExitStack() as stack:
        yield {name: stack.enter_context(worker(name, *base)) for name in subjects}


def asking(team, *question):
    return {name: partial(ask, *question) for name, ask in team.items()}


def against_fastest_peer(figures, measure, column, limit):
    peer = min(PEERS, key=column.get)
    base = f"the fastest peer ({peer.replace('_', '-')})"
    figures.ratio(measure, column["ringfence"], column[peer], limit, base)


def core(figures, peers=()):
    """ringfence against the floor: CPU, 1,000 runs at once, memory and import."""

    def against_floor(key, measure, limit, column):
        figures.columns[key] = column
        figures.ratio(measure, column["ringfence"], column["floor"], limit, "the floor")

    with workers((*OURS, *peers)) as team:
        ours, theirs = ({name: team[name] for name in names} for names in (OURS, peers))
        variants = {
            "suspending": partial(team["ringfence"], "cpu", SLICE, "suspending"),
            "sync": partial(team["ringfence"], "cpu", SLICE, "sync_tools"),
            "floor eager": partial(team["floor"], "cpu", SLICE, "eager"),
            "floor sync": partial(team["floor"], "cpu", SLICE, "sync_tools"),
        }
        cpu = in_turns(15, variants | asking(team, "cpu", SLICE, "scripted"))
        against_floor("cpu", "CPU per run of W", 1.25, {name: cpu[name] for name in team})
        if peers:
            against_fastest_peer(figures, "CPU per run of W", cpu, 0.1)
        measure = "W with a budget, and tools that suspend"
        figures.ratio(measure, cpu["suspending"], cpu["floor"], 2, "the floor of plain W")
        measure, base = "W with sync tools", "the floor on `to_thread`"
        figures.ratio(measure, cpu["sync"], cpu["floor sync"], 1.1, base, show=duration)
        figures.columns["cpu"]["eager_floor"] = cpu["floor eager"]

        wall = in_turns(9, asking(ours, "at_once", 1000, "wall"))
        wall |= in_turns(1, asking(theirs, "at_once", 1000, "wall"))  # They take many seconds.
        against_floor("at_once", "1,000 runs at once", 1.5, wall)

        imports = in_turns(11, asking(ours, "imports")) | in_turns(3, asking(theirs, "imports"))
        against_floor("imports", "Import, and defining one tool", 1.5, imports)
        for name in ("ringfence", *peers):
            figures.versions[name] = team[name]("version", DISTRIBUTIONS.get(name, name))

    # New processes, which have no freed memory to use again. Small runs need a greater number, to
    # stand out from the allocator's steps.
    with workers((*OURS, *peers)) as team:
        memory = {n: ask("memory", 10_000 if n in OURS else 1000) for n, ask in team.items()}
    against_floor("memory", "Memory per waiting run", 1.75, memory)


def peers(figures):
    """`core`, with the five peers as well."""
    core(figures, PEERS)


def http(figures):
    """W streamed from a server in another process: the client's CPU."""
    with model_server() as url, workers(("ringfence", *PEERS)) as team:
        cpu = figures.columns["http"] = in_turns(9, asking(team, "cpu", 0.3, "streamed", url))
    against_fastest_peer(figures, "W streamed over HTTP, client CPU", cpu, 0.125)


def durable(figures):
    """W with each step saved to SQLite, against the bare commits, LangGraph and DBOS."""
    with TemporaryDirectory() as folder, workers((*OURS, "langchain", "pydantic_ai")) as team:
        paths = {name: f"{folder}/{name}.db" for name in team}
        each = {n: partial(ask, "cpu", 0.3, "durable", paths[n]) for n, ask in team.items()}
        each["together"] = partial(
            team["ringfence"], "together", 200, "durable", paths["ringfence"]
        )
        cpu = in_turns(9, each)
        with closing(sqlite3.connect(paths["ringfence"])) as db:
            pages = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
            disk = db.execute(f"SELECT ({pages}) / count(*) FROM ringfence_heads").fetchone()[0]
    measure, bare = "A durable run of W", "the bare commits one by one"
    figures.ratio(measure, cpu["ringfence"], cpu["floor"], 3, bare, show=duration)
    figures.ratio(f"{measure}, 200 at once", cpu["together"], cpu["floor"], 1.5, bare)
    best, base = min(cpu["langchain"], cpu["pydantic_ai"]), "the faster of LangGraph and DBOS"
    figures.ratio(measure, cpu["ringfence"], best, 0.1, base, show=duration)
    figures.target(f"{measure}, on disk", "at most 3 KB", f"{disk:,} bytes", disk <= 3000)


def scale(figures):
    """The cost of a run with ten times the runs at once, and with ten times the tools."""

    def many_and_few():
        cpu = in_turns(5, {n: partial(ask, "at_once", n, "cpu") for n in (10_000, 1000)})
        return [seconds / runs for runs, seconds in cpu.items()]

    with worker("ringfence") as ask:
        cpu = in_turns(11, {v: partial(ask, "cpu", SLICE, v) for v in ("fifty_tools", "scripted")})
        figures.ratio("CPU per run, 50 tools", *cpu.values(), 1.5, "5 tools")
        measure = "CPU per run, 10,000 at once"
        figures.ratio(measure, *many_and_few(), 1.5, "1,000", show=duration)
        ask("collect_every", 2000)  # The default from Python 3.13 on.
        many, few = many_and_few()
        figure = f"{many / few:.2f}× that of 1,000 ({duration(many)} against {duration(few)})"
        figures.other(f"{measure}, after `gc.set_threshold(2000)`", figure)


def threads(figures):
    """W on more and more threads of free-threaded Python."""
    counts = [n for n in (1, 2, 4, 8) if n <= max(os.cpu_count() or 1, 2)]
    with workers(OURS, free_threaded()) as team:
        each = {(s, n): partial(team[s], "threads", n, 0.4) for s in OURS for n in counts}
        rates = in_turns(7, each)
    for n in counts:
        figure = f"{digits(rates['ringfence', n])} runs/s"
        if n > 1:
            floor, ours = (rates[name, n] / rates[name, 1] for name in OURS)
            figure += f": {ours:.2f}× one thread, where the floor reaches {floor:.2f}×"
        figures.other(f"W on free-threaded Python, {n} thread{'s' * (n > 1)}", figure)
