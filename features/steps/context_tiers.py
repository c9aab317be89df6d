import threading
from functools import partial

from behave import given, then, when

from ringfence import RequestContext
from ringfence.memory import ContextTier, TieredMemory
from ringfence.store import open_store
from tests.support import in_threads


@given("a hot tier of {count:d} entries that demotes into a warm one")
def two_tiers(context, count):
    def demote(key, text):
        context.in_mid_move()
        context.warm.write(key, text)

    context.in_mid_move = lambda: None
    context.hot = ContextTier("hot", count, on_evict=demote)
    context.warm = ContextTier("warm", 10_000)


@when("{threads:d} threads each write, read and evict {count:d} entries of their own")
def churn(context, threads, count):
    def work(thread):
        keys = [f"{thread}-{number}" for number in range(count)]
        for number, key in enumerate(keys):
            context.hot.write(key, f"text of {key}")
            assert (context.hot.read(key) or context.warm.read(key)) == f"text of {key}"
            if number % 2:
                context.hot.evict(key)
        return keys

    context.in_mid_move = partial(threading.Event().wait, 1e-6)  # Lets other threads run.
    written = in_threads(*(partial(work, thread) for thread in range(threads)))
    context.tier_keys = sorted(key for keys in written for key in keys)


@then("each of those entries is in exactly one of the two tiers")
def none_lost(context):
    assert sorted(key for key, _ in context.hot.items() + context.warm.items()) == context.tier_keys


@given("a tier whose eviction callback reads, writes and evicts in that same tier")
def reentrant(context):
    def on_evict(key, text):
        if key == "first":
            tier.write("note", f"{text} left before {tier.read('second')}")
            tier.evict("second")

    context.tier = tier = ContextTier("warm", 2, on_evict=on_evict)
    tier.write("first", "one")
    tier.write("second", "two")


@when("an entry is evicted from that tier")
def evict(context):
    # On a thread, so that a deadlock fails the scenario and does not hang it.
    context.evictor = threading.Thread(target=context.tier.evict, args=("first",), daemon=True)
    context.evictor.start()
    context.evictor.join(10)


@then("the callback has finished, and its changes are in the tier")
def finished(context):
    assert not context.evictor.is_alive()
    assert context.tier.items() == [("note", "one left before two")]


@when("another thread looks for an entry that has left the hot tier but not reached the warm one")
def look_in_mid_move(context):
    found = context.found_in_tiers = []
    hot, warm = context.hot, context.warm
    reader = threading.Thread(target=lambda: found.append(hot.read("key") or warm.read("key")))
    context.in_mid_move = lambda: (reader.start(), reader.join(0.1))
    hot.write("key", "text")
    hot.evict("key")
    reader.join()


@then("that thread finds the entry")
def found(context):
    assert context.found_in_tiers == ["text"]


@given("a tiered memory whose upper tiers hold only a few entries")
def small_memory(context):
    context.memory = TieredMemory(open_store("memory:"), hot_tokens=8, warm_entries=3)


@when("{threads:d} threads write and read back entries for {owners:d} owners under the same keys")
def share(context, threads, owners):
    def work(thread):
        ctx = RequestContext(owner=f"owner-{thread % owners}")
        keys = [f"{thread // owners}-{number}" for number in range(100)]
        for number, key in enumerate(keys):
            context.memory.write(ctx, key, f"{ctx.owner} {key}")
            assert context.memory.read(ctx, keys[number // 2]) is not None
        return ctx, keys

    context.owners_keys = in_threads(*(partial(work, thread) for thread in range(threads)))


@then("each owner reads its own text under every key")
def own_texts(context):
    for ctx, keys in context.owners_keys:
        assert all(context.memory.read(ctx, key) == f"{ctx.owner} {key}" for key in keys)
