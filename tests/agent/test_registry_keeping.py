"""What a registry keeps, and whose runs make room."""

import asyncio
import gc
import weakref
from contextlib import suppress
from threading import Lock
from traceback import format_exception

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ringfence import Agent, Conversation, RequestContext, RunRegistry, current_context
from ringfence.agent.registry.table import FEW, RESERVE, Table
from ringfence.errors import (
    ConflictError,
    LimitError,
    ModelError,
    NotFoundError,
    RingfenceError,
    UsageError,
)
from ringfence.models import ScriptedModel
from ringfence.store import open_store
from tests.agent.test_registry import QUICK, Gated
from tests.agent.test_registry_loops import forever


def of(owner):
    return RequestContext(owner=owner)


def flood(runs, owner):
    started = []
    with suppress(LimitError):
        while len(started) < 500:
            started.append(runs.start(forever, "", ctx=of(owner)))
    return started


async def test_one_who_floods_with_live_runs_takes_nothing_from_the_others():
    async with RunRegistry(max_runs=20) as runs:
        await runs.start(QUICK, "hi", ctx=of("bob"), id="kept").result()
        assert len(flood(runs, "ada")) == 19
        others = [len(flood(runs, f"user-{n}")) for n in range(RESERVE // FEW - 1)]
        assert set(others) == {FEW}
        await runs.start(QUICK, "hi", ctx=of("bob")).result()
        assert runs.get(of("bob"), "kept").done
    async with RunRegistry(max_runs=20) as runs:
        assert len(flood(runs, "ada")) == 20
        assert sum(len(flood(runs, f"user-{n}")) for n in range(RESERVE)) == RESERVE


async def test_one_who_floods_with_ended_runs_loses_their_own():
    runs = RunRegistry(max_runs=20)
    for owner, id in [("bob", "b"), *(("ada", f"a{n}") for n in range(40)), ("eve", "e")]:
        await runs.start(QUICK, "hi", ctx=of(owner), id=id).result()
    assert all(runs.get(of(owner), id).done for owner, id in [("bob", "b"), ("ada", "a39")])
    assert len(runs._table.runs) == 20


def test_among_equals_the_run_that_ended_first_goes():
    table = Table(30, 60)
    for name in [*((f"user-{n}", "1") for n in range(29)), ("user-9", "2"), ("user-9", "3")]:
        table.add(name, "run")
        table.retire(name)
    assert [table.get((f"user-{n}", "1")) for n in (0, 1, 9)] == [None, "run", "run"]


@given(st.integers(1, 12), st.lists(st.tuples(st.integers(0, 5), st.booleans()), max_size=80))
def test_the_table_is_bounded_and_never_drops_a_live_run(size, steps):
    table, live = Table(size, 60), set()
    for number, (owner, ends) in enumerate(steps):
        name = f"user-{owner // 3 * owner}", str(number)
        with suppress(LimitError):
            table.add(name, number)
            table.retire(name) if ends else live.add(name)
        assert live <= table.runs.keys()
        assert len(table.runs) == table._held.total() <= size + RESERVE


async def test_the_done_event_says_that_a_conversation_was_busy():
    ada, chat = of("ada"), Conversation()
    async with RunRegistry() as runs:
        runs.start(Gated().agent, "hi", ctx=ada, conversation=chat)
        run = runs.start(QUICK, "hi", ctx=ada, conversation=chat)
        (done,) = [event async for event in runs.events(ada, run.id)]
    assert done.result.problem.code == done.to_dict()["result"]["problem"]["code"] == "busy"


class Odd(ModelError):
    def __init__(self, *, why):
        super().__init__(why)
        self.lock = Lock()


class Odder(Exception):
    def __new__(cls, *, why):
        return super().__new__(cls)

    def __init__(self, *, why):
        super().__init__(why)


@pytest.mark.parametrize(
    ("make", "kind", "words"),
    [
        (lambda: ModelError("down", status=503), ModelError, "down"),
        (lambda: ConflictError("taken"), ConflictError, "taken"),
        (lambda: Odd(why="odd"), Odd, "odd"),
        (lambda: Odder(why="odd"), RingfenceError, "Odder"),
    ],
)
async def test_each_caller_gets_an_error_of_its_own(make, kind, words):
    def failing_step(request):
        raise make() from OSError("cause")

    run, errors = RunRegistry().start(Agent(model=ScriptedModel([failing_step])), "hi"), []
    for _ in range(2):
        with pytest.raises(kind, match=words) as caught:
            await run.result()
        errors.append(caught.value)
        assert not hasattr(caught.value, "__notes__")
        caught.value.add_note("one request's")
    assert errors[0] is not errors[1]
    assert isinstance(errors[1].__cause__, OSError)
    assert "failing_step" in "".join(format_exception(errors[1]))
    if kind is ModelError:
        assert (errors[1].status, errors[1].result.messages[0].content) == (503, "hi")


async def test_the_turns_of_a_chat_share_its_history(caplog):
    def step(request):
        if request.messages[-1].content.endswith("7"):
            raise ModelError("down")
        return "ok"

    caplog.set_level(100, "ringfence")  # A log record would keep its run.
    store, runs, ada = open_store("memory:"), RunRegistry(), of("ada")
    agent = Agent(model=ScriptedModel([step]))
    for number in range(20):
        chat = Conversation(store, f"chat-{number % 2}")
        run = runs.start(agent, f"shared turn {number}", ctx=ada, conversation=chat)
        with suppress(ModelError):
            last = await run.result()
    assert [m.content for m in last.messages if m.is_prompt][-2:] == [
        "shared turn 17",
        "shared turn 19",
    ]
    del chat
    await asyncio.sleep(0)
    gc.collect()
    held = [m for m in gc.get_objects() if type(m) is type(last.messages[0])]
    assert sum(m.content.startswith("shared turn") for m in held) == 20


async def test_two_owners_with_one_history_share_no_message():
    async with RunRegistry() as runs:
        ada, bob = [
            await runs.start(QUICK, "hi", ctx=of(owner), conversation=Conversation()).result()
            for owner in ("ada", "bob")
        ]
    assert ada.messages == bob.messages
    assert ada.messages[0] is not bob.messages[0]


async def test_a_plain_function_that_returns_the_loop_is_called_in_the_runs_request():
    def loop(ctx, prompt):
        assert current_context() is ctx
        return forever(ctx, prompt)

    async with RunRegistry() as runs, of("bob"):
        assert not runs.start(loop, "", ctx=of("ada")).done


@pytest.mark.parametrize("elsewhere", [False, True])
async def test_an_erase_takes_the_owners_runs_on_that_store(tmp_path, elsewhere):
    url, runs, gated = f"sqlite:///{tmp_path}/a.db", RunRegistry(), Gated()
    with open_store(url) as store, open_store(url) as twin:

        def start(owner, id, where=store, agent=QUICK):
            return runs.start(agent, "hi", ctx=of(owner), id=id, conversation=Conversation(where))

        ended, live = start("ada", "ended"), start("ada", "live", agent=gated.agent)
        kept = [start("bob", "ended"), start("ada", "apart", open_store("memory:"))]
        await asyncio.gather(gated.entered.wait(), *(run.result() for run in (ended, *kept)))
        gone, ended = weakref.ref(ended), None
        (twin if elsewhere else store).erase("ada")
        for id in ("ended", "live") if elsewhere else ():
            with pytest.raises(NotFoundError):
                runs.get(of("ada"), id)
        with suppress(RingfenceError):
            await live.result()
        gc.collect()
        assert (gone(), [*runs._table.runs.values()]) == (None, kept)
        await asyncio.sleep(0.05)  # The store's clock is read to within a round trip.
        await start("ada", "ended").result()
        assert runs.get(of("ada"), "ended").done
    assert runs.get(of("bob"), "ended").done  # though its store has closed


@pytest.mark.parametrize("elsewhere", [False, True])
async def test_an_erase_in_the_registrys_store_takes_runs_with_no_conversation(tmp_path, elsewhere):
    url = f"sqlite:///{tmp_path}/a.db"
    with open_store(url) as store, open_store(url) as twin:
        async with RunRegistry(store=store) as runs:
            for owner in ("ada", "bob", None):
                await runs.start(QUICK, "hi", ctx=of(owner), id="ended").result()
            live = runs.start(forever, "", ctx=of("ada"), id="live")
            (twin if elsewhere else store).erase("ada")
            later = runs.start(forever, "", ctx=of("ada"))
            for id in ("ended", "live"):
                with pytest.raises(NotFoundError):
                    runs.events(of("ada"), id)
            assert (await live.result()).stop_reason == "cancelled"
            assert runs.get(of("ada"), later.id) is later
            assert all(runs.get(of(owner), "ended").done for owner in ("bob", None))
    with pytest.raises(UsageError, match="open_store"):
        RunRegistry(store=url)
