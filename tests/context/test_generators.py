"""Generators share their reader's `Context`, unless we give them their own."""

import asyncio
import gc
import inspect
import pickle
from collections.abc import AsyncIterable
from contextlib import aclosing
from contextvars import Context
from functools import partial

import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient

from ringfence import RequestContext, active_document, carry, current_context, detach, isolated
from ringfence.errors import ContextClosedError, UsageError
from tests.context.kit import finishes


def owner():
    ctx = current_context(required=False)
    return ctx and ctx.owner


def steps(user, log=None):
    with RequestContext(owner=user):
        try:
            while (yield owner()) != "stop":
                pass
        except KeyError:
            yield f"{owner()} caught it"
        finally:
            if log is not None:
                log.append(owner())
    return "returned"


async def asteps(user, log):
    async with RequestContext(owner=user):
        try:
            while (yield owner()) != "stop":
                await asyncio.sleep(0)
        except KeyError:
            yield f"{owner()} caught it"
        finally:
            await asyncio.sleep(0)
            log.append(owner())


@isolated
def whose():
    """Who is asking."""
    yield owner()


async def awhose():
    yield owner()


def test_isolated_generators_keep_their_own_through_send_throw_and_close():
    log = []
    with RequestContext(owner="reader"):
        ada, bo, cy = (isolated(steps)(user, log) for user in ("ada", "bo", "cy"))
        assert [next(g) for g in (ada, bo, cy, ada)] == ["ada", "bo", "cy", "ada"]
        assert owner() == "reader"
        assert ada.throw(KeyError()) == "ada caught it"
        with pytest.raises(StopIteration, match="returned"):
            bo.send("stop")
        cy.close()
        del ada
        assert (log, owner()) == (["bo", "cy", "ada"], "reader")


async def test_so_do_async_ones_whichever_task_reads_them():
    log = []
    with RequestContext(owner="reader"):
        ada, bo, cy = (isolated(asteps)(user, log) for user in ("ada", "bo", "cy"))
        seen = [await asyncio.ensure_future(anext(g)) for g in (ada, bo, cy, ada)]
        assert seen == ["ada", "bo", "cy", "ada"]
        assert await ada.athrow(KeyError()) == "ada caught it"
        with pytest.raises(StopAsyncIteration):
            await bo.asend("stop")
        await cy.aclose()
        await ada.aclose()
        assert (log, owner()) == (["bo", "cy", "ada"], "reader")


def test_one_that_is_abandoned_is_still_closed_as_its_owner():
    log, kept = [], []

    async def main():
        for n in range(20):
            kept.append(isolated(asteps)(f"user-{n}", log))
            await anext(kept[-1])

    asyncio.run(main())
    assert sorted(log) == sorted(f"user-{n}" for n in range(20))

    knot = []
    knot.append(isolated(steps)("ada", log))
    next(knot[0])
    knot.append(knot)
    del knot
    with RequestContext(owner="bo"):
        gc.collect()
    assert log[-1] == "ada"


async def test_a_generator_made_under_ada_and_read_under_bo_runs_as_ada():
    plain = whose.__wrapped__
    with RequestContext(owner="ada"):
        made, amade = whose(), isolated(awhose)()
        carried = [carry(plain), carry(lambda: plain()), detach(partial(plain))]
        acarried = [carry(awhose), carry(lambda: awhose()), detach(awhose)]
        with RequestContext(owner="bo"):
            assert (next(made), await anext(amade)) == ("ada", "ada")
            assert [x for fn in carried for x in fn()] == ["ada", "ada", None]
            assert [x for fn in acarried async for x in fn()] == ["ada", "ada", None]


def test_frameworks_still_see_a_generator_function():
    class Service:
        @isolated
        async def answer(self, text):
            yield text

    assert inspect.isgeneratorfunction(whose)
    assert inspect.isgeneratorfunction(detach(partial(steps, "ada")))
    assert inspect.isasyncgenfunction(Service().answer)
    assert inspect.isasyncgenfunction(Service.answer)
    assert str(inspect.signature(Service().answer)) == "(text)"
    assert (whose.__name__, whose.__doc__) == ("whose", "Who is asking.")
    assert pickle.loads(pickle.dumps(whose)) is whose
    with pytest.raises(UsageError, match="not a function"):
        isolated(steps("ada"))


def test_without_it_leaving_out_of_order_warns_and_the_reader_gets_its_own_back():
    with RequestContext(owner="reader"):
        ada, bo, cy = map(steps, ("ada", "bo", "cy"))
        assert [next(g) for g in (ada, bo, cy)] == ["ada", "bo", "cy"]
        for early in (ada, bo):
            with pytest.warns(RuntimeWarning, match="isolated"):
                early.close()
            assert owner() == "cy"
        cy.close()
        assert owner() == "reader"
    assert owner() is None


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("closer", ["the loop", "another task", "the reader"])
@pytest.mark.parametrize(
    "hold",
    [
        lambda ctx: active_document.override("other.md"),
        lambda ctx: ctx.child(document="other.md"),
        lambda ctx: RequestContext(document="other.md"),
        lambda ctx: RequestContext(document="other.md").bind(),
    ],
)
async def test_once_a_generator_is_closed_its_reader_has_its_own_again(hold, closer):
    closed = asyncio.Event()

    async def pages(ctx):
        try:
            with hold(ctx), hold(ctx):
                yield 1
        finally:
            closed.set()

    with RequestContext(document="mine.md") as ctx:
        await anext(generator := pages(ctx))
        if closer == "the reader":
            await generator.aclose()
        elif closer == "another task":
            await asyncio.ensure_future(generator.aclose())
        del generator
        await closed.wait()
        assert await asyncio.to_thread(active_document.get) == "mine.md"
        assert current_context() is ctx


async def test_a_task_that_outlives_its_generator_does_not_become_the_reader():
    async def late():
        await asyncio.sleep(0.01)
        return owner()

    async def pages():
        with RequestContext(owner="ada"):
            yield asyncio.create_task(late())

    with RequestContext(owner="bo"):
        async with aclosing(pages()) as generator:
            task = await anext(generator)
            await asyncio.ensure_future(generator.aclose())
        with pytest.raises(ContextClosedError):
            await task


def test_a_reader_that_is_running_elsewhere_gets_an_error_and_never_a_wrong_owner():
    def read():
        next(generator := steps("ada"))
        finishes(generator.close)
        with pytest.raises(ContextClosedError):
            owner()

    Context().run(read)


def test_a_streaming_route_can_be_isolated():
    app = FastAPI()

    @app.get("/")
    @isolated
    async def answer(user: str) -> AsyncIterable[str]:
        with RequestContext(owner=user):
            yield owner()
            yield owner()

    assert TestClient(app).get("/?user=ada").text.split() == ['"ada"'] * 2
