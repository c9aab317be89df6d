"""The sections that time one part of ringfence, in the runner's own process."""

import asyncio
import os
import random
import sys
import tempfile
import threading
import uuid
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import count
from statistics import median
from time import perf_counter, process_time
from timeit import Timer
from urllib.parse import urlsplit

from figures import digits, duration, in_turns
from processes import HERE, model_server

from ringfence import Agent, Conversation, PromptCache, RequestContext, RequestVar, cached_prompt
from ringfence.documents import Documents
from ringfence.models import OpenAIModel, ScriptedModel
from ringfence.store import Write, open_store


def timed(statements, names):
    """CPU seconds for each statement."""

    def once(timer):
        return timer.timeit(10_000) / 10_000

    timers = {key: Timer(s, timer=process_time, globals=names) for key, s in statements.items()}
    return in_turns(21, {key: partial(once, timer) for key, timer in timers.items()})


def variables(figures):
    """Reading a request's value, against svcs and dishka."""
    import dishka
    import svcs

    class Tenant:
        pass

    value, tenant = Tenant(), RequestVar[Tenant]("tenant")
    # A factory is cheaper than `register_local_value`, which makes a registry for each request.
    registry = svcs.Registry()
    registry.register_factory(Tenant, lambda: value)
    provider = dishka.Provider()
    provider.from_context(provides=Tenant, scope=dishka.Scope.REQUEST)
    app = dishka.make_container(provider, lock_factory=None)
    names = locals().copy()
    reads = {
        "ringfence": "assert tenant.get() is value",
        "svcs": "assert services.get(Tenant) is value",
        "dishka": "assert request.get(Tenant) is value",
    }
    with (
        RequestContext(values={tenant: value}),
        svcs.Container(registry) as names["services"],
        app({Tenant: value}) as names["request"],
    ):
        cost = timed(reads, names)
    figure = ", ".join(f"{name} {duration(seconds)}" for name, seconds in cost.items())
    fastest = min(cost, key=cost.get) == "ringfence"
    figures.target("Reading a request variable", "faster than svcs and dishka", figure, fastest)


def cache(figures):
    """A prompt-cache hit, against `cachetools.cached` with a condition."""
    import cachetools

    def build(language, tools):
        return f"Answer in {language}, with {tools}."

    names = {"build": build, "cache": PromptCache(), "ours": cached_prompt(build)}
    condition = threading.Condition()
    names["theirs"] = cachetools.cached(cachetools.LRUCache(128), condition=condition)(build)
    hits = {
        "`get_or_build`": "cache.get_or_build(build, 'French', ('add', 'search'))",
        "`@cached_prompt`": "ours('French', ('add', 'search'))",
        "theirs": "theirs('French', ('add', 'search'))",
    }
    with RequestContext(prompt_cache=names["cache"]):
        cost = timed(hits, names)
    theirs = cost.pop("theirs")
    for name, ours in cost.items():
        base = "`cachetools.cached` with a condition"
        figures.ratio(f"A prompt-cache hit, {name}", ours, theirs, 1, base, show=duration)


def history(figures):
    """The client's CPU for a turn of a 500-message conversation over HTTP."""

    async def turn(agent, conversation):
        began = process_time()
        assert (await agent.run("And then?", conversation=conversation)).output == "ok"
        return process_time() - began

    async def turns(url):
        talker, long = Agent(model=ScriptedModel(["An answer. " * 40])), Conversation()
        for number in range(250):
            await talker.run(f"Question {number}. " * 10, conversation=long)
        async with OpenAIModel("w", base_url=url, api_key="none") as model:
            return [await turn(Agent(model=model), long) for _ in range(21)]

    with model_server("ok") as url, RequestContext(owner="ada"):
        figures.other("A turn of a 500-message history", duration(median(asyncio.run(turns(url)))))


@contextmanager
def postgres_server():
    """A server's URL, or `None` where there is no PostgreSQL."""
    import pytest

    sys.path.append(str(HERE.parent))
    from tests.services import throwaway_postgres

    with ExitStack() as stack:
        try:
            url = os.environ.get("RINGFENCE_TEST_POSTGRES")
            url = url or stack.enter_context(throwaway_postgres())
        except pytest.skip.Exception:
            url = None
        yield url


@contextmanager
def empty_store(kind, server):
    with ExitStack() as stack:
        url = "memory:"
        if kind == "SQLite":
            url = f"sqlite:///{stack.enter_context(tempfile.TemporaryDirectory())}/store.db"
        elif kind == "PostgreSQL":
            import psycopg

            name, parts = f"ringfence_{uuid.uuid4().hex}", urlsplit(server)
            admin = stack.enter_context(psycopg.connect(server, autocommit=True))
            admin.execute(f"CREATE DATABASE {name}")
            stack.callback(admin.execute, f"DROP DATABASE {name} WITH (FORCE)")
            url = f"{parts.scheme}://{parts.netloc}/{name}?{parts.query}".rstrip("?")
        yield stack.enter_context(open_store(url))


def lookups(store, records):
    """Fill the store, and return a measurement of the wall time of one random lookup."""
    for start in range(0, records, 1000):
        store.write("ada", *(Write("note", str(n), {"n": n}) for n in range(start, start + 1000)))

    def measure():
        numbers, began = random.choices(range(records), k=500), perf_counter()
        for n in numbers:
            assert store.get("ada", "note", str(n)).data["n"] == n
        return (perf_counter() - began) / len(numbers)

    return measure


def edits_per_second(store):
    documents, numbers = Documents(store), count()
    with RequestContext(owner="bo") as ctx:
        document = documents.create(ctx, "note", "Some text. " * 200 + "<0>")

        def measure():
            began = perf_counter()
            for _, n in zip(range(100), numbers, strict=False):
                documents.edit(ctx, document.id, f"<{n}>", f"<{n + 1}>")
            return 100 / (perf_counter() - began)

        return in_turns(9, {"rate": measure})["rate"]


def stores(figures):
    """Lookups among ten times the records, and document edits per second, on each store."""
    with postgres_server() as server:
        for kind in ("memory", "SQLite", "PostgreSQL"):
            edits = f"Document edits, {kind} store"
            if kind == "PostgreSQL" and not server:
                figures.other(edits, "not measured: set RINGFENCE_TEST_POSTGRES to a server's URL")
                continue
            with empty_store(kind, server) as large, empty_store(kind, server) as small:
                cost = in_turns(11, {0: lookups(large, 100_000), 1: lookups(small, 10_000)})
                measure = f"A lookup among 100,000 records, {kind} store"
                figures.ratio(measure, cost[0], cost[1], 1.5, "10,000", show=duration)
                figures.other(edits, f"{digits(edits_per_second(small))} a second")
