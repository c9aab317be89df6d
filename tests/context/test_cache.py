import asyncio
import gc
import threading
import weakref

import pytest

from ringfence import PromptCache, RequestContext, active_document, cached_prompt
from ringfence._runtime.loops import run_blocking
from ringfence.errors import NoContextError, UsageError
from tests.context.kit import finishes
from tests.support import Overlap, in_threads


def test_the_key_is_the_function_and_its_typed_arguments():
    cache = PromptCache()
    assert [cache.get_or_build(repr, x) for x in (1, True, 1.0, 1)] == ["1", "True", "1.0", "1"]
    assert cache.get_or_build(hex, 1) == "0x1"
    assert (cache.stats.hits, cache.stats.misses, cache.stats.bytes) == (1, 4, 11)


def test_the_least_recently_used_entry_goes_first():
    cache = PromptCache(maxsize=2)
    for text in "abac":
        cache.get_or_build(str, text)
        cache.invalidate(str, "absent")
    cache.get_or_build(str, "a")
    assert (cache.stats.hits, cache.stats.evictions, cache.stats.entries) == (2, 1, 2)


def test_bytes_are_bounded_too():
    cache = PromptCache(max_bytes=10)
    for text in ("ééé", "abcd", "x", "too long to store"):
        assert cache.get_or_build(str, text) == text
    assert (cache.stats.entries, cache.stats.bytes, cache.stats.evictions) == (2, 5, 1)
    cache.invalidate(str, "abcd")
    assert cache.stats.bytes == 1
    cache.clear()
    assert (cache.stats.entries, cache.stats.bytes) == (0, 0)


def test_two_threads_that_miss_at_the_same_instant_build_once(monkeypatch):
    from ringfence.context import builds as module

    overlap, cache = Overlap(), PromptCache()
    monkeypatch.setattr(module, "get_ident", lambda: overlap.meet() or threading.get_ident())
    assert in_threads(*[lambda: cache.get_or_build(str, "a")] * 2) == ["a", "a"]
    assert cache.stats.misses == 1


@pytest.mark.parametrize("forget", [PromptCache.clear, PromptCache.invalidate])
async def test_a_build_that_was_overtaken_is_neither_stored_nor_joined(forget):
    cache, release, source = PromptCache(), asyncio.Event(), ["old"]

    async def build():
        if (text := source[0]) == "old":
            await release.wait()
        return text

    slow = asyncio.create_task(cache.aget_or_build(build))
    await asyncio.sleep(0)
    source[0] = "new"
    forget(*(cache, build)[: forget.__code__.co_argcount])
    assert await cache.aget_or_build(build) == "new"
    release.set()
    assert await slow == "old"
    assert await cache.aget_or_build(build) == "new"


async def test_waiters_hear_of_a_failure_but_it_is_not_cached():
    cache, outcomes = PromptCache(), [None, "fine"]

    async def build():
        await asyncio.sleep(0)
        return outcomes.pop(0) or 1 / 0

    calls = [cache.aget_or_build(build) for _ in range(3)]
    errors = await asyncio.gather(*calls, return_exceptions=True)
    assert [type(error) for error in errors] == [ZeroDivisionError] * 3
    assert len(set(map(id, errors))) == 3
    assert await cache.aget_or_build(build) == "fine"


@pytest.mark.parametrize("cancelled", [0, 1])
async def test_a_cancelled_caller_does_not_take_the_others_with_it(cancelled):
    cache, release = PromptCache(), asyncio.Event()

    async def build():
        await release.wait()
        return "text"

    tasks = [asyncio.create_task(cache.aget_or_build(build)) for _ in range(3)]
    await asyncio.sleep(0)
    tasks[cancelled].cancel()
    await asyncio.wait([tasks.pop(cancelled)])
    release.set()
    assert await asyncio.gather(*tasks) == ["text", "text"]


async def test_a_builder_cannot_read_the_request():
    @cached_prompt
    def plain():
        return active_document.get()

    @cached_prompt
    async def waiting():
        await asyncio.sleep(0)
        return active_document.get()

    with RequestContext(document="private") as ctx:
        with pytest.raises(NoContextError, match="as an argument"):
            plain()
        with pytest.raises(NoContextError, match="as an argument"):
            await waiting()
        with pytest.raises(UsageError, match="cannot take a context"):
            ctx.prompt_cache.get_or_build(repr, ctx)
    with pytest.raises(NoContextError, match="plain was called outside"):
        plain()


@pytest.mark.parametrize("warm", [True, False])
def test_invalidating_a_prompt_forgets_those_made_from_it(warm):
    source = ["old"]
    inner = cached_prompt(lambda: source[0])
    middle = cached_prompt(lambda: f"({inner()})")
    outer = cached_prompt(lambda: f"[{middle()}]")
    other = cached_prompt(lambda: "other")
    with RequestContext() as ctx:
        if warm:
            middle()
        assert (outer(), other()) == ("[(old)]", "other")
        source[0] = "new"
        ctx.prompt_cache.invalidate(inner)
        assert ctx.prompt_cache.stats.entries == 1
        assert outer() == "[(new)]"


def test_equal_calls_share_an_entry_however_they_are_written():
    class Prompts:
        @cached_prompt
        def greet(self, name, mark="!", *, loud=False):
            return f"{name}{mark}{loud}"

    prompts = Prompts()
    with RequestContext() as ctx:
        assert prompts.greet("a") == prompts.greet(loud=False, mark="!", name="a") == "a!False"
        assert prompts.greet("a", loud=True) == "a!True"
        assert ctx.prompt_cache.stats.misses == 2
        ctx.prompt_cache.invalidate(prompts.greet, "a")
        assert ctx.prompt_cache.stats.entries == 1


def test_two_builds_that_need_each_other_do_not_deadlock():
    cache, both, local = PromptCache(), threading.Barrier(2), threading.local()

    def build(name):
        if hasattr(local, "nested"):
            return name
        local.nested = True
        both.wait(10)
        return name + cache.get_or_build(build, "b" if name == "a" else "a")

    texts = in_threads(*(lambda name=name: cache.get_or_build(build, name) for name in "ab"))
    assert texts in (["ab", "bab"], ["aba", "ba"])


async def test_a_blocked_loop_is_not_waited_for():
    cache, waits = PromptCache(), [asyncio.Event()]
    release = waits[0]

    async def inner():
        if waits:
            await waits.pop().wait()
        return "text"

    async def outer():
        return await cache.aget_or_build(inner)

    first = asyncio.create_task(cache.aget_or_build(inner))
    await asyncio.sleep(0)
    assert run_blocking(cache.aget_or_build(outer)) == "text"
    release.set()
    assert await first == "text"


async def later():
    return "text"


endless = cached_prompt(lambda: endless())


@pytest.mark.parametrize(
    ("mistake", "fix"),
    [
        (lambda cache: cache.get_or_build(str, [1]), "tuple"),
        (lambda cache: cache.get_or_build(int, "1"), "must return text"),
        (lambda cache: cache.get_or_build(later), "aget_or_build"),
        (lambda cache: cache.get_or_build(endless), "calls itself"),
        (lambda cache: cached_prompt(lambda **options: ""), "Name each"),
        (lambda cache: PromptCache(maxsize=0), "1 or more"),
    ],
)
def test_a_mistake_names_its_fix(mistake, fix):
    with pytest.raises(UsageError, match=fix):
        mistake(PromptCache())


def test_an_abandoned_build_may_be_collected_while_the_cache_is_locked():
    cache = PromptCache()
    abandoned = cache.aget_or_build(asyncio.sleep, 0)
    abandoned.send(None)

    class Collects:
        def __hash__(self):
            abandoned.close()  # As the garbage collector may, at any point.
            return 0

    assert finishes(lambda: cache.get_or_build(lambda _: "text", Collects())) == "text"


def test_an_entry_does_not_keep_its_waiters_event_loop_alive():
    cache = PromptCache()

    async def build():
        return await asyncio.sleep(0, "text")

    async def both():
        await asyncio.gather(cache.aget_or_build(build), cache.aget_or_build(build))
        return weakref.ref(asyncio.get_running_loop())

    loop = asyncio.run(both())
    gc.collect()
    assert (loop(), cache.stats.entries) == (None, 1)
