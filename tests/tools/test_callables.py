"""Whatever Python can call either works as a tool, or is refused with the reason."""

import asyncio
import copy
import functools
import inspect
import math
import pickle
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from typing import Annotated

import pytest
from typing_extensions import TypeAliasType

from ringfence import RequestContext, Tool, ToolError, tool
from ringfence.errors import UsageError
from ringfence.tools.inner import require_bound, return_type


def double(n: int) -> int:
    """Double it."""
    return 2 * n


async def adouble(n: int) -> int:
    """Double it."""
    return 2 * n


def scaled(by, n: "int", key: str = "") -> int:
    """Double it.

    Args:
        key: Not for the model.
    """
    return by * n


def passing(fn):
    @functools.wraps(fn)
    def wrapper(*args, **kwargs):
        return fn(*args, **kwargs)

    return wrapper


def forgetful(fn):
    @functools.wraps(fn)
    async def wrapper(*args, **kwargs):
        return fn(*args, **kwargs)

    return wrapper


def supplying(fn):
    return functools.wraps(fn)(lambda n: fn(2, n))


def pooled(fn):
    @functools.wraps(fn)
    def wrapper(**kwargs):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(fn, **kwargs)

    return wrapper


class Counted:
    """A decorator that is a class."""

    def __init__(self, fn):
        functools.update_wrapper(self, fn)

    def __call__(self, *args, **kwargs):
        return self.__wrapped__(*args, **kwargs)


class Doubler:
    by = 2

    @passing
    async def __call__(self, n: "int") -> int:
        """Double it."""
        return self.by * n

    @tool
    @passing
    def method(self, n: int) -> int:
        """Double it."""
        return self.by * n

    @tool
    def renamed(this, n: int) -> int:
        """Double it."""
        return this.by * n

    @tool
    @classmethod
    def of_class(cls, n: int) -> int:
        """Double it."""
        return cls.by * n

    @tool
    @staticmethod
    async def static(n: int) -> int:
        """Double it."""
        return 2 * n

    @tool
    def selfless(n: int) -> int:
        """Double it."""
        return 2 * n

    def scaled(self, by, n: int) -> int:
        """Double it."""
        return by * n

    part = functools.partialmethod(scaled, 2)


CALLABLES = {
    "wrapped": passing(adouble),
    "unawaited": forgetful(adouble),
    "supplied": passing(supplying(scaled)),
    "future": pooled(double),
    "class decorator": Counted(double),
    "cached": functools.cache(double),
    "wrapped partial": passing(
        functools.update_wrapper(functools.partial(scaled, 2, key="k"), scaled)
    ),
    "nested partial": functools.partial(passing(functools.partial(passing(scaled), key="k")), 2),
    "object": Doubler(),
    "partial object": functools.partial(Doubler()),
    "method": Doubler().method,
    "renamed self": Doubler().renamed,
    "classmethod": Doubler.of_class,
    "classmethod of an object": Doubler().of_class,
    "staticmethod": Doubler().static,
    "namespace": Doubler().selfless,
    "partialmethod": Doubler().part,
}


@pytest.mark.parametrize("kind", CALLABLES)
async def test_a_callable_has_its_true_schema_and_result(kind):
    made = fn if isinstance(fn := CALLABLES[kind], Tool) else tool(fn)
    assert made.parameters["properties"] == {"n": {"type": "integer"}}
    assert (made.description, return_type(made)) == ("Double it.", int)
    assert list(inspect.signature(made).parameters) == ["n"]
    assert await made.invoke(RequestContext(), {"n": "21"}) == 42


@dataclass
class Point:
    """A point."""

    x: "Annotated[int, 'Across']"


async def test_a_class_is_a_tool():
    assert (tool(Point).name, tool(Point).description) == ("Point", "A point.")
    assert await tool(Point).invoke(RequestContext(), {"x": 1}) == Point(1)


def steps(n: int):
    yield 1 / n


async def asteps(n: int):
    yield 1 / n


@pytest.mark.parametrize(
    "fn", [passing(steps), passing(asteps), forgetful(steps), forgetful(asteps)]
)
async def test_a_generator_behind_a_decorator_runs_inside_the_call(fn):
    ctx = RequestContext()
    assert await tool(fn).invoke(ctx, {"n": 2}) == [0.5]
    with pytest.raises(ZeroDivisionError):
        await tool(fn).invoke(ctx, {"n": 0})
    assert [call.status for call in ctx.calls] == ["ok", "error"]


async def test_the_timeout_covers_a_coroutine_that_the_function_hands_back():
    async def wait():
        await asyncio.Future()

    with pytest.raises(ToolError, match="timed out"):
        await tool(forgetful(wait), timeout=0.01).invoke(RequestContext())


class Later:
    def __await__(self):
        return adouble(2).__await__()


@pytest.mark.parametrize("options", [{}, {"timeout": 60}])
@pytest.mark.parametrize(
    "start",
    [
        lambda: asyncio.create_task(adouble(2)),
        lambda: asyncio.get_running_loop().run_in_executor(None, double, 2),
        lambda: asyncio.shield(adouble(2)),
        Later,
    ],
)
async def test_any_awaitable_that_a_tool_returns_is_awaited(start, options):
    async def begin():
        return start()

    assert await tool(begin, **options).invoke(RequestContext()) == 4
    begun = start()  # Here, since a sync tool's thread has no event loop.
    assert await tool(lambda: begun, name="sync", **options).invoke(RequestContext()) == 4


async def test_a_value_that_gives_itself_when_awaited_is_the_result():
    class Row:
        def __await__(self):
            yield
            return self

    row = Row()
    assert await tool(lambda: row, name="row").invoke(RequestContext()) is row


def looped():
    def fn(): ...

    fn.__wrapped__ = fn
    return fn


@pytest.mark.parametrize(
    ("fn", "why"),
    [
        (contextmanager(steps), "@contextmanager"),
        (asynccontextmanager(asteps), "@asynccontextmanager"),
        (functools.singledispatch(double), "@singledispatch"),
        (functools.cache(adouble), "cache"),
        (functools.wraps(double)(lambda *args: 1), "named parameter"),
        (functools.partial(tool(double, needs_approval=True), n=1), "goes on top"),
        (passing(tool(double, needs_approval=True)), "goes on top"),
        (math.sqrt, "named parameter"),
        (dict, "cannot tell"),
        (property(double), "cannot be a tool"),
    ],
    ids=range(10),
)
def test_the_rest_are_refused_with_the_reason(fn, why):
    with pytest.raises(UsageError, match=why):
        tool(fn)


def test_a_loop_of_wrappers_is_refused():
    with pytest.raises(UsageError, match="loop"):
        tool(looped())


async def test_a_method_taken_from_its_class_is_refused_before_it_takes_a_slot():
    require_bound(Doubler().method)
    with pytest.raises(UsageError, match="from an instance"):
        await Doubler.method.invoke(ctx := RequestContext(), {"n": 1})
    with pytest.raises(UsageError, match="from an instance"):
        require_bound(Doubler.method)
    assert ctx.usage.tool_calls == 0


Request = TypeAliasType("Request", RequestContext)


async def test_the_context_is_found_through_an_alias_and_cls_may_be_an_argument():
    def grade(cls: str, request: Request):
        return cls, request

    assert await tool(grade).invoke(ctx := RequestContext(), {"cls": "7b"}) == ("7b", ctx)

    def many(requests: list[RequestContext]): ...

    with pytest.raises(UsageError, match="types that pydantic knows"):
        tool(many)


@tool(name="twice", max_calls=3)
def decorated(ctx: RequestContext, n: int = 1) -> int:
    """Double it.

    Args:
        n: Any number.
    """
    return 2 * n


def test_a_tool_still_looks_like_its_function():
    for name in ("__name__", "__qualname__", "__module__", "__doc__"):
        assert getattr(decorated, name) == getattr(decorated.fn, name)
    assert inspect.signature(decorated) == inspect.signature(decorated.fn)
    assert inspect.unwrap(decorated) is decorated.fn


def raw(ctx, arguments):
    return arguments["n"] * 2


@pytest.mark.parametrize(
    "made",
    [
        decorated,
        tool(double, name="other", serial=True),
        tool(raw, parameters={"type": "object"}),
        Doubler().method,
        Doubler.of_class,
    ],
    ids=range(5),
)
async def test_a_tool_copies_as_itself_and_pickles(made):
    assert copy.deepcopy(made) is copy.copy(made) is made
    back = pickle.loads(pickle.dumps(made))
    for name in ("name", "description", "parameters", "max_calls", "serial"):
        assert getattr(back, name) == getattr(made, name)
    assert await back.invoke(RequestContext(), {"n": 2}) == 4
    assert (back is made) == (made is decorated)


def test_a_method_that_dispatches_on_its_argument_is_refused():
    class Service:
        @functools.singledispatchmethod
        def show(self, n: int): ...

    with pytest.raises(UsageError, match="singledispatchmethod"):
        tool(Service().show)
