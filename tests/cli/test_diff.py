import difflib
from unittest.mock import patch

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
    with patch.object(diffs, "MAX_STEPS", 3):
        assert rebuilt(old, new) == new


def test_a_large_edit_keeps_what_it_can_without_difflibs_slow_search(monkeypatch):
    monkeypatch.setattr(diffs, "MAX_STEPS", 12)
    monkeypatch.delattr(difflib.SequenceMatcher, "find_longest_match")
    blocks = Matcher("1,a,a2,b,b3,,", "1;a;a2;b;b3,,").get_matching_blocks()
    assert [(x, size) for x, _, size in blocks[:-1]] == [(0, 1), (2, 1), (4, 2), (7, 1), (9, 4)]
    assert Matcher("aaxxxxbb", "aayyyybb").get_matching_blocks()[:2] == [(0, 0, 2), (6, 6, 2)]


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
