import re

from hypothesis import given, settings
from hypothesis import strategies as st

from ringfence.plans import diff


def patched(old, lines):
    """Apply a unified diff strictly, as `patch` would."""
    source, out, at = re.findall(r"[^\n]*\n|[^\n]+", old), [], 0
    for line in lines[2:]:
        if header := re.fullmatch(r"@@ -(\d+),(\d+) \+(\d+),(\d+) @@\n", line):
            start, count, new_start, new_count = map(int, header.groups())
            out += source[at : (at := start - bool(count))]
            assert len(out) == new_start - bool(new_count)
            continue
        text = line[1:].removesuffix("\n\\ No newline at end of file\n")
        if line[0] != "+":
            assert source[at] == text
            at += 1
        if line[0] != "-":
            out.append(text)
    return "".join(out + source[at:])


TEXTS = st.lists(st.sampled_from(["a\n", "b\n", "c\r\n", "\n", "\r", "\f", "+", "c\n" * 8]))


@settings(derandomize=True, deadline=None)
@given(TEXTS.map("".join), TEXTS.map("".join))
def test_a_diff_turns_the_old_text_into_the_new(old, new):
    assert patched(old, list(diff.unified("id", "title", old, new))) == new


def test_the_headers_mark_new_and_deleted_documents_and_quote_the_title():
    assert "".join(diff.unified("id", "a\n+b", None, "x")) == (
        '--- /dev/null\n+++ id\t"a\\n+b"\n@@ -0,0 +1,1 @@\n+x\n\\ No newline at end of file\n'
    )
    assert "".join(diff.unified("id", "t", "", None)) == '--- id\t"t"\n+++ /dev/null\n'


def test_past_its_window_a_diff_is_longer_but_still_true(monkeypatch):
    old = "".join(f"{n % 10}\n" for n in range(300))
    new = old.replace("5\n", "five\nand\n")
    exact = list(diff.unified("id", "t", old, new))
    monkeypatch.setattr("ringfence._runtime.diff.WINDOW", 1)
    rough = list(diff.unified("id", "t", old, new))
    assert sum(line.startswith("-") for line in exact[2:]) == 30
    assert len(rough) > len(exact)
    assert patched(old, rough) == new


def test_two_changed_lines_among_repeated_ones_give_a_short_diff():
    rows = ["yes,1\n", "no,2\n", "\n"] * 1500
    changed = [*rows[:100], "one\n", *rows[101:4000], "two\n", *rows[4001:]]
    assert len(list(diff.unified("id", "t", "".join(rows), "".join(changed)))) == 20
