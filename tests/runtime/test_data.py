import asyncio
import sqlite3
import threading
from collections import Counter, defaultdict, namedtuple
from dataclasses import dataclass, make_dataclass
from datetime import UTC, datetime
from decimal import Decimal
from types import SimpleNamespace

import pytest
from pydantic import BaseModel, ConfigDict

from ringfence import Agent, Budget, PromptCache
from ringfence._runtime.data import fresh, needs_copy


class Filter(BaseModel):
    tags: list[str] = []


class FrozenFilter(Filter):
    model_config = ConfigDict(frozen=True)


@dataclass(frozen=True)
class Box:
    item: object


class Plain:
    def __init__(self, **parts):
        vars(self).update(parts)


class Slotted:
    __slots__ = ("n",)

    def __init__(self):
        self.n = 1


class Unique(Plain):
    def __deepcopy__(self, memo):
        raise TypeError


def knot():
    items = []
    items.append(items)
    return items


@pytest.mark.parametrize(
    "value",
    [
        *(Filter(), FrozenFilter(), Box([]), ([],), Plain(n=1), Slotted(), SimpleNamespace()),
        *(Counter(), defaultdict(list), knot(), make_dataclass("Made", ["n"])(1)),
        namedtuple("Pair", "a b")(1, {"at": datetime.now(UTC), "price": Decimal(1)}),
    ],
)
def test_data_that_can_change(value):
    assert needs_copy(value)


@pytest.mark.parametrize(
    "value",
    [
        *(None, "text", (1, ("a",)), Box(1), Budget(), object(), Plain(), Unique(n=1), len, Filter),
        *(threading.Lock(), Plain(rows=[], lock=threading.RLock()), [asyncio.Lock()]),
        *(Box([sqlite3.connect(":memory:")]), PromptCache(), Agent(), asyncio.Queue()),
    ],
)
def test_what_is_fixed_or_is_not_data(value):
    assert not needs_copy(value)


def test_a_fresh_error_keeps_what_is_in_slots():
    class Down(OSError):
        __slots__ = ("host", "unset")

        def __init__(self, host):
            super().__init__(111, "refused")
            self.host = host

    twin = fresh(Down("db"))
    assert (twin.host, twin.errno, str(twin)) == ("db", 111, "[Errno 111] refused")
