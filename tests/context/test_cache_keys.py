"""What a shared cache must keep apart: arguments, failures, memory and processes."""

import asyncio
import threading
import tracemalloc
from collections import namedtuple
from dataclasses import dataclass, field
from datetime import UTC, datetime, time, timedelta, timezone
from decimal import Decimal
from enum import IntEnum, StrEnum
from fractions import Fraction
from functools import cached_property, partial
from pathlib import PureWindowsPath
from uuid import UUID

import pytest
from pydantic import BaseModel

from ringfence import Agent, PromptCache, RequestContext, cached_prompt, current_context
from ringfence.errors import ModelError
from ringfence.models import ScriptedModel
from tests.context.kit import in_fork, started

User, Team = namedtuple("User", "id"), namedtuple("Team", "id")
Role, Level = StrEnum("Role", ["admin"]), IntEnum("Level", ["low"])
NOON = datetime(2026, 1, 1, 12, tzinfo=UTC)


@dataclass(frozen=True)
class Account:
    id: object
    note: object = field(default=None, compare=False)

    @cached_property
    def label(self):
        return f"#{self.id}"


class Profile(BaseModel, frozen=True):
    value: object


class Row:
    """Equal by its id alone, as an ORM's rows are."""

    def __init__(self, name):
        self.name, self.rows = name, [self]

    def __eq__(self, other):
        return isinstance(other, Row)

    def __hash__(self):
        return 7


class Unpicklable(Row):
    def __reduce_ex__(self, protocol):
        raise TypeError

    def __repr__(self):
        return "Unpicklable"


PAIRS = [
    lambda: (User(7), Team(7)),
    lambda: (User(7), (7,)),
    lambda: (NOON, NOON.astimezone(timezone(timedelta(hours=9)))),
    lambda: (time(1, fold=0), time(1, fold=1)),
    lambda: ("admin", Role.admin),
    lambda: (1, Level.low),
    lambda: (0.0, -0.0),
    lambda: (Decimal("1.0"), Decimal("1.00")),
    lambda: (Fraction(1, 2), 0.5),
    lambda: (range(0), range(5, 5)),
    lambda: (PureWindowsPath("Ada"), PureWindowsPath("ADA")),
    lambda: (Account(7, ["ada"]), Account(7, ["bo"])),
    lambda: (Account(7, object), Account(7, int)),
    lambda: (Row("ada"), Row("bo")),
    lambda: (Unpicklable("ada"), Unpicklable("bo")),
]


@pytest.mark.parametrize("pair", PAIRS)
@pytest.mark.parametrize(
    "wrap",
    [lambda x: x, lambda x: (x,), lambda x: frozenset([x]), Account, lambda x: Profile(value=x)],
)
def test_arguments_that_are_equal_but_not_alike_are_different_keys(pair, wrap):
    cache, texts = PromptCache(), iter("abcd")

    def build(_):
        return next(texts)

    assert wrap(pair()[0]) == wrap(pair()[1])
    assert [cache.get_or_build(build, wrap(x)) for x in (*pair(), *pair())] == list("abab")


def test_other_objects_are_found_again():
    cache, builds = PromptCache(), []

    @dataclass
    class Service:
        calls: int = 0

        def prompt(self, *args):
            self.calls += 1
            return "text"

    service, sentinel = Service(), object()
    for _ in range(2):
        cache.get_or_build(service.prompt, sentinel, builds.append, UUID(int=1), None, b"x")
    assert service.calls == 1


def test_invalidation_reaches_an_argument_that_the_builder_changed():
    cache, version = PromptCache(), [1]

    def build(account):
        return f"{account.label} v{version[0]}"

    cache.get_or_build(build, account := Account(7))
    version[0] = 2
    cache.invalidate(build, account)
    assert cache.get_or_build(build, Account(7)) == "#7 v2"


class Plain:
    def __init__(self, text):
        self.text = text


@cached_prompt
def short(*_):
    return "text"


@cached_prompt
def around(n):
    return short(str(n) * (1 << 18))


@pytest.mark.parametrize(
    "ask",
    [
        lambda big, n: short(big),
        lambda big, n: short(big.encode()),
        lambda big, n: short(big * 8),
        lambda big, n: short(frozenset([Account(n, {"text": big})])),
        lambda big, n: short(Plain(big)),
        lambda big, n: around(n),
        lambda big, n: current_context().prompt_cache.get_or_build(partial(str.strip, "text", big)),
    ],
)
def test_arguments_count_in_the_bound(ask):
    with RequestContext(prompt_cache=(cache := PromptCache(max_bytes=1 << 20))):
        tracemalloc.start()
        for n in range(20):
            ask(str(n % 10) * (1 << 18) + str(n), n)
        held = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
    assert (held < 1.3 * (1 << 20), cache.stats.bytes <= 1 << 20) == (True, True)


async def test_owners_who_wait_on_one_failing_build_each_get_their_own_error_and_result():
    cache = PromptCache()

    @cached_prompt
    async def rules():
        while cache.stats.hits < 2:
            await asyncio.sleep(0)
        raise ModelError("down", status=503)

    agent = Agent(instructions=lambda ctx: rules(), model=ScriptedModel(["Hi"]))

    async def ask(owner):
        with RequestContext(owner=owner, prompt_cache=cache), pytest.raises(ModelError) as caught:
            await agent.run(f"I am {owner}")
        return caught.value

    errors = await asyncio.gather(*map(ask, ["ada", "bo", "cy"]))
    assert [e.result.messages[0].content for e in errors] == ["I am ada", "I am bo", "I am cy"]
    assert ({error.status for error in errors}, cache.stats.misses) == ({503}, 1)


class Odd(Exception):
    def __init__(self, name):
        super().__init__(f"no {name}")


@pytest.mark.parametrize("make", [lambda: Odd("rules"), lambda: OSError(threading.Lock())])
async def test_where_an_error_cannot_be_copied_each_waiter_builds(make):
    cache = PromptCache()

    async def build():
        await asyncio.sleep(0)
        raise make()

    calls = [cache.aget_or_build(build) for _ in range(3)]
    errors = await asyncio.gather(*calls, return_exceptions=True)
    assert (len(set(map(id, errors))), cache.stats.misses) == (3, 3)
    assert not any("no no" in str(error) for error in errors)


@pytest.mark.parametrize("holds_the_lock", [False, True])
def test_a_forked_child_builds_what_another_thread_was_building(holds_the_lock):
    cache, begun, release = PromptCache(), threading.Event(), threading.Event()

    def build():
        if not begun.is_set():
            with cache._lock if holds_the_lock else threading.Lock():
                begun.set()
                release.wait(60)
        return "text"

    building = started(lambda: cache.get_or_build(build))
    assert begun.wait(10)
    try:
        assert in_fork(lambda: cache.get_or_build(build) == "text")
    finally:
        release.set()
    assert building.result(10) == "text"
