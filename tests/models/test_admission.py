import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest

from ringfence import Agent, RequestContext
from ringfence.errors import ModelError, UsageError
from ringfence.models import Message, ModelSettings
from ringfence.models.client import admission
from ringfence.models.client.admission import Gate, Gates
from ringfence.models.failures import Failure, spent_for
from tests.clock import steady
from tests.models.asking import ask
from tests.models.server import Raw, Turn, chunk, error, sse


class Crowd:
    """A step that takes `most` requests at once, and refuses the rest."""

    def __init__(self, most, status=429, seconds=0.01):
        self.most, self.status, self.seconds = most, status, seconds
        self.busy = self.peak = self.refusals = 0

    async def __call__(self, request):
        if self.busy >= self.most:
            self.refusals += 1
            return error(self.status)
        self.busy += 1
        self.peak = max(self.peak, self.busy)
        await asyncio.sleep(self.seconds)
        self.busy -= 1
        return Turn("ok")


async def until(holds):
    while not holds():
        await asyncio.sleep(0.001)


@pytest.mark.parametrize("status", [429, 503, 529])
async def test_a_batch_that_makes_progress_never_fails_for_its_size(server, status):
    server.play(Crowd(5, status))
    model = server.model()
    replies = await asyncio.gather(*(ask(model) for _ in range(60)))
    assert [reply.message.content for reply in replies] == ["ok"] * 60


async def test_a_batch_on_a_server_that_refuses_all_ends_within_its_retries(server):
    server.play(error(429))
    model = server.model(max_retries=2)
    errors = await asyncio.gather(*(ask(model) for _ in range(20)), return_exceptions=True)
    assert {error.code for error in errors} == {"rate_limited"}
    assert (len(set(map(id, errors))), len(server.requests)) == (20, 60)


async def test_in_an_outage_a_call_does_not_wait_out_the_refusals_of_all_before_it():
    gate = Gate()

    async def attempt():
        raise Failure.of_response(503, {"retry-after": "1.01"}, b"")

    calls = asyncio.gather(
        *(gate.send(attempt, 1, None) for _ in range(200)), return_exceptions=True
    )
    assert {failure.attempts for failure in await asyncio.wait_for(calls, 30)} == {2}


@steady
async def test_a_call_outwaits_a_slow_one_that_fills_the_server(server):
    server.play(crowd := Crowd(1, seconds=1.2))
    model = server.model(max_retries=1)
    slow = asyncio.create_task(ask(model))
    await until(lambda: crowd.busy)
    await asyncio.sleep(0.4)
    crowd.seconds = 0
    await asyncio.gather(slow, ask(model))
    assert crowd.refusals > 1


async def test_with_no_retries_a_refusal_is_final_and_nobody_waits(server):
    server.play(error(429, retry_after="50"), Turn("ok"))
    model = server.model(max_retries=0)
    with pytest.raises(ModelError, match="429"):
        await ask(model)
    assert (await asyncio.wait_for(ask(model), 20)).message.content == "ok"


async def test_a_call_that_is_always_refused_while_others_pass_ends(monkeypatch):
    monkeypatch.setattr(admission, "MAX_REFUSALS", 7)
    gate = Gate()

    async def attempt():
        await gate.send(lambda: asyncio.sleep(0), 1, None)
        raise Failure.of_response(429, {}, b"")

    with pytest.raises(Failure) as caught:
        await gate.send(attempt, 1, None)
    assert caught.value.attempts == 8


def test_max_concurrency_holds_across_threads(server):
    server.play(crowd := Crowd(99))
    model, barrier = server.model(max_concurrency=3), threading.Barrier(4)

    async def several():
        barrier.wait()
        await asyncio.gather(*(ask(model) for _ in range(6)))

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(asyncio.run, [several() for _ in range(4)]))
    assert (crowd.peak <= 3, len(server.requests)) == (True, 24)


@pytest.mark.parametrize("most", [1, None])
async def test_owners_take_turns(most):
    gate, order = Gate(most), []
    gate.hold(0.05)

    async def call(owner):
        async def attempt():
            order.append(owner)

        with RequestContext(owner=owner):
            await gate.send(attempt, 1, None)

    await asyncio.gather(*map(call, ["flood"] * 20 + ["quiet"]))
    assert order.index("quiet") <= 2


async def test_one_tenants_key_never_slows_anothers(server):
    def as_tenant(key, trace):
        return ModelSettings(extra_headers={"Authorization": key, "X-Trace": trace})

    server.play(error(429, retry_after="50"), Turn("ok"))
    model = server.model()
    with pytest.raises(ModelError, match="429"):
        await ask(model, settings=as_tenant("ada", "1"), deadline=time.monotonic() + 30)
    await ask(model, settings=as_tenant("bo", "2"), deadline=time.monotonic() + 30)
    with pytest.raises(ModelError, match="had no room") as caught:
        await ask(model, settings=as_tenant("ada", "3"), deadline=time.monotonic() + 0.05)
    assert (caught.value.code, len(server.requests)) == ("busy", 2)


@steady
async def test_the_longest_wait_counts_from_the_last_answer(monkeypatch):
    monkeypatch.setattr(admission, "LONGEST_QUEUE", 0.5)
    gate = Gate(1)
    await asyncio.gather(*(gate.send(lambda: asyncio.sleep(0.02), 1, None) for _ in range(35)))
    stuck = asyncio.create_task(gate.send(asyncio.Event().wait, 1, None))
    await asyncio.sleep(0)
    with pytest.raises(Failure, match="no room"):
        await gate.send(pytest.fail, 1, None)
    stuck.cancel()


async def test_a_cancelled_call_gives_up_its_place():
    gate = Gate(2)
    gate.hold(0.05)
    calls = [
        asyncio.create_task(gate.send(lambda: asyncio.sleep(0, "ok"), 1, None)) for _ in "abcd"
    ]
    await asyncio.sleep(0)
    for call in calls[:3]:
        call.cancel()
    assert await calls[3] == "ok"


def test_the_table_is_bounded_but_keeps_a_gate_in_use(monkeypatch):
    monkeypatch.setattr(admission, "MAX_GATES", 4)
    gates = Gates(None)
    used = gates.get("used")
    for number in range(50):
        gates.get(number)
    assert len(gates._alive) == 5
    assert gates.get("used") is used


async def test_a_spent_allowance_is_waited_for(server):
    times = []
    headers = {"x-ratelimit-remaining-requests": "0", "x-ratelimit-reset-requests": "200ms"}
    server.play(
        lambda _: times.append(time.monotonic()) or Raw(sse([chunk({}, "stop")]), 200, headers)
    )
    model = server.model()
    await ask(model)
    await ask(model)
    assert times[1] - times[0] >= 0.2


def test_waits_are_read_from_headers_and_messages():
    def reset(text):
        names = ("anthropic-ratelimit-input-tokens-" + end for end in ("remaining", "reset"))
        return spent_for(dict(zip(names, ("0", text), strict=True)))

    assert reset((datetime.now(UTC) + timedelta(hours=1)).isoformat()) == 2
    assert [*map(reset, ("1.5s", "6m0s", "Tomorrow", "", "2000-01-01T00:00:00Z"))] == [
        1.5,
        2,
        0,
        0,
        0,
    ]
    assert Failure.of_response(429, {}, b'[{"error": "Please retry in 1m2.5s."}]').after == 62.5


class Ledger(list):
    async def _acquire(self, tokens, deadline):
        if len(self) > 5:
            raise ModelError("No room", code="busy")
        self.append(tokens)
        return len(self)

    async def _settle(self, ticket, tokens):
        self.append((ticket, tokens))


async def test_a_shared_limit_counts_every_attempt(server):
    server.play(error(500), Raw(sse([chunk({"content": "Half"})])), Turn("ok"))
    model = server.model(limit=(ledger := Ledger()), settings=ModelSettings(max_tokens=100))
    await ask(model, Message("user", "x" * 400))
    assert ledger == [204, (1, 0), 204, (3, 105), 204, (5, 37)]
    with pytest.raises(ModelError, match="No room") as caught:
        await Agent(model=model).run("Hi")
    assert (caught.value.result.problem.code, len(server.requests)) == ("busy", 3)


@pytest.mark.parametrize("option", [{"max_concurrency": 0}, {"limit": 5}, {"price": 2.0}])
def test_a_bad_option_is_named(server, any_wire, option):
    with pytest.raises(UsageError, match=next(iter(option))):
        server.model(any_wire, **option)
