import asyncio
import sqlite3
import threading
from array import array
from collections import Counter, defaultdict, namedtuple
from dataclasses import dataclass, make_dataclass
from datetime import UTC, datetime
from decimal import Decimal
from types import MappingProxyType, SimpleNamespace

import pytest
from pydantic import BaseModel, ConfigDict

from ringfence import Agent, Budget, PromptCache, RequestContext, RequestVar, tool
from ringfence._runtime.data import copier, fresh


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
        *(array("i"), Box(array("d", [1])), Plain(rows=[], names=MappingProxyType({"a": 1}))),
        namedtuple("Pair", "a b")(1, {"at": datetime.now(UTC), "price": Decimal(1)}),
    ],
)
def test_data_that_can_change(value):
    assert copier(value)


@pytest.mark.parametrize(
    "value",
    [
        *(None, "text", (1, ("a",)), Box(1), Budget(), object(), Plain(), Unique(n=1), len, Filter),
        *(MappingProxyType({"a": (1,)}), MappingProxyType({"a": [], "b": threading.Lock()})),
        *(threading.Lock(), Plain(rows=[], lock=threading.RLock()), [asyncio.Lock()]),
        *(Box([sqlite3.connect(":memory:")]), PromptCache(), Agent(), asyncio.Queue()),
    ],
)
def test_what_is_fixed_or_is_not_data(value):
    assert not copier(value)


def test_a_fresh_error_keeps_what_is_in_slots():
    class Down(OSError):
        __slots__ = ("host", "unset")

        def __init__(self, host):
            super().__init__(111, "refused")
            self.host = host

    twin = fresh(Down("db"))
    assert (twin.host, twin.errno, str(twin)) == ("db", 111, "[Errno 111] refused")


async def test_a_default_that_holds_a_view_or_an_array_is_each_requests_own():
    inner = MappingProxyType({"rows": [], "marks": array("i")})
    default = Box(MappingProxyType({"inner": inner, "again": inner}))
    variable = RequestVar("held", default=default)

    def change(held=default):
        held.item["inner"]["rows"].append(1)
        held.item["inner"]["marks"].append(2)
        assert type(held.item) is type(held.item["again"]) is MappingProxyType
        return dict(held.item["again"])

    for _ in range(2):
        with RequestContext() as ctx:
            once = {"rows": [1], "marks": array("i", [2])}
            assert change(variable.get()) == await tool(change).invoke(ctx) == once
    assert inner == {"rows": [], "marks": array("i")}
