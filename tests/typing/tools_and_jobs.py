"""What type checkers accept and refuse. An `ignore` marks a refusal, and fails if it is unused."""

# pyright: reportUnnecessaryTypeIgnoreComment=true

from typing import Any, assert_type

from ringfence import Agent, RequestContext, Tool, tool
from ringfence.integrations import job


@tool
async def search(ctx: RequestContext, query: str) -> list[str]:
    return [query]


@tool(max_calls=1, per="run")
def add(a: int, b: int) -> int:
    return a + b


class Service:
    @tool
    def count(self, word: str) -> int:
        return len(word)

    @job
    def sweep(self, ctx: RequestContext, folder: str) -> int:
        return len(folder)


@job(sync=True)
async def nightly(ctx: RequestContext, folder: str) -> str:
    return folder


@job
async def on_arq(arq: dict[str, Any], ctx: RequestContext) -> None: ...


async def use(ctx: RequestContext) -> None:
    assert_type(await search(ctx, "a"), list[str])
    assert_type(add(1, b=2), int)
    assert_type(Service().count("a"), int)
    add("1", 2)  # type: ignore[arg-type]
    Service().count(1)  # type: ignore[arg-type]
    tool(add.fn, per="turn")  # type: ignore[call-overload]

    inferred = [search, add, Service().count]
    declared: list[Tool] = [search, add]
    Agent(tools=inferred)
    await declared[0].invoke(ctx, {"query": "a"})
    declared[1]("anything")

    assert_type(nightly(ctx.snapshot(), "inbox"), str)
    assert_type(Service().sweep(ctx.snapshot(), "inbox"), int)
    await on_arq({}, ctx.snapshot())
    nightly(ctx, "inbox")  # type: ignore[arg-type]
