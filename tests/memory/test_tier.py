import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ringfence.errors import UsageError
from ringfence.memory import ContextTier


def filled(keys, **options):
    tier = ContextTier("warm", capacity=len(keys), **options)
    for key in keys:
        tier.write(key, key.upper())
    return tier


def test_the_least_recently_read_or_written_leaves():
    left = []
    tier = filled("abc", on_evict=lambda *entry: left.append(entry))
    tier.read("a")
    tier.write("b", "new")
    assert "c" in tier  # Asking does not count as a use.
    tier.write("d", "D")
    assert left == [("c", "C")]
    assert tier.items() == [("a", "A"), ("b", "new"), ("d", "D")]
    assert (tier.evict("a"), tier.evict("a"), tier.read("a")) == ("A", None, None)
    assert left == [("c", "C"), ("a", "A")]
    assert (tier.name, repr(tier)) == ("warm", "<ContextTier 'warm' 2/3>")


def test_a_text_larger_than_the_tier_passes_through_and_replaces_the_old_one():
    left = []
    tier = ContextTier("hot", 4, size=len, on_evict=lambda *entry: left.append(entry))
    tier.write("a", "1")
    tier.write("b", "2")
    tier.write("a", "12345")
    assert (left, tier.items()) == ([("a", "12345")], [("b", "2")])


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.sampled_from("rwe"), st.sampled_from("abcde"), st.text(max_size=12))))
def test_nothing_is_lost_and_the_capacity_holds(moves):
    lower, expected = {}, {}
    tier = ContextTier("hot", 10, size=len, on_evict=lower.__setitem__)
    for move, key, text in moves:
        if move == "w":
            tier.write(key, text)
            expected[key] = text
        else:
            assert (tier.read if move == "r" else tier.evict)(key) in (None, expected.get(key))
        assert lower | dict(tier.items()) == expected
        assert tier.used == sum(max(1, len(text)) for _, text in tier.items()) <= 10


def test_a_callback_that_raises_loses_nothing():
    tier = filled("ab", on_evict=lambda key, text: 1 / 0)
    for _ in range(3):
        with pytest.raises(ZeroDivisionError):
            tier.write("c", "C")
    assert (tier.items(), tier.used) == ([("a", "A"), ("b", "B")], 2)


def test_what_a_failing_callback_wrote_is_kept():
    def rewrite(key, text):
        tier.write(key, "newer")
        raise KeyError

    tier = filled("a", on_evict=rewrite)
    with pytest.raises(KeyError):
        tier.evict("a")
    assert (tier.items(), tier.used) == ([("a", "newer")], 1)


def test_a_callback_that_refills_for_ever_is_an_error_and_not_a_hang():
    tier = filled("a", on_evict=lambda key, text: tier.write(key, text))
    with pytest.raises(UsageError, match="as fast as"):
        tier.write("b", "B")


@pytest.mark.parametrize(
    "call",
    [
        lambda tier: tier.read("b"),
        lambda tier: tier.write("b", "new"),
        lambda tier: tier.evict("z"),
        lambda tier: "a" in tier,
        lambda tier: tier.items(),
        lambda tier: tier.used,
        len,
    ],
)
def test_every_call_waits_for_an_eviction_in_another_thread(call):
    waited = []

    def on_evict(key, text):
        other.start()
        other.join(0.05)
        waited.append(other.is_alive())

    tier = filled("ab", on_evict=on_evict)
    other = threading.Thread(target=call, args=(tier,))
    tier.evict("a")
    other.join()
    assert waited == [True]


@pytest.mark.parametrize(
    "call",
    [
        lambda: ContextTier("t", 0),
        lambda: ContextTier("t", None),
        lambda: ContextTier("t", size=3),
        lambda: ContextTier("t").write("key", b"bytes"),
    ],
)
def test_bad_arguments_are_refused(call):
    with pytest.raises(UsageError):
        call()
