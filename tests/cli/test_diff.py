import difflib
import random
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ringfence._runtime import diff as diffs
from ringfence._runtime.diff import Matcher
from ringfence.cli.files.text import unified


def rebuilt(old, new):
    changes = Matcher(old, new).get_opcodes()
    return [x for tag, i, j, k, m in changes for x in (old[i:j] if tag == "equal" else new[k:m])]


@given(st.lists(st.sampled_from("abc")), st.lists(st.sampled_from("abc")))
def test_the_edit_is_right_and_no_longer_than_difflibs(old, new):
    assert rebuilt(old, new) == new
    theirs = difflib.SequenceMatcher(None, old, new)
    assert Matcher(old, new).ratio() >= theirs.ratio()


@given(st.lists(st.sampled_from("aabcdefgh")), st.lists(st.sampled_from("aabcdefgh")))
def test_an_edit_too_large_for_one_search_is_still_right(old, new):
    with patch.object(diffs, "WINDOW", 3):
        assert rebuilt(old, new) == new


@pytest.mark.parametrize("window", [500, diffs.WINDOW])
def test_many_edits_among_repeated_lines_are_each_one_line(monkeypatch, window):
    monkeypatch.setattr(diffs, "WINDOW", window)
    old = random.Random(0).choices("0123456789", k=20_000)
    new = [line for digit in old for line in {"5": ["five"], "7": ["7", "+"]}.get(digit, digit)]
    kept = sum(size for *_, size in Matcher(old, new).get_matching_blocks())
    assert kept == len(old) - old.count("5")


def test_one_cut_or_paste_longer_than_the_window_is_exact(monkeypatch):
    monkeypatch.setattr(diffs, "WINDOW", 4)
    assert Matcher("ab0123456789cdefgh", "abcdefgh").get_opcodes()[1:] == [
        *(("delete", 2, 12, 2, 2), ("equal", 12, 18, 2, 8))
    ]


def test_distant_edits_among_repeated_lines_stay_small():
    rows = "yes,1\nno,2\n" * 10_000
    diff = unified("t.csv", f"a\n{rows}b\n", f"new\nA\n{rows}B\n")
    assert [line for line in diff.splitlines()[2:] if line[0] in "+-"] == [
        *("-a", "+new", "+A", "-b", "+B")
    ]


def test_the_form_is_a_unified_diff():
    assert unified("a", "same\n", "same\n") == unified("a", "", "") == ""
    assert unified("a", "", "new\n") == "--- a\n+++ a\n@@ -0,0 +1,1 @@\n+new\n"
    assert unified("a\nb", "1\n2", "1\n2\n") == (
        "--- a\\nb\n+++ a\\nb\n@@ -1,2 +1,2 @@\n 1\n-2\n\\ No newline at end of file\n+2\n"
    )
